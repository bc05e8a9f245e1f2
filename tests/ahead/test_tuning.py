"""`tune` times a dataset as its later epochs will run, where those read ahead and the first can't."""

import time

import potluck
from potluck.tuning.search.space import SearchSpace
from potluck.tuning.trials.conditions import TrialConditions
from potluck.tuning.trials.trainer import Trainer
from tests.support.file_datasets import COUNT, Built, Listed, write_files


class Large(Built):
    def __getitem__(self, index):
        return super().__getitem__(index % COUNT)[0]


class SlowAfterwards(Large):
    wait_s = 0

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        return super().__getitem__(index)


def prepared(dataset):
    conditions = TrialConditions(potluck.DataLoader(dataset, 8), Trainer(None, None, False), None, 0.2)
    try:
        conditions.prepare(SearchSpace(cpus=1, most_workers=2), 1, lambda _: None)
        return conditions.pool, conditions.probe.measured
    finally:
        conditions.close()


def test_trials_get_a_pool_that_knows_the_paths(tmp_path, always):
    pool, measured = prepared(Large(write_files(tmp_path), count=10**7))
    assert pool
    assert 2 * measured.unforeseen < measured.samples


def test_trials_keep_to_what_a_slower_second_pass_has_read(tmp_path, always, monkeypatch):
    dataset, read = SlowAfterwards(write_files(tmp_path), count=10**7), TrialConditions._read

    def read_and_slow_down(*arguments):
        result = read(*arguments)
        dataset.wait_s = 0 if dataset.wait_s else 0.005
        return result

    monkeypatch.setattr(TrialConditions, "_read", read_and_slow_down)
    _, measured = prepared(dataset)
    assert 2 * measured.unforeseen < measured.samples


def test_a_list_of_paths_needs_none(tmp_path, always):
    dataset = Listed(write_files(tmp_path))
    dataset.paths *= 10**4
    assert prepared(dataset)[0] is None

"""Memory, the caches and stored answers: what surrounds a real trial."""

import contextlib
import itertools
import math
import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import get_worker_info
from torchvision import datasets, transforms

import potluck
from potluck.client import control
from potluck.machine.memory import private_memory
from potluck.stored.tunings import Machine, Setting, StoredResults, Traits
from potluck.tuning import tuner
from potluck.tuning.search.history import Trial
from potluck.tuning.search.space import SearchSpace
from potluck.tuning.trials import memory_guard, processes
from potluck.tuning.trials.conditions import TrialConditions
from potluck.tuning.trials.trainer import Trainer
from tests.support.dying import Fault
from tests.support.tuning_datasets import Calling, Logged, Sleepy, Torch, tune

MB = 10**6


def endings(result):
    return {(trial.num_workers, trial.stopped) for trial in result.trials}


def test_pages_that_forked_workers_copy_count_against_the_cap():
    strings = [f"{number:0200}" for number in range(500_000)]  # 130 MB, which reading alone copies.

    def read_all(_):
        if (info := get_worker_info()) and info.num_workers > 1:
            sum(map(len, strings))

    result = tune(Torch(Calling(read_all, 10**8)), max_workers=4, memory="200MB")
    assert endings(result) == {(0, None), (1, None), (2, "memory")}
    assert "short of memory" in str(result)


def test_a_trial_is_stopped_while_the_machine_still_has_room(monkeypatch, home):
    """The machine is made to look small. The worker would go on growing, if slowly, and never answer."""
    limit, kept = 300 * MB, []
    earlier = set(processes.descendants(os.getpid()))  # Such as a forkserver that another test has started.

    def grow(_):
        while get_worker_info():
            kept.extend([b"x" * (5 * MB)] * (len(kept) < 100))
            time.sleep(0.01)

    def available():
        return limit - sum(map(private_memory, set(processes.descendants(os.getpid())) - earlier))

    monkeypatch.setattr(memory_guard, "memory_limit", lambda: 5 * limit)
    monkeypatch.setattr(memory_guard, "available_memory", available)
    result = tune(Torch(Calling(grow, 10**8)), max_workers=3)
    assert endings(result) == {(0, None), (1, "memory")}
    assert not StoredResults(home.folder).path.exists()


def test_memory_that_is_still_growing_is_pointed_out():
    result = tune(Torch(Sleepy()), max_workers=0)
    conditions = SimpleNamespace(describe=str, needs_workers=None, growth={result.best.setting: 90 * MB})
    assert "growing by 90 MB a second" in " ".join(
        tuner.notes_about(result.best, result.loader(), conditions, False)
    )


def test_batches_that_would_not_fit_shared_memory_are_not_tried(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MB))
    loader = Torch(Sleepy(10**8), collate_fn=lambda _: torch.empty(MB, dtype=torch.uint8))
    assert endings(tune(loader, max_workers=2)) == {(0, None), (1, "shared memory")}


def test_a_setting_that_has_a_worker_killed_is_not_timed_with_its_replacement(tmp_path):
    fault = Fault(tmp_path, [True])
    loader = potluck.DataLoader(Calling(lambda _: fault(bool(get_worker_info())), 10**8), share="none")
    assert endings(tune(loader)) == {(0, None), (1, "memory")}


def test_a_cap_that_nothing_fits_says_so():
    with pytest.raises(RuntimeError, match="Even with num_workers=0 the loader nears the limit on memory"):
        tune(Torch(Sleepy()), memory="1kB")


def test_trials_of_a_large_dataset_read_different_samples(tmp_path):
    dataset = Logged(tmp_path / "log", 200_000)
    tune(Torch(dataset, 2, shuffle=True), max_workers=2)
    assert len(read := dataset.by_trial()) >= 4
    assert all(one.isdisjoint(other) for one, other in itertools.combinations(read, 2))


def test_trials_of_a_small_dataset_read_only_what_was_read_before_them(tmp_path):
    dataset = Logged(tmp_path / "log", 500)
    conditions = TrialConditions(Torch(dataset, 2, shuffle=True), Trainer(None, None, False), None, 0.01)
    with contextlib.closing(conditions):
        conditions.prepare(space := SearchSpace(2, 2, 1), 1e6, print)
        for setting in space.grid():
            conditions.run(setting, math.inf)
    _, warmed, *later = dataset.by_trial()
    assert len(later) >= 4
    assert all(read <= warmed for read in later)


def test_the_workers_start_does_not_use_up_the_time_for_reading_ahead():
    """Under forkserver and spawn, the start takes seconds."""
    loader = Torch(Sleepy(3), worker_init_fn=lambda _: time.sleep(1.1))
    conditions = TrialConditions(loader, Trainer(None, None, False), None, 0.35)
    with contextlib.closing(conditions):
        conditions.prepare(SearchSpace(1, 1), 1e6, print)
    assert "went round 3 batches" in conditions.describe()


@pytest.mark.parametrize(("pool", "is_kept"), [("512MB", True), ("0", False)])
def test_the_pool_is_the_tunings_own(image_folder, home, monkeypatch, pool, is_kept):
    monkeypatch.setenv("POTLUCK_MEMORY", pool)
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    loader = potluck.DataLoader(datasets.ImageFolder(image_folder, recipe), 24)
    conditions = TrialConditions(loader, Trainer(None, None, False), None, 0.01)
    try:
        conditions.prepare(SearchSpace(2, 1), 1e6, print)
        private = conditions.pool
        assert bool(private and control.status(private).reused) == is_kept
    finally:
        conditions.close()
    assert control.status(home) is None
    assert not private or not private.folder.exists()


def test_an_answer_is_stored_and_confirmed_but_never_used_for_a_step(monkeypatch):
    def run(_, setting, deadline):
        return Trial(
            setting.workers, setting.prefetch_factor, rate=100.0 * min(6, setting.workers or 1), cpu=9
        )

    monkeypatch.setattr(TrialConditions, "run", run)
    monkeypatch.setattr(TrialConditions, "traits", Traits(0.001, 0.009, 100))
    monkeypatch.setattr(tuner, "this_machine", lambda: Machine(2, 1 << 30, ()))
    options = [{"step": 0.1}, {"max_workers": 3}, {}, {}, {"step": 0.1}]
    results = [
        tune(Torch(Sleepy(10**8)), "fast", **{"max_workers": None, "max_prefetch": 8} | o) for o in options
    ]
    assert [result.confirmed for result in results] == [False, False, False, True, False]
    assert [result.trials[0].num_workers for result in results] == [1, 3, 20, 6, 1]
    assert results[2].best.setting == results[3].best.setting == Setting(6, 1)
    assert len(results[3].trials) < len(results[2].trials)

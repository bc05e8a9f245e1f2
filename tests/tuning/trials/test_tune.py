import json
import multiprocessing
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, SequentialSampler, get_worker_info

import potluck
from potluck.stored.tunings import Setting, StoredResults
from potluck.tuning.trials import trainer
from tests.support.tuning_datasets import Calling, Sleepy, Stream, Torch, both, tune


@both
def test_the_result_has_every_trial_and_builds_the_tuned_loader(cls):
    loader = cls(Sleepy(), 4, collate_fn=lambda samples: [index for _, index in samples], drop_last=True)
    result = tune(loader, max_workers=2)
    assert {t.setting for t in result.trials} == {Setting(0, None), Setting(1, 1), Setting(2, 1)}
    assert all(t.rate > 0 and t.startup_s > 0 and t.peak_memory > 0 and t.cpu > 0 for t in result.trials)
    assert result.gain == result.best.rate / result.baseline.rate
    assert result.complete
    assert str(result).endswith(result.arguments)
    fields = json.loads(result.to_json())
    assert (fields["num_workers"], len(fields["trials"])) == (result.num_workers, len(result.trials))
    tuned = result.loader()
    assert (type(tuned), tuned.dataset) == (cls, loader.dataset)
    assert (tuned.num_workers, tuned.prefetch_factor) == (result.num_workers, result.prefetch_factor)
    assert list(tuned) == [list(range(start, start + 4)) for start in range(0, 64, 4)]
    assert cls is Torch or (loader.stats().samples, tuned.stats().samples) == (0, 64)


@pytest.mark.parametrize("search", ["fast", "grid"])
def test_the_loaders_own_setting_is_timed_however_short_the_budget(search):
    loader = Torch(Sleepy(), 4, num_workers=3, prefetch_factor=9)
    result = tune(loader, search, max_workers=None, max_prefetch=8, seconds=0.001)
    assert result.own.setting == Setting(3, 9)
    assert result.own_gain == result.best.rate / result.own.rate == json.loads(result.to_json())["own_gain"]
    assert min(result.gain, result.own_gain) >= 1
    assert f"{result.own_gain:.2f} times your own setting" in str(result)


def test_an_own_setting_beyond_the_users_limits_is_not_timed():
    result = tune(Torch(Sleepy(), 4, num_workers=3), max_workers=0)
    assert (result.own, result.own_gain) == (None, None)
    assert "not timed, because it exceeds max_workers" in str(result)


@both
def test_the_caller_sees_no_change(cls):
    def epochs(tuned):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        dataset, generator = Sleepy(8), torch.Generator().manual_seed(2)
        loader = cls(dataset, 2, shuffle=True, generator=generator, num_workers=1, persistent_workers=True)
        batches = list(loader)
        if tuned:
            attributes = dict(vars(loader))
            tune(loader, step=lambda _: (torch.rand(1), random.random(), np.random.rand()))
            assert vars(loader) == attributes
        batches = [[part.tolist() for part in batch] for batch in [*batches, *loader]]
        loader._iterator._shutdown_workers()
        return batches, dataset.reads, torch.rand(1).item(), random.random(), np.random.rand()

    assert epochs(tuned=True) == epochs(tuned=False)


def test_an_open_file_keeps_its_position(tmp_path):
    (tmp_path / "data").write_bytes(bytes(100))
    with open(tmp_path / "data", "rb", buffering=0) as file:
        file.seek(7)
        tune(Torch(Calling(lambda _: file.read(1))))
        assert file.tell() == 7


def test_threads_that_ran_before_the_fork_do_not_hang_a_trial():
    torch.ones(1 << 20).sin()
    tune(Torch(Calling(lambda _: torch.ones(1 << 17).sin())), max_workers=0)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"batch_sampler": BatchSampler(SequentialSampler(range(5)), 2, False)},
        lambda: {"batch_sampler": ([n, n + 1] for n in range(3))},
        lambda: {"batch_size": None},
        lambda: {"batch_size": 100},
    ],
    ids=["batch sampler", "generator", "no batches", "one batch"],
)
def test_any_way_of_batching_works_on_a_dataset_shorter_than_a_trial(arguments):
    assert tune(Torch(Sleepy(5), **arguments()), "fast").best.rate > 0


def test_options_that_need_workers_are_dropped_without_them():
    loader = Torch(
        Sleepy(4), num_workers=1, persistent_workers=True, timeout=60, multiprocessing_context="fork"
    )
    result = tune(loader, max_workers=0)
    assert len(list(result.loader())) == 4
    assert result.arguments == "num_workers=0"
    assert "leave out prefetch_factor, persistent_workers, timeout, multiprocessing_context" in str(result)


def test_a_loader_on_auto_is_tried_with_fixed_numbers():
    result = tune(potluck.DataLoader(Sleepy(8), num_workers="auto", share="none"))
    tuned = result.loader()
    assert type(tuned.num_workers) is int
    assert len(list(tuned)) == 8


def test_workers_start_by_the_callers_method(monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    multiprocessing.set_start_method("spawn")
    with pytest.raises(RuntimeError, match=r"num_workers=1.*(pickle|local object)"):
        tune(Torch(Calling(lambda _: None, 100_000_000)))


def test_a_subclass_with_one_iterator_for_all_epochs_keeps_it():
    class Endless(Torch):
        def __init__(self, name):
            super().__init__(Sleepy(1000), num_workers=1)
            self.iterator = super().__iter__()

        def __iter__(self):
            for _ in range(3):
                yield next(self.iterator)

    loader = Endless("train")
    tuned = tune(loader).loader()
    for one in (tuned, loader):
        assert [index.item() for _, index in one] == [0, 1, 2]
        getattr(one.iterator, "_shutdown_workers", int)()


@both
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_keeps_its_number_of_workers(cls, workers, home):
    result = tune(cls(Stream(20, workers), 4, num_workers=workers), "fast", max_workers=5)
    assert {trial.num_workers for trial in result.trials} == {workers}
    assert not StoredResults(home.folder).path.exists()


def test_a_dataset_that_needs_workers_is_tuned_with_them():
    result = tune(Torch(Calling(lambda _: get_worker_info().id), num_workers=3))
    assert {trial.num_workers for trial in result.trials} == {1}
    assert "only tried with workers" in str(result)


def test_start_up_is_counted_apart():
    loader = Torch(Stream(10**9), num_workers=2, worker_init_fn=lambda _: time.sleep(0.2))
    assert tune(loader).best.startup_s >= 0.2


def test_the_step_gets_real_batches_on_the_device_in_the_callers_process(home):
    seen = []
    loader = Torch(Sleepy(), 4, collate_fn=lambda samples: {"x": [torch.stack([x for x, _ in samples])]})
    tune(loader, step=lambda batch: seen.append(batch.pop("x")[0]), device="meta")
    assert len(seen) > 4
    assert {(batch.device.type, batch.shape) for batch in seen} == {("meta", (4, 4))}
    assert not StoredResults(home.folder).path.exists()


def test_a_step_given_as_a_time_bounds_the_rate():
    assert all(trial.rate <= 4 / 0.02 for trial in tune(Torch(Sleepy(), 4), step=0.02).trials)


def test_pinning_is_done_by_the_caller(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(trainer, "pin", lambda batch: pinned.append(threading.current_thread().name) or batch)
    tune(Torch(Sleepy(), 4, pin_memory=True), device="cpu")
    assert {name.startswith("potluck-pinner") for name in pinned} == {False, True}

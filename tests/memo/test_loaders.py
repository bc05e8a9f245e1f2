"""Shared functions under real loaders: torch's batches, with sharing where it is safe and nowhere else."""

import functools
import itertools
import os
import random
import types

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

import potluck
from potluck import shared
from potluck.machine.read_counter import ReadCounter
from potluck.machine.timeouts import timeouts
from potluck.memo import calls
from potluck.memo.calls import RECHECK_EVERY
from tests.support import shared_functions
from tests.support.parity import assert_same, describe
from tests.support.shared_functions import Calls, Layer, Methods, scaled, words
from tests.support.stores import HarshStore, fetching

TABLE = np.arange(16.0).reshape(8, 2)


@pytest.fixture(autouse=True)
def no_history_and_no_clock(monkeypatch):
    monkeypatch.setitem(vars(scaled), "_potluck_history", calls.CallHistory())
    monkeypatch.setattr(timeouts, "slow_key_s", float("inf"))


def run(make_dataset, workers=0, **how):
    return assert_same(lambda cls: cls(make_dataset(), None, num_workers=workers), **how).stats()


def counts(stats):
    return stats.computed, stats.rechecked + stats.reused


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "potluck"]


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: Calls(scaled),
        lambda: Calls(words),
        lambda: Calls(shared(lambda x: {"x": torch.full((2, 3), x).T, "name": f"n{x}"})),
        lambda: Calls(shared(functools.partial(np.full, 3))),
        lambda: Calls(shared(Layer()).eval()),
        lambda: Calls(torch.nn.Sequential(shared(Layer()), torch.nn.ReLU())),
        lambda: Calls(shared(lambda x: scaled(x) + 1)),
        lambda: Calls(lambda x: scaled(x).__imul__(2)),
        Methods,
    ],
)
def test_later_epochs_reuse_the_first(make_dataset, caplog):
    stats = run(make_dataset, epochs=3)
    assert (stats.computed, stats.rechecked, stats.reused) == (8, 1, 15)
    assert not notices(caplog)


def test_workers_reuse_what_other_workers_computed():
    stats = run(lambda: Calls(scaled, range(20)), workers=2)
    assert counts(stats) == (20, 20)


def test_first_rechecks_are_counted_for_the_job():
    stats = run(lambda: Calls(scaled, range(20)), workers=2, epochs=4)
    assert stats.rechecked in (1, 2)  # Both workers may start one before either has passed.


def test_hits_are_rechecked_until_a_recheck_has_passed(monkeypatch):
    store, function, unseen = HarshStore(), shared(lambda x: x + 1), itertools.count(step=999)
    with fetching(store):
        function(1)
    with monkeypatch.context() as patch, fetching(store) as counters:
        patch.setattr(ReadCounter, "read", lambda _: next(unseen))
        assert [function(1) for _ in range(4)] == [2] * 4
    assert (counters.rechecked, counters.reused) == (4, 0)
    with fetching(store) as counters:
        assert [function(1) for _ in range(4)] == [2] * 4
    assert (counters.rechecked, counters.reused) == (1, 3)


def test_a_function_that_never_hits_says_so_and_stops_filling_the_pool(caplog):
    def make_dataset():
        double = shared(lambda x: x * 2)
        return Calls(lambda _: double(torch.rand(3)), range(150))

    run(make_dataset, workers=1, epochs=1)
    assert not notices(caplog)
    stats = run(make_dataset, workers=1, epochs=2, seed=1)
    assert ["none of its results" in notice for notice in notices(caplog)] == [True]
    assert sum(stats.left_alone.values()) > 0.9 * (150 - calls.MOST_MISSES)


def test_a_look_at_the_first_batch_is_not_an_epoch(caplog):
    loader = potluck.DataLoader(Calls(scaled, range(150)), num_workers=1)
    next(iter(loader))
    assert len(list(loader)) == 150
    assert not notices(caplog)


@pytest.mark.slow
def test_a_spawned_worker_reuses_what_a_forked_one_computed():
    dataset = Calls(scaled)
    expected = describe(list(potluck.DataLoader(dataset, num_workers=1, multiprocessing_context="fork")))
    loader = potluck.DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    assert describe(list(loader)) == expected
    assert counts(loader.stats()) == (0, 8)


def test_a_small_share_of_later_hits_is_rechecked():
    stats = run(lambda: Calls(shared(lambda x: x + 1), [0] * (RECHECK_EVERY + 1)), epochs=1)
    assert (stats.computed, stats.rechecked) == (1, 2)


def test_inside_a_compose(image_folder):
    def make_dataset():
        blur = shared(transforms.Compose([transforms.Grayscale(), transforms.Lambda(lambda x: x.rotate(9))]))
        steps = [blur, transforms.RandomCrop(32), transforms.ToTensor()]
        return datasets.ImageFolder(image_folder, transforms.Compose(steps))

    stats = run(make_dataset)
    assert (stats.computed, stats.rechecked) == (24, 1)


def test_a_setting_that_changes_between_epochs(monkeypatch):
    def make_dataset():
        monkeypatch.setattr(shared_functions.ARGS, "scale", 3)
        return Calls(scaled)

    def between(loader, epoch):
        monkeypatch.setattr(shared_functions.ARGS, ["scale", "lr", "lr"][epoch], 5)

    assert counts(run(make_dataset, epochs=3, between=between)) == (16, 8)


def test_a_file_rewritten_with_the_same_size_and_time(tmp_path):
    paths = [tmp_path / str(number) for number in range(8)]

    def write(text):
        for path in paths:
            path.write_text(text + path.name)
            os.utime(path, (0, 0))

    def make_dataset():
        write("old")
        return Calls(shared(lambda path: path.read_text()), paths)

    assert counts(run(make_dataset, epochs=3, between=lambda *_: write("new"))) == (16, 8)


def test_nothing_is_pooled_without_a_pool():
    loader = potluck.DataLoader(Calls(scaled), share="none")
    assert len([*loader, *loader]) == 16
    assert counts(loader.stats()) == (0, 0)


class Counting:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x


class OwnsAGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, x):
        return x + self.generator.random()


def edits_its_argument(array):
    array += 1
    return 0


def after_the_call(function):
    return lambda x: (function(array := np.zeros(2) + x), array)


@pytest.mark.parametrize(
    ("make_function", "reason"),
    [
        (lambda: shared(lambda x: x + torch.rand(())), "torch's global"),
        (lambda: shared(lambda x: x + random.random()), "Python's global"),
        (lambda: shared(lambda x: x + np.random.normal()), "NumPy's global"),
        (lambda: shared(OwnsAGenerator()), "random generator"),
        (lambda: shared(Counting()), "changed during the call"),
        (lambda: after_the_call(shared(edits_its_argument)), "changed during the call"),
        (lambda: after_the_call(shared(lambda array: array[1:])), "shares memory"),
        (lambda: shared(lambda x: TABLE[x]), "shares memory"),
        (lambda: shared(lambda x: range(x)), "builtins.range"),
    ],
)
def test_what_is_not_pure_is_never_reused(make_function, reason, caplog):
    stats = run(lambda: Calls(make_function()), epochs=3)
    assert counts(stats) == (24, 0)
    assert [reason in notice for notice in notices(caplog)] == [True]
    assert [reason in what for what in stats.left_alone] == [True]


def test_a_function_that_is_cheaper_than_its_key_just_runs(monkeypatch):
    monkeypatch.setattr(timeouts, "slow_key_s", 0)
    monkeypatch.setattr(calls.CallHistory, "note_cost", lambda record, _: setattr(record, "cost_s", -1))
    monkeypatch.setattr(calls, "time", types.SimpleNamespace(thread_time=itertools.count().__next__))
    stats = run(lambda: Calls(scaled), epochs=5)
    assert counts(stats) == (40, 0)
    assert ["takes longer" in what for what in stats.left_alone] == [True]


def test_state_that_is_set_up_on_first_use(caplog):
    class Lazy:
        table = None

        def __call__(self, x):
            if self.table is None:
                self.table = np.arange(3)
            return self.table * x

    assert counts(run(lambda: Calls(shared(Lazy())), epochs=3)) == (9, 15)
    assert not notices(caplog)


def test_a_call_that_raises_is_made_again():
    assert counts(run(lambda: Calls(shared(lambda x: 1 // (x - 3))), errors=True)) == (9, 7)


def test_a_random_function_is_named_once_by_all_workers(caplog):
    @shared
    def add_noise(x):
        return x + torch.rand(())

    assert counts(run(lambda: Calls(add_noise), workers=2)) == (16, 0)
    assert [notice.count("add_noise is no longer shared") for notice in notices(caplog)] == [1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_result_that_varies_unseen_is_disabled(workers, caplog):
    """The state lies behind an installed function, as it does in a library that hides its generator."""

    def make_dataset():
        np.set_printoptions(precision=2)
        return Calls(shared(lambda x: np.array2string(np.array([x + 1 / 3]))))

    with np.printoptions():
        stats = run(make_dataset, workers, epochs=3, between=lambda *_: np.set_printoptions(precision=4))
    assert (stats.computed, stats.rechecked, stats.reused) == (23, 1, 0)
    assert ["two different results" in notice for notice in notices(caplog)] == [True]

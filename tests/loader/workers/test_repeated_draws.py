"""The warning that workers repeat each other's draws from a generator that the dataset owns."""

import logging
import random
import re

import numpy
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

import potluck
from potluck.machine.notices import topics_said
from tests.support.tuning_datasets import tune

KINDS = {
    "random": (random.Random, lambda it: it.random()),
    "RandomState": (numpy.random.RandomState, lambda it: it.normal(size=999)[0]),
    "Generator": (numpy.random.default_rng, lambda it: it.random()),
    "torch": (torch.Generator, lambda it: torch.randn(99, generator=it)[0].item()),
}
kinds = pytest.mark.parametrize("kind", KINDS)
SHARED, GLOBAL = random.Random(0), random.random.__self__


class Jitter:
    def __init__(self, kind="random"):
        self.make, self.draw = KINDS[kind]
        self.generator = self.make()

    def __call__(self, index):
        return self.draw(self.generator)


class Rows:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.steps[0](index)


class Shards(IterableDataset):
    """Its workers must shuffle alike, to share the items out."""

    def __init__(self, step):
        self.generator, self.step = random.Random(0), step

    def __iter__(self):
        return map(self.step, self.generator.sample(range(32), 32)[get_worker_info().id :: 2])


def draws(dataset, cls=potluck.DataLoader, **options):
    torch.manual_seed(0)
    return [value for batch in cls(dataset, 4, num_workers=2, collate_fn=list, **options) for value in batch]


def warnings(caplog):
    return [message for message in caplog.messages if "repeat each other" in message]


def check_warning_and_advice(dataset, caplog):
    repeating = draws(dataset)
    assert draws(dataset) == repeating == draws(dataset, torch.utils.data.DataLoader)
    assert len(set(repeating)) == 16
    (warning,) = warnings(caplog)
    advice = re.search("`(.*)`", warning)[1]
    topics_said().clear()
    assert len(set(draws(dataset, worker_init_fn=lambda _: exec(advice, globals())))) == 32
    assert len(warnings(caplog)) == 1


@kinds
def test_it_comes_once_and_its_advice_ends_the_repeats(kind, caplog):
    check_warning_and_advice(Subset(Rows(Jitter(kind)), range(32)), caplog)


def test_a_global_generator_and_a_streams_transform_are_found(caplog):
    check_warning_and_advice(Rows(lambda _: SHARED.random()), caplog)
    caplog.clear()
    check_warning_and_advice(Shards(Jitter()), caplog)


def test_a_global_in_a_helpers_comprehension_and_a_classes_transform_are_found(caplog):
    class Helped(Rows):
        def __getitem__(self, index):
            return self.helper()

        def helper(self):
            return sum(SHARED.random() for _ in range(2))

    class Owner(Rows):
        jitter = Jitter()

        def __getitem__(self, index):
            return self.jitter(index)

    check_warning_and_advice(Helped(), caplog)
    caplog.clear()
    check_warning_and_advice(Owner(), caplog)


def test_albumentations(caplog, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")

    class Images(Rows):
        def __getitem__(self, index):
            return self.steps[0](image=numpy.full((2, 2, 3), 0.5, numpy.float32))["image"].tobytes()

    check_warning_and_advice(Images(library.Compose([library.RandomGamma(p=1)])), caplog)


def test_a_generator_that_is_first_used_in_a_later_batch_is_found(caplog):
    jitter = Jitter()
    draws(Rows(lambda index: jitter(index) if index >= 16 else 0))
    assert len(warnings(caplog)) == 1


def test_an_object_that_refuses_to_be_looked_at_is_passed_over(caplog):
    class Unhashable(type):
        __hash__ = None

    class Proxy:
        __dict__ = property(lambda _: 1 / 0)

    check_warning_and_advice(Rows(Jitter(), Proxy(), Unhashable("Odd", (), {})()), caplog)


class SeededForEachSample(Jitter):
    def __call__(self, index):
        if isinstance(self.generator, numpy.random.Generator):
            self.generator.bit_generator.state = self.make(index).bit_generator.state
        else:
            getattr(self.generator, "manual_seed", self.generator.seed)(index)
        return super().__call__(index)


class ReplacedInEachWorker(Jitter):
    is_own = False

    def __call__(self, index):
        if not self.is_own:
            self.generator, self.is_own = self.make(self.generator.random() + get_worker_info().id), True
        return super().__call__(index)


@pytest.mark.parametrize(
    "dataset",
    [
        *(Rows(SeededForEachSample(kind)) for kind in KINDS),
        Rows(ReplacedInEachWorker()),
        Rows(float, *map(Jitter, KINDS)),
        Rows(lambda _: GLOBAL.random()),
        Shards(float),
    ],
    ids=[*KINDS, "replaced", "never drawn from", "the global one", "a stream's order"],
)
def test_there_is_none_where_nothing_repeats(dataset, caplog):
    assert len(set(draws(dataset))) == 32
    assert not warnings(caplog)


def test_tuning_gives_it_once_for_all_its_trials(capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("potluck"), "propagate", False)
    tune(potluck.DataLoader(Rows(Jitter()), 4, share="none"), max_workers=3)
    assert capfd.readouterr().err.count("repeat each other") == 1

"""What `num_workers="auto"` chooses never shows in the batches."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import potluck
from potluck.loader.config import requirements
from tests.support.auto_loaders import ManualController, Tagged, auto_loader, pids, read_until, tell
from tests.support.loader_datasets import Made, Stream, draws, wide_and_random


@pytest.fixture
def manual(monkeypatch):
    return ManualController(monkeypatch)


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def drawn(index):
    return index, *draws()


class Lazy:
    """A sampler that draws from the global generators as it goes."""

    def __iter__(self):
        for _ in range(60):
            yield int(torch.randint(20, ())) + random.randrange(20) + int(np.random.randint(20))


def train(manual, settings, make_loader, limit=None):
    """Two epochs of batches and of a training step's own draws."""
    seed()
    loader, record, settings = make_loader(), [], itertools.cycle(settings)
    for _ in range(2):
        manual.choose(*next(settings))
        for batch in itertools.islice(loader, limit):
            manual.choose(*next(settings))
            record.append(plain([batch, draws()]))
    return record


RESTLESS = [(3, 1)] * 3 + [(1, 8)] * 2 + [(4, 2)] * 4


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        (lambda: {"shuffle": True}, None),
        (lambda: {"shuffle": True, "persistent_workers": True}, 9),
        (lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}, 11),
        (lambda: {"sampler": Lazy()}, 9),
    ],
    ids=["shuffle", "persistent", "generator", "lazy sampler"],
)
def test_batches_and_the_trainers_draws_are_the_same_whatever_is_chosen(manual, options, limit):
    def make():
        return auto_loader(Made(drawn, 60), 4, **options())

    calm = train(manual, [(1, 1)], make, limit)
    assert calm == train(manual, RESTLESS, make, limit)
    for generator in (1, 2, 3):
        values = [str(value) for batch, _ in calm for value in batch[generator]]
        assert len(set(values)) == len(values)


def test_the_order_and_the_trainers_draws_are_torchs(manual):
    def make(cls, workers):
        return lambda: cls(range(30), 4, shuffle=True, num_workers=workers)

    assert train(manual, RESTLESS, make(potluck.DataLoader, "auto")) == train(
        manual, RESTLESS, make(DataLoader, 1)
    )


def test_batches_in_buffers_outlive_their_workers_and_a_server_changes_nothing(manual):
    def kept(share, settings):
        seed()
        loader = auto_loader(Made(wide_and_random, 40), 2, share=share)
        return [
            batch for batch, setting in zip(loader, itertools.cycle(settings)) if not manual.choose(*setting)
        ]

    assert plain(kept("exact", RESTLESS)) == plain(kept("none", [(1, 1)]))


def test_tasks_larger_than_a_packet_and_more_than_the_task_queue_holds(manual):
    manual.choose(2, 500)
    for size, count in [(9000, 3), (1500, 30)]:
        loader = auto_loader(range(size * count), size, collate_fn=sum)
        assert list(loader) == [sum(range(n * size, (n + 1) * size)) for n in range(count)]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_late_worker_has_the_dataset_that_the_first_ones_got(manual, persistent):
    dataset = Tagged()
    loader = auto_loader(dataset, persistent_workers=persistent)
    for epoch in range(2):
        dataset.state = epoch
        manual.choose(1)
        batches = iter(loader)
        dataset.state = "changed during the epoch"
        read_until(batches, lambda _: len(batches._workers) == 1, "one is left")  # noqa: B023
        manual.choose(3)
        samples = read_until(batches, lambda read: len(pids(read)) >= 3, "three have worked")
        assert {sample["state"] for sample in samples} == {0 if persistent else epoch}


@pytest.mark.parametrize(
    "context", ["fork", *(pytest.param(c, marks=pytest.mark.slow) for c in ("spawn", "forkserver"))]
)
def test_workers_come_and_go_under_each_start_method(manual, monkeypatch, context):
    monkeypatch.setattr("potluck.loader.autoscale.autoscaler.usable_cpus", lambda: 1)
    manual.choose(1)
    dataset = Tagged()
    loader = auto_loader(dataset, multiprocessing_context=context, worker_init_fn=tell)
    batches = iter(loader)
    dataset.state = 1
    manual.choose(2)
    samples = read_until(batches, lambda read: len(pids(read[-20:])) == 2, "both work", seconds=150)
    assert (loader.stats().workers, loader.stats().prefetch_factor) == (2, 2)
    manual.choose(1, 5)
    samples += read_until(batches, lambda _: len(batches._workers) == 1, "one is left")
    assert (loader.stats().workers, loader.stats().prefetch_factor) == (1, 5)
    assert [(sample["index"], sample["state"]) for sample in samples] == [(n, 0) for n in range(len(samples))]
    assert {(sample["id"], sample["told"]) for sample in samples} == {(0, 0), (1, 1)}


class Augmenting(Tagged):
    """Owns its generator, as albumentations does."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"own": self.generator.random()}


def seed_own_generator(_):
    info = get_worker_info()
    info.dataset.generator = random.Random(info.seed)


def test_a_number_is_used_again_but_never_a_seed(manual):
    batches, samples = iter(auto_loader(Augmenting(), worker_init_fn=seed_own_generator)), []
    for count in (2, 3, 4):
        manual.choose(2)
        samples += read_until(batches, lambda read: len(pids(samples + read)) >= count, "a new one")  # noqa: B023
        manual.choose(1)
        samples += read_until(batches, lambda _: len(batches._workers) == 1, "one is left")
    assert {sample["id"] for sample in samples} == {0, 1}
    assert len({sample["of"] for sample in samples}) == 1 < samples[0]["of"]
    assert len({sample["own"] for sample in samples}) == len(samples)


def test_a_stream_has_one_worker_and_torchs_batches(manual, caplog):
    expected = train(manual, RESTLESS, lambda: DataLoader(Stream(), 2, num_workers=1))
    loader = auto_loader(Stream(), 2)
    assert train(manual, RESTLESS, lambda: loader) == expected
    assert loader.num_workers == loader.stats().workers == 1
    assert "IterableDataset one worker" in caplog.text


def test_auto_is_an_int_that_survives_being_handed_on(manual):
    loader = auto_loader(range(4), prefetch_factor=3)
    assert isinstance(loader.num_workers, int)
    assert 1 <= loader.num_workers <= 8
    changed = potluck.DataLoader(range(4), None)
    changed.num_workers = "auto"
    rebuilt = potluck.DataLoader(range(4), None, num_workers=loader.num_workers)
    manual.choose(2, 7)
    for other in (
        pickle.loads(pickle.dumps(loader)),
        copy.deepcopy(loader),
        copy.copy(loader),
        rebuilt,
        changed,
    ):
        assert list(other) == [0, 1, 2, 3]
        assert other.stats().prefetch_factor == 7
    loader.num_workers = 1
    assert (loader.stats().workers, loader.stats().prefetch_factor) == (1, 3)
    assert list(DataLoader(range(4), None, num_workers=rebuilt.num_workers)) == [0, 1, 2, 3]


@pytest.mark.parametrize("typed", ["Auto", "4", ""])
def test_other_strings_are_refused(typed):
    with pytest.raises(ValueError, match=f'num_workers must be an int or "auto", but got {typed!r}'):
        potluck.DataLoader(range(4), num_workers=typed)


@pytest.mark.parametrize("why", ["disabled", "unsupported"])
def test_torchs_own_loader_gets_a_fixed_number(monkeypatch, why):
    if why == "disabled":
        monkeypatch.setenv("POTLUCK_DISABLE", "1")
    else:
        monkeypatch.setattr(requirements, "unsupported", lambda: "this is a test")
    loader = auto_loader(range(4))
    batches = iter(loader)
    assert type(batches).__module__.startswith("torch")
    assert len(batches._workers) == loader.stats().workers
    assert list(batches) == [0, 1, 2, 3]

"""A resumed loader gives what the original went on to give."""

import io
import itertools
import json
import random
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import data

import potluck
from potluck.machine.timeouts import timeouts
from tests.support.files import write_image_folder
from tests.support.loader_datasets import Made, Noisy, Stream, draws
from tests.support.neighbours import loader_of, numbered_folder, small_server
from tests.support.parity import describe, seed_everything
from tests.support.processes import wait_until


def noisy(index):
    return index, *draws()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    assert file.tell() < 100_000 + len(BALLAST) * file.getvalue().count(BALLAST)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, epochs, first=0, save=lambda *_: None):
    """A step draws too. Saves before each epoch, after its `iter`, and after each step."""
    seen = []
    for epoch in range(first, epochs):
        save(epoch, len(seen))
        getattr(loader.sampler, "set_epoch", int)(epoch)
        batches = iter(loader)
        save(epoch, len(seen))
        for batch in batches:
            seen.append(describe((batch, torch.rand(1))))
            save(epoch, len(seen))
    return seen


def assert_resumes(build, points=slice(None)):
    seed_everything(0)
    loader, states = build(), []
    whole = train(loader, 3, save=lambda *at: states.append((*at, through_a_file(loader.state_dict()))))
    for epoch, count, state in states[points]:
        seed_everything(1)
        loader = build()
        loader.load_state_dict(state)
        assert train(loader, 3, epoch) == whole[count:], (epoch, count)
    return whole


class Counting(data.Sampler):
    """Its order can't be had again without its state. It repeats indices."""

    def __init__(self):
        self.epoch = self.given = 0

    def __iter__(self):
        while self.given < 7:
            self.given += 1
            yield (self.given + self.epoch) % 3
        self.epoch, self.given = self.epoch + 1, 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Shards(data.IterableDataset):
    def __init__(self):
        self.given = self.loads = 0

    def __iter__(self):
        info = data.get_worker_info()
        while self.given < (3 if info and info.id else 7):
            self.given, self.loads = self.given + 1, self.loads + 1
            yield noisy(self.given)
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


BALLAST = bytes(70_000)  # A state with this is too large to be taken for every batch.


class Ballasted(Counting):
    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given, "ballast": BALLAST}


class LargeShards(Shards):
    def state_dict(self):
        return {"given": self.given, "ballast": BALLAST}


class Wrapper(data.Sampler):
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return iter([index for part in self.parts for index in part])


class Lazy:
    def __iter__(self):
        return (int(torch.randint(7, ())) for _ in range(13))


def torchdatas(dataset):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return samplers.StatefulDistributedSampler(dataset, 1, 0)


CASES = {
    "shuffle": lambda: {"dataset": Noisy(7), "shuffle": True},
    "generator": lambda: {
        "dataset": Noisy(7),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(3),
    },
    "distributed": lambda: {"dataset": Noisy(14), "sampler": data.DistributedSampler(range(14), 2, 1)},
    "own sampler": lambda: {"dataset": Noisy(7), "sampler": Counting()},
    "torchdata's sampler": lambda: {"dataset": Noisy(7), "sampler": torchdatas(range(7))},
    "lazy sampler": lambda: {"dataset": Noisy(7), "sampler": Lazy()},
    "large sampler": lambda: {"dataset": Noisy(7), "sampler": Ballasted()},
    "wrapped sampler": lambda: {"dataset": Noisy(7), "sampler": Wrapper(Counting())},
    "wrapped generator": lambda: {
        "dataset": Noisy(7),
        "sampler": Wrapper(data.RandomSampler(range(7), generator=torch.Generator().manual_seed(3))),
    },
    "large stream": lambda: {"dataset": LargeShards()},
    "stream": lambda: {"dataset": Stream((7, 2))},
    "own stream": lambda: {"dataset": Shards()},
}


@pytest.mark.parametrize("case", CASES)
def test_without_workers_from_every_point(case):
    assert_resumes(lambda: potluck.DataLoader(batch_size=2, **CASES[case]()))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("persistent", [False, True])
def test_with_workers(case, persistent):
    how = {"batch_size": 2, "num_workers": 2, "persistent_workers": persistent}
    assert_resumes(lambda: potluck.DataLoader(**how, **CASES[case]()), slice(6, 13, 3))


@pytest.mark.parametrize("case", ["shuffle", "generator", "own sampler", "large sampler", "lazy sampler"])
def test_auto(case):
    def build():
        return potluck.DataLoader(
            **CASES[case]() | {"dataset": Made(noisy)}, batch_size=2, num_workers="auto"
        )

    assert_resumes(build, slice(6, 13, 3))


@pytest.mark.parametrize("share", ["order", "all"])
def test_seeds_of_samples_go_on(share, monkeypatch):
    monkeypatch.setenv("POTLUCK_MEMORY", "0")
    for case in ("shuffle", "own sampler", "large sampler"):
        assert_resumes(lambda case=case: potluck.DataLoader(batch_size=2, share=share, **CASES[case]()))


def test_saving_changes_nothing():
    def build():
        return potluck.DataLoader(Noisy(), 2, True, num_workers=1)

    whole = assert_resumes(build, slice(0))
    seed_everything(0)
    assert train(build(), 3) == whole


def resumed(build, count):
    loader = build()
    batches = iter(loader)
    first = [next(batches) for _ in range(count)]
    (another := build()).load_state_dict(through_a_file(loader.state_dict()))
    return first, another


def test_skipped_samples_are_not_loaded():
    loaded = []
    _, loader = resumed(lambda: potluck.DataLoader(Made(lambda i: loaded.append(i) or i), 2, True), 3)
    list(loader)
    assert sorted(loaded) == list(range(8))
    _, loader = resumed(lambda: potluck.DataLoader(Shards(), 2), 3)
    assert len(list(loader)) == loader.dataset.loads == 1


def test_persistent_workers_after_an_abandoned_epoch():
    loader, another = (
        potluck.DataLoader(Noisy(), 2, True, num_workers=2, persistent_workers=True) for _ in "ab"
    )
    next(iter(loader))
    batches = iter(loader)
    another.load_state_dict(loader.state_dict())
    assert describe(list(another)) == describe(list(batches))


@pytest.mark.parametrize("workers", [0, 1, "auto"])
@pytest.mark.parametrize(("peeked", "saved"), [(0, 0), (2, 2), (2, 4)])
def test_a_peek_does_not_replace_the_running_epoch(workers, peeked, saved):
    def build():
        return potluck.DataLoader(Made(noisy, 12), 2, True, num_workers=workers)

    loader, rest = build(), []
    for number, batch in enumerate(loader):
        rest.append(batch)
        if number == peeked:
            list(itertools.islice(loader, max(peeked, 1)))
        if number == saved:
            state, rest = loader.state_dict(), []
    expected = describe([*rest, *loader])
    (loader := build()).load_state_dict(state)
    assert describe([*loader, *loader]) == expected


def test_an_iterator_that_is_kept_after_a_peek_does_not_replace_a_later_epoch():
    loader, another = (potluck.DataLoader(range(8), None) for _ in "ab")
    next(kept := iter(loader))
    list(itertools.islice(loader, 3))
    another.load_state_dict(loader.state_dict())
    assert (list(another), next(kept)) == ([3, 4, 5, 6, 7], 1)


class Sticky(data.IterableDataset):
    """It starts every pass from the state that it was given."""

    start = given = 0

    def __iter__(self):
        for given in range(self.start + 1, 13):
            self.given = given
            yield {"id": self.given}

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Delegating(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def hugging_face():
    return pytest.importorskip("datasets").Dataset.from_dict({"id": range(12)}).to_iterable_dataset()


STREAMS = {
    "sticky": Sticky,
    "Hugging Face": hugging_face,
    "wrapped": lambda: Delegating(hugging_face()),
    "shuffle buffer": lambda: hugging_face().shuffle(seed=0, buffer_size=6),
}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_state_applies_to_one_pass(stream, workers):
    how = {"num_workers": workers, "persistent_workers": bool(workers)}
    points = slice(3, 8) if workers else slice(None)
    assert len(assert_resumes(lambda: potluck.DataLoader(STREAMS[stream](), 4, **how), points)) == 9


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samplers_state_applies_to_one_pass(workers):
    def build():
        return potluck.DataLoader(Made(lambda row: row["id"], 12), 4, sampler=Sticky(), num_workers=workers)

    assert len(assert_resumes(build, slice(3, 8) if workers else slice(None))) == 9


def test_a_hugging_face_stream_after_a_peek_and_saved_again():
    first, second, third = (potluck.DataLoader(hugging_face(), 4) for _ in "abc")
    batches = iter(first)
    next(batches), next(iter(first)), next(batches)
    second.load_state_dict(first.state_dict())
    batches = iter(second)
    third.load_state_dict(second.state_dict())
    assert [batch["id"].tolist() for batch in (*batches, *third)] == [[8, 9, 10, 11]] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_dict_that_takes_arguments_is_not_called(workers):
    class Mosaic(Sticky):
        def state_dict(self, num_samples, from_beginning):
            raise AssertionError

    _, loader = resumed(lambda: potluck.DataLoader(Mosaic(), 4, num_workers=workers), 2)
    assert [batch["id"].tolist() for batch in loader] == [[9, 10, 11, 12]]


@pytest.mark.parametrize("base", [data.Dataset, data.IterableDataset])
def test_a_state_that_is_the_whole_dataset_is_asked_for_once_and_never_copied(base, caplog):
    class Table(torch.nn.Module, base):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.empty(1 << 24))
            self.calls = 0

        def __len__(self):
            return 20

        def __iter__(self):
            return (self[index] for index in range(20))

        def __getitem__(self, index):
            return self.calls

        def state_dict(self):
            self.calls += 1
            return super().state_dict()

    loader = potluck.DataLoader(Table(), None, num_workers=1)
    with mock.patch.object(torch, "save", side_effect=SystemExit):  # A tensor is pickled through it.
        assert max(loader) == 1
    next(iter(loader))
    assert "worker 0" not in loader.state_dict()["own"]
    assert ("over 64 kB" in caplog.text) == (base is data.Dataset)


def test_a_samplers_large_state_is_not_taken_for_every_batch(monkeypatch):
    class Shuffled(data.Sampler):
        """Only its state says what its order is."""

        calls, order, given = 0, None, 0

        def __iter__(self):
            self.order = self.order or random.Random().sample(range(50_000), 50_000)
            while self.given < len(self.order):
                self.given += 1
                yield self.order[self.given - 1]

        def state_dict(self):
            Shuffled.calls += 1
            return {"order": self.order, "given": self.given}

        def load_state_dict(self, state):
            vars(self).update(state)

    monkeypatch.setattr(timeouts, "large_state_s", 1e6)
    loader, another = (potluck.DataLoader(range(50_000), 500, sampler=Shuffled()) for _ in "ab")
    first = list(itertools.islice(loader, 60))
    assert Shuffled.calls == 2
    another.load_state_dict(loader.state_dict())
    assert torch.cat([*first, *another]).tolist() == loader.sampler.order


def test_a_sampler_that_gives_another_order_is_named(caplog):
    orders = iter([range(8), range(7, -1, -1)])
    _, loader = resumed(lambda: potluck.DataLoader(range(8), 2, sampler=next(orders)), 1)
    assert len(list(loader)) == 3
    assert "another order" in caplog.text


def test_a_resumed_loader_can_be_saved_again_and_replaces_the_same_samples():
    def build():
        dataset = Made(lambda index: noisy(index) if index % 3 else 1 / 0, 12)
        return potluck.DataLoader(dataset, 2, True, num_workers=2, on_error="skip")

    seed_everything(0)
    whole, state = list(build()), {}
    seed_everything(0)
    for expected in whole[:4]:
        (loader := build()).load_state_dict(state)
        assert describe(next(iter(loader))) == describe(expected)
        state = loader.state_dict()


@pytest.mark.parametrize(("workers", "rank"), [(0, 0), (1, 1)])
def test_other_workers_or_another_rank_go_on_with_their_samples(workers, rank, monkeypatch):
    def build(workers, rank):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        return potluck.DataLoader(range(12), 2, sampler=range(rank, 12, 2), num_workers=workers)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    next(iter(first := build(1, 0)))
    state = first.state_dict()
    (loader := build(workers, rank)).load_state_dict(state)
    assert torch.cat(list(loader)).tolist() == list(range(4 + rank, 12, 2))


def test_out_of_order(tmp_path):
    def make(index):
        wait_until(lambda: index or (tmp_path / "go").exists(), "it is released")
        return index

    first, loader = resumed(
        lambda: potluck.DataLoader(Made(make, 12), None, num_workers=2, in_order=False), 3
    )
    (tmp_path / "go").touch()
    assert 0 not in first
    assert sorted([*first, *loader]) == list(range(12))


def test_shared_order_resumes_with_the_samples_not_delivered(home, monkeypatch, tmp_path):
    small_server(home, monkeypatch)
    dataset = numbered_folder(write_image_folder(tmp_path / "images", 120))
    neighbour, state, seen, moved = iter(loader_of(dataset, 9)), {}, [], 0
    for how, count in (({"num_workers": 1}, 6), ({}, 5), ({"share": "none"}, 9)):
        (loader := loader_of(dataset, 1, **how)).load_state_dict(state)
        next(neighbour), next(neighbour)
        batches = iter(loader)
        for _ in range(count):
            seen += next(batches)[1].tolist()
        state, moved = through_a_file(loader.state_dict()), moved + loader.stats().reordered
    assert moved
    assert not list(batches)
    assert sorted(seen) == list(range(len(dataset)))


@pytest.mark.parametrize(
    ("change", "length", "size", "reason"),
    [
        ({}, 9, 2, "dataset length: 8 in the state, 9 here"),
        ({}, 8, 3, "batch size: 2 in the state, 3 here"),
        ({"version": 2}, 8, 2, "version 2"),
        ({"format": None}, 8, 2, "not a state"),
        ({"body": b"x"}, 8, 2, "damaged"),
        ({"body": zlib.compress(b"\x01")}, 8, 2, "damaged"),
    ],
)
def test_refusals(change, length, size, reason):
    state = potluck.DataLoader(range(8), 2).state_dict() | change
    with pytest.raises(ValueError, match=reason):
        potluck.DataLoader(range(length), size).load_state_dict(state)


def test_a_state_of_version_1_still_loads():
    sample = json.loads((Path(__file__).parent / "state-v1.json").read_text())
    loader = potluck.DataLoader(Made(lambda index: (index, random.randrange(99))), 2, True, num_workers=1)
    loader.load_state_dict(sample["state"] | {"body": bytes.fromhex(sample["state"]["body"])})
    assert [[part.tolist() for part in batch] for batch in loader] == sample["rest"]

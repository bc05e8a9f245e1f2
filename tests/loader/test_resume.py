"""A resumed loader gives what the original went on to give."""

import io
import json
import random
import zlib
from pathlib import Path

import pytest
import torch
from torch.utils import data

import potluck
from tests.support.files import write_image_folder
from tests.support.loader_datasets import Made, Noisy, Stream, draws
from tests.support.neighbours import loader_of, numbered_folder, small_server
from tests.support.parity import describe, seed_everything
from tests.support.processes import wait_until


def noisy(index):
    return index, *draws()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    assert file.tell() < 100_000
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


@pytest.mark.parametrize("case", ["shuffle", "generator", "own sampler", "lazy sampler"])
def test_auto(case):
    def build():
        return potluck.DataLoader(
            **CASES[case]() | {"dataset": Made(noisy)}, batch_size=2, num_workers="auto"
        )

    assert_resumes(build, slice(6, 13, 3))


@pytest.mark.parametrize("share", ["order", "all"])
def test_seeds_of_samples_go_on(share, monkeypatch):
    monkeypatch.setenv("POTLUCK_MEMORY", "0")
    for case in ("shuffle", "own sampler"):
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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_lightning_resumes_within_an_epoch_and_after_one(tmp_path):
    lightning = pytest.importorskip("lightning")
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch, _):
            self.seen.append(describe(batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(seed, path=None, *callbacks):
        seed_everything(seed)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        how = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks), "accelerator": "cpu"}
        loader = potluck.DataLoader(Noisy(8), 2, True, num_workers=1)
        lightning.Trainer(max_steps=12, **how, **quiet).fit(model := Model(), loader, ckpt_path=path)
        return model.seen

    steps = checkpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = fit(0, None, steps, checkpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert fit(1, tmp_path / "step=6.ckpt") == whole[6:]
    assert fit(1, tmp_path / "epoch=0.ckpt") == whole[4:]
    assert fit(1, tmp_path / "step=4.ckpt") == whole[4:]

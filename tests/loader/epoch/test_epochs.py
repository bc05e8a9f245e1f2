"""When samplers are read, and when workers see changes."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import potluck
from tests.support.loader_datasets import Made, Noisy, identity, pid
from tests.support.parity import assert_same
from tests.support.processes import wait_until

MODES = pytest.mark.parametrize(
    "mode",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)


class Logged:
    def __init__(self, log, items):
        self.log, self.items = log, items

    def __iter__(self):
        self.log.append("iter")
        return self

    def __next__(self):
        self.log.append("next")
        return next(self.items)


@MODES
@pytest.mark.parametrize("argument", ["sampler", "batch_sampler"])
@pytest.mark.parametrize("length", [9, None])
def test_a_sampler_is_read_at_the_same_points(mode, argument, length):
    def log_of(cls):
        log, indices = [], itertools.islice(itertools.count(), length)
        items = indices if argument == "sampler" else ([index, index] for index in indices)
        loader = cls(Made(identity), **{argument: Logged(log, items)}, **mode)
        for _ in range(2):
            for batch in itertools.islice(loader, 6):
                log.append(batch.tolist())
            log.append("end")
        return log

    assert log_of(potluck.DataLoader) == log_of(DataLoader)


@MODES
def test_an_endless_sampler_that_draws_and_changes_the_dataset(mode):
    class Endless:
        def __init__(self, dataset):
            self.dataset = dataset

        def __iter__(self):
            self.dataset.epoch += int(torch.randint(1, 9, ()))
            return (int(torch.randint(11, ())) for _ in itertools.count())

    assert_same(lambda cls: cls(dataset := Noisy(), 2, sampler=Endless(dataset), **mode), limit=5, epochs=3)


@MODES
def test_a_sampler_that_grows_during_the_epoch(mode):
    def batches_of(cls):
        indices, seen = list(range(6)), []
        for index in cls(Made(identity), None, sampler=indices, **mode):
            seen.append(index)
            if index < 30:
                indices.append(index + 10)
        return seen

    assert batches_of(potluck.DataLoader) == batches_of(DataLoader)


@MODES
def test_a_sampler_that_raises(mode):
    class Failing:
        def __iter__(self):
            yield from range(7)
            raise OSError("no more")

    assert_same(lambda cls: cls(Noisy(), sampler=Failing(), **mode), errors=True)


@MODES
def test_changes_between_epochs_are_seen_when_torch_sees_them(mode):
    def change(loader, epoch):
        loader.dataset.epoch = epoch + 1
        loader.dataset.length += 2
        loader.collate_fn = lambda samples: (epoch, default_collate(samples))

    assert_same(lambda cls: cls(Noisy(), 4, True, **mode), epochs=3, between=change)


@MODES
def test_changed_transforms_are_seen_when_torch_sees_them(mode, image_folder, monkeypatch):
    from torchvision import datasets, transforms

    def build(cls):
        chain = transforms.Compose([transforms.RandomResizedCrop(48), transforms.ToTensor()])
        return cls(datasets.ImageFolder(image_folder, chain), 6, True, **mode)

    def change(loader, epoch):
        if epoch == 0:
            loader.dataset.transform.transforms[0].size = (40, 56)
        else:
            loader.dataset.transform = transforms.Compose([transforms.CenterCrop(50), transforms.ToTensor()])

    monkeypatch.delenv("POTLUCK_SHARE")
    assert assert_same(build, epochs=3, between=change).stats().reused > 0


@pytest.mark.parametrize("limit", [0, 1, 4, None])
def test_persistent_workers_restart_at_any_point(limit):
    assert_same(
        lambda cls: cls(Noisy(15), 2, True, num_workers=2, persistent_workers=True), limit=limit, epochs=4
    )


@pytest.mark.parametrize(("persistent", "processes"), [(True, 2), (False, 4)])
def test_only_persistent_workers_serve_two_epochs(persistent, processes):
    loader = potluck.DataLoader(Made(pid), None, num_workers=2, persistent_workers=persistent)
    assert len({*loader, *loader}) == processes


def test_the_number_of_workers_may_change_between_epochs():
    def change(loader, epoch):
        loader.num_workers = (3, 0, 0)[epoch]

    assert_same(lambda cls: cls(Noisy(), 2, num_workers=1), epochs=3, between=change)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterators_are_independent_and_stay_ended(workers):
    loader = potluck.DataLoader(Made(identity), None, num_workers=workers)
    first, second = iter(loader), iter(loader)
    assert len(first) == 8
    assert list(zip(first, second, strict=True)) == [(n, n) for n in range(8)]
    assert list(first) == []


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rank", range(3))
def test_a_rank_gets_exactly_its_samplers_indices(rank, drop_last, monkeypatch):
    def build(cls):
        sampler = DistributedSampler(range(11), num_replicas=3, rank=rank, drop_last=drop_last)
        return cls(Noisy(), 2, sampler=sampler, num_workers=rank)

    monkeypatch.delenv("POTLUCK_SHARE")
    loader = assert_same(build, between=lambda loader, epoch: loader.sampler.set_epoch(epoch + 1))
    assert [index for batch in loader for index in batch[0].tolist()] == list(loader.sampler)


def test_out_of_order_batches_pass_a_blocked_worker(tmp_path):
    def make(index):
        wait_until(lambda: index or (tmp_path / "go").exists(), "the first sample is released")
        return index

    batches = iter(potluck.DataLoader(Made(make, 12), None, num_workers=2, in_order=False))
    early = list(itertools.islice(batches, 10))
    (tmp_path / "go").touch()
    assert (early, list(batches)) == ([1, *range(3, 12)], [0, 2])

"""Batch buffers are reused, but never while anything can still see them."""

import copy
import errno
import io
import itertools
import multiprocessing
import os
import pickle
import random
import resource
import socket
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

import potluck
from potluck.loader.batches import buffers
from tests.support.loader_datasets import WIDE, Made, buffer_of, wide
from tests.support.parity import assert_same


def numbered(length=40, **options):
    """Batch `n` is full of `n`."""
    return potluck.DataLoader(Made(wide, length), num_workers=1, **options)


def assert_rest_reuses_buffers(batches):
    used = [buffer_of(batch) for batch in batches]
    assert None not in used
    assert len(set(used)) <= len(used) // 3


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": None}, {"collate_fn": torch.stack}, {"collate_fn": lambda s: default_collate(s) + 1}],
    ids=["default", "no batching", "own stack", "changed after collation"],
)
def test_buffers_are_reused(options):
    assert_rest_reuses_buffers(numbered(**options))


def test_abandoned_epochs_give_their_buffers_back():
    # With so deep a prefetch no spare buffer is ever dropped, so timing can't add to those that are made.
    loader = numbered(3, persistent_workers=True, prefetch_factor=200)
    assert_rest_reuses_buffers(next(iter(loader)) for _ in range(40))


def saved_for_backward(batch):
    weights = torch.ones(WIDE, requires_grad=True)
    return weights, (batch * weights).sum()


def array_of_moved_batch(batch):
    array = batch.numpy()
    batch.share_memory_()
    return array


# How to hold on to a batch's memory without the batch, and how to read it afterwards.
HOLDERS = {
    "view": (lambda batch: batch[0, 5:9], np.asarray),
    "detached": (torch.Tensor.detach, np.asarray),
    "data": (lambda batch: batch.data, np.asarray),
    "array": (lambda batch: batch.numpy()[0], np.asarray),
    "memoryview": (lambda batch: memoryview(batch.numpy()), np.asarray),
    "storage": (torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
    "part of storage": (lambda batch: batch.untyped_storage()[64:128], lambda s: torch.empty(0).set_(s)),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "autograd": (saved_for_backward, lambda held: torch.autograd.grad(held[1], held[0])[0]),
    "shallow copy": (copy.copy, np.asarray),
    "deep copy": (copy.deepcopy, np.asarray),
    "shared": (torch.Tensor.share_memory_, np.asarray),
    "array of a batch that moved": (array_of_moved_batch, np.asarray),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_held_batch_never_changes(holder):
    hold, read = HOLDERS[holder]
    batches = iter(numbered())
    next(batches)
    held = hold(next(batches))
    assert_rest_reuses_buffers(batches)
    assert (read(held) == 1).all()


@pytest.mark.parametrize("loader_options", [{}, {"batch_size": None}])
def test_a_batch_that_a_forked_child_holds_never_changes(loader_options):
    context = multiprocessing.get_context("fork")
    batches, finished, held = iter(numbered(**loader_options)), context.Event(), []
    held.append(next(batches).numpy())
    child = context.Process(target=lambda: os._exit(int(not finished.wait(60) or held[0].any())))
    child.start()
    held.clear()
    assert_rest_reuses_buffers(batches)
    finished.set()
    child.join(60)
    assert child.exitcode == 0


def test_batches_that_the_worker_keeps_never_change():
    def build(cls):
        kept = []

        def collate(samples):
            kept.append(default_collate(samples).numpy())
            return torch.from_numpy(kept[-1]), [float(array.sum()) for array in kept[::3]]

        return cls(Made(wide, 30), num_workers=1, collate_fn=collate)

    assert_same(build, epochs=1)


def test_a_batch_that_the_worker_returns_again():
    def build(cls):
        cache = {}
        dataset = Made(lambda index: cache.setdefault(index % 3, default_collate([wide(index)])), 40)
        return cls(dataset, None, num_workers=1)

    assert_same(build, epochs=1)


def test_samples_that_a_dataset_keeps_are_its_own(image_folder):
    from torchvision import datasets, transforms

    class Caching(datasets.ImageFolder):
        def __getitem__(self, index):
            cache = vars(self).setdefault("cache", {})
            if index not in cache:
                cache[index] = super().__getitem__(index)[0]
            return cache[index], cache[index].untyped_storage().nbytes()

    def build(cls):
        chain = transforms.Compose([transforms.RandomResizedCrop(48), transforms.ToTensor()])
        return cls(Caching(image_folder, chain), 2, True, num_workers=1, persistent_workers=True)

    assert_same(build, epochs=3)


def test_kept_image_batches_never_change(image_folder, monkeypatch):
    from torchvision import datasets, transforms

    def every_third(cls):
        torch.manual_seed(0)
        loader = cls(datasets.ImageFolder(image_folder, chain), 2, num_workers=1, persistent_workers=True)
        return loader, [images for _ in range(3) for images, _ in itertools.islice(loader, 0, None, 3)]

    monkeypatch.delenv("POTLUCK_SHARE")
    chain = transforms.Compose([transforms.RandomResizedCrop(48), transforms.ToTensor()])
    (loader, ours), (_, theirs) = every_third(potluck.DataLoader), every_third(torch.utils.data.DataLoader)
    assert torch.equal(torch.stack(ours), torch.stack(theirs))
    assert loader.stats().reused > 0


def test_a_loader_in_a_workers_thread_leaves_the_workers_buffers_alone():
    def make(_):
        found = []
        inner = potluck.DataLoader(Made(wide, 1))
        thread = threading.Thread(target=lambda: found.extend(map(buffer_of, inner)))
        thread.start()
        thread.join()
        return found

    assert list(potluck.DataLoader(Made(make, 1), None, num_workers=1)) == [[None]]


@pytest.mark.parametrize("persistent", [False, True])
def test_parts_of_batches_that_are_kept_for_any_time_never_change(persistent):
    def make(index):
        whole = torch.full((100_000,), float(index))
        return [whole[50_000:50_010], whole, wide(index), whole.clone()[70_000:70_010], wide(index)]

    loader = potluck.DataLoader(
        Made(make, 60), 2, num_workers=2, collate_fn=list, persistent_workers=persistent
    )
    chance, kept = random.Random(0), []
    for batch in itertools.chain(loader, loader):
        kept += [(part, float(sample[1][0])) for sample in batch for part in sample]
        assert all((part == index).all() for part, index in kept)
        kept = [entry for entry in kept if chance.random() < 0.6]


def test_a_part_never_changes_whatever_keeps_it():
    def sent(part):
        ours, theirs = multiprocessing.Pipe()
        ours.send(part)
        return theirs.recv()

    keepers = [
        lambda part: part[100:],
        lambda part: part.numpy()[::2],
        lambda part: memoryview(part.numpy()),
        lambda part: part.detach(),
        lambda part: torch.empty(0).set_(part.untyped_storage()),
        lambda part: torch.from_dlpack(part),
        lambda part: (part.numpy(), part.share_memory_())[0],
        sent,
    ]
    dataset = Made(lambda index: torch.full((20_000,), index + 1.0), 160)
    loader = potluck.DataLoader(dataset, 4, num_workers=2, collate_fn=list, persistent_workers=True)
    kept = []
    for keep, batch in zip(itertools.cycle(keepers), itertools.chain(loader, loader)):
        assert buffer_of(batch[1]) == buffer_of(batch[2]) is not None
        kept.append((float(batch[1][0]), keep(batch[1])))
    del loader, batch
    assert [value for value, _ in kept] == [*range(2, 160, 4)] * 2
    assert all((np.asarray(part) == value).all() for value, part in kept)


def test_buffers_with_a_long_pickle_are_reused_though_their_batches_wait():
    def late(batches):
        waiting = []
        for batch in batches:
            waiting.append(batch)
            if len(waiting) > 4:
                yield waiting.pop(0)[0]

    dataset = Made(lambda index: (torch.full((20_000,), 1.0), "x" * 100_000), 90)
    assert_rest_reuses_buffers(late(potluck.DataLoader(dataset, None, num_workers=1)))


def test_a_part_that_a_forked_child_holds_never_changes():
    context = multiprocessing.get_context("fork")
    batches, finished = iter(numbered(batch_size=2, collate_fn=list)), context.Event()
    held = next(batches)
    child = context.Process(target=lambda: os._exit(int(not finished.wait(60) or not held[1].eq(1).all())))
    child.start()
    del held[1]
    assert len(list(batches)) == 19
    finished.set()
    child.join(60)
    assert child.exitcode == 0


def test_saving_a_tensor_writes_only_that_tensor():
    dataset = Made(lambda index: (torch.full((5000,), 1.0), torch.rand(70_000)), 1)
    (batch,) = potluck.DataLoader(dataset, None, num_workers=1)
    assert buffer_of(batch[0]) == buffer_of(batch[1]) is not None
    torch.save(batch[0], file := io.BytesIO())
    assert max(file.tell(), len(pickle.dumps(batch[0]))) < 25_000
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), batch[0])


def test_without_workers_batches_are_ordinary_and_resizable():
    batch = next(iter(potluck.DataLoader(Made(wide), 2)))
    assert buffer_of(batch) is None
    assert batch.resize_(4, WIDE)[1].eq(1).all()


@pytest.mark.slow
def test_thousands_of_kept_batches_need_no_descriptors(few_descriptors):
    batches = list(numbered(5000))
    assert all((batch.numpy() == n).all() for n, batch in enumerate(batches))
    assert len(batches) == 5000


def test_batches_kept_beyond_the_limit_move_to_ordinary_memory(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_KEPT", len(buffers._leases) + 5)
    batches = list(numbered())
    assert buffer_of(batches[-1]) is None
    assert [batch.unique().tolist() for batch in batches] == [[n] for n in range(40)]


def test_a_worker_waits_while_the_account_has_too_many_descriptors_in_flight():
    def refuse_some(_):
        send, calls = socket.socket.sendmsg, itertools.count()

        def sendmsg(*arguments):  # The kernel's own limit doesn't apply to root.
            if next(calls) % 3 < 2:
                raise OSError(errno.ETOOMANYREFS, "Too many references")
            return send(*arguments)

        socket.socket.sendmsg = sendmsg

    assert [int(batch.max()) for batch in numbered(5, worker_init_fn=refuse_some)] == list(range(5))


def test_buffers_go_with_their_last_batch():
    batches = list(numbered(4))
    inodes = {f" {buffer_of(batch)} " for batch in batches}
    assert len(inodes) == 4
    del batches
    with open("/proc/self/maps") as maps:
        assert not [line for line in maps if "potluck-batch" in line and any(n in line for n in inodes)]

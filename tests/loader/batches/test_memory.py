"""Little memory, a full /dev/shm, and sizes at the extremes."""

import multiprocessing.synchronize
import os
import resource
import shutil
import types

import psutil
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import potluck
from potluck.loader.workers import throttle
from potluck.machine.memory import Room
from tests.support.dying import Fault
from tests.support.loader_datasets import Made, identity, wide
from tests.support.parity import describe
from tests.support.processes import wait_until

MB = 1 << 20


def buffers_of(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "potluck-batch" in line}


def large(index):
    return torch.tensor(float(index)).expand(MB)  # 4 MB in a batch.


class Large(IterableDataset):
    def __iter__(self):
        return map(large, range(8))


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Made(large, 16), {"persistent_workers": True}),
        (Made(large, 16), {"in_order": False}),
        (Large(), {}),
    ],
    ids=["persistent", "out of order", "stream"],
)
def test_with_no_memory_to_spare_each_worker_keeps_one_batch(dataset, options, monkeypatch, caplog):
    monkeypatch.setattr(throttle, "rooms", lambda: [Room("job", 100 * MB, 0)])
    loader = potluck.DataLoader(dataset, num_workers=2, prefetch_factor=8, **options)
    next(iter(loader))
    read, most = [], 0
    for batch in (batches := iter(loader)):
        read.append(int(batch[0, -1]))
        most = max(most, *(len(buffers_of(worker.pid)) for worker in batches._workers))
    expected = sorted([*range(8)] * 2) if isinstance(dataset, Large) else list(range(16))
    assert (read if loader.in_order else sorted(read)) == expected
    assert most <= 3  # One is in the trainer's hands, and the word of another's return may be on its way.
    assert caplog.text.count("memory is short") == 1


def test_prefetch_stops_at_the_limit_and_goes_on_when_there_is_room(monkeypatch):
    limit, refusals, made = (multiprocessing.RawValue("q", value) for value in (26 * MB, 0, 0))

    def rooms():
        free = limit.value - 4 * MB * len(buffers_of(os.getpid()))
        refusals.value += free < 8 * MB
        return [Room("machine", 1 << 40, 1 << 39), Room("job", limit.value, free)]

    def make(index):
        made.value += 1
        return large(index)

    monkeypatch.setattr(throttle, "rooms", rooms)
    batches = iter(potluck.DataLoader(Made(make, 10), num_workers=1, prefetch_factor=10))
    wait_until(lambda: refusals.value > 2, "the worker has waited")
    assert 4 <= made.value <= 6
    limit.value = 100 * MB
    wait_until(lambda: made.value == 10, "it has prefetched all")
    assert [int(batch[0, -1]) for batch in batches] == list(range(10))


def test_a_replacement_does_not_keep_the_batches_that_were_prefetched(tmp_path):
    def make(index):
        if index == 0:
            wait_until((tmp_path / "go").exists, "the other worker is ahead")
            fault(index)
        elif index == 7:
            (tmp_path / "go").touch()
        return wide(index), len(buffers_of(os.getpid()))

    fault, inherited = Fault(tmp_path, [0]), len(buffers_of(os.getpid()))
    _, held = next(iter(potluck.DataLoader(Made(make), num_workers=2, prefetch_factor=4)))
    assert fault.victims
    assert held <= inherited


@pytest.mark.parametrize("free", [0, 1 << 40], ids=["is full", "has just filled"])
@pytest.mark.parametrize("collate_fn", [None, identity], ids=["collated", "as they are"])
def test_it_keeps_going_when_dev_shm(free, collate_fn, monkeypatch):
    def refuse(*_, **__):
        assert free, "this would be a bus error"
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    def make(index):
        return wide(index), table[index], table[:, index], torch.tensor(index), "text" * 20_000

    table = torch.rand(400, 400)
    expected = [
        describe(batch) for batch in torch.utils.data.DataLoader(Made(make), 2, collate_fn=collate_fn)
    ]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "__init__", refuse)
    assert (
        list(map(describe, potluck.DataLoader(Made(make), 2, num_workers=1, collate_fn=collate_fn)))
        == expected
    )


def capped(check, memory, cpu_s=60):
    """Runs it in a process that may take only so much more private memory, like each of its workers."""

    def run():
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + memory,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))
        check()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join(300)
    process.kill()
    assert process.exitcode == 0


def test_an_empty_dataset():
    def check():
        for options in [{}, {"num_workers": 1, "persistent_workers": True}, {"num_workers": "auto"}]:
            loader = potluck.DataLoader([], 4, on_error="skip", **options)
            loader.load_state_dict(loader.state_dict())
            assert ([*loader, *loader], len(loader), loader.stats().samples) == ([], 0, 0)

    capped(check, 200 * MB)


@pytest.mark.skipif(psutil.virtual_memory().available < 4 << 30, reason="needs 2 GB to spare")
def test_a_batch_of_over_two_gigabytes_is_never_copied():
    def check():
        dataset = Made(lambda index: torch.tensor(index + 1).expand(MB), 257)
        (batch,) = potluck.DataLoader(dataset, 257, num_workers=1)
        assert batch.nbytes > 1 << 31
        assert batch[:, 0].tolist() == batch[:, -1].tolist() == list(range(1, 258))

    capped(check, 200 * MB)


def test_ten_million_indices():
    def check():
        loader = potluck.DataLoader(TensorDataset(torch.zeros(1).expand(10**7)), 50_000, num_workers=1)
        assert sum(len(batch) for (batch,) in loader) == loader.stats().samples == 10**7
        auto = potluck.DataLoader(range(10**7), 4, num_workers="auto")
        assert next(iter(auto)).tolist() == [0, 1, 2, 3]
        assert len(auto.state_dict()["body"]) < 100_000

    capped(check, 300 * MB)

"""`pin_memory=True`. Without an accelerator, the pinning thread runs against a pretended one."""

import contextlib
import dataclasses
import gc
import os
import queue
import signal
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import potluck
from potluck.loader.workers.pinning import Pinner
from tests.support.dying import Deadly, Fault
from tests.support.loader_datasets import Made, Stream, buffer_of, pid, wide, wide_and_random
from tests.support.parity import assert_same
from tests.support.processes import is_gone, wait_until


def pinning_threads():
    return [thread for thread in threading.enumerate() if thread.name == "potluck-pinner"]


@pytest.fixture
def pinned(monkeypatch):
    """The thread and the batch buffer of each tensor that is pinned. Pinning adds 1, so that it shows."""
    calls = []

    def pin_memory(tensor, *_):
        calls.append((threading.current_thread().name, buffer_of(tensor)))
        return tensor + 1

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    threads = torch.get_num_threads()
    yield calls
    torch.set_num_threads(threads)


@pytest.mark.timeout(30)
def test_a_wait_for_a_pinned_batch_ends_however_short_it_is(pinned):
    made = queue.Queue()

    def receive(timeout_s):
        with contextlib.suppress(queue.Empty):
            return made.get(timeout=timeout_s)

    with contextlib.closing(Pinner(SimpleNamespace(receive=receive), 0, str)) as pinner:
        for number in range(500):
            made.put(SimpleNamespace(batch=number))
            assert pinner.receive(None).batch == str(number)
            assert pinner.receive(number % 5 * 1e-7) is None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["", "cuda"])
def test_warnings_without_an_accelerator(workers, device, monkeypatch):
    def warnings_of(cls):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(cls(Made(wide, 2), num_workers=workers, pin_memory=True, pin_memory_device=device))
        return [(w.category, str(w.message)) for w in caught if "pin_memory" in str(w.message)]

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert warnings_of(potluck.DataLoader) == warnings_of(DataLoader) != []


@pytest.mark.parametrize("mode", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("dataset", [Made(wide_and_random, 15), Stream((9, 13))], ids=["map", "stream"])
@pytest.mark.parametrize("limit", [1, None])
def test_pinned_batches_are_torchs(pinned, mode, dataset, limit):
    assert_same(lambda cls: cls(dataset, 2, pin_memory=True, **mode), limit=limit)
    assert pinned


def test_a_thread_pins_copies_and_the_buffers_are_reused(pinned):
    batches = list(potluck.DataLoader(Made(wide, 40), num_workers=1, pin_memory=True))
    assert [batch.unique().tolist() for batch in batches] == [[n + 1] for n in range(40)]
    assert {thread for thread, _ in pinned} == {"potluck-pinner"}
    assert len({buffer for _, buffer in pinned}) < 14
    assert not pinning_threads()


def large(index):
    return torch.full((1 << 18,), float(index))


def test_large_batches_are_pinned_at_the_same_time_and_keep_their_order(pinned, monkeypatch):
    def pin_memory(tensor, *_):
        if (index := int(tensor[0, 0])) % 2:
            has_begun[index].set()
        else:
            assert has_begun[index + 1].wait(30)
        return tensor + 1

    has_begun = [threading.Event() for _ in range(20)]
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    loader = potluck.DataLoader(Made(large, 20), num_workers=1, pin_memory=True, in_order=False)
    assert [batch.unique().tolist() for batch in loader] == [[n + 1] for n in range(20)]
    assert not pinning_threads()


class PinsItself:
    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return threading.get_ident()


def test_the_users_own_pinning_runs_on_one_thread(pinned):
    loader = potluck.DataLoader(
        Made(large, 20),
        num_workers=2,
        pin_memory=True,
        collate_fn=lambda samples: {"x": [PinsItself(samples)]},
    )
    assert len({batch["x"][0] for batch in loader}) == 1


def test_an_abandoned_epoch_of_large_batches_leaves_no_thread(pinned):
    batches = iter(potluck.DataLoader(Made(large, 40), num_workers=2, pin_memory=True))
    assert [int(next(batches).max()) for _ in range(10)] == list(range(1, 11))
    assert len(pinning_threads()) > 2
    del batches
    assert not pinning_threads()


@pytest.mark.parametrize("make", [wide, large])
def test_a_failure_to_pin_is_that_batchs_error(pinned, monkeypatch, make):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: 1 / int(tensor.max()))
    assert_same(lambda cls: cls(Made(make, 3), num_workers=1, pin_memory=True), errors=True)


def test_a_dead_worker_is_replaced(pinned, tmp_path, caplog):
    def build(cls):
        dataset = Deadly(Fault(tmp_path, [4, 15]) if cls is potluck.DataLoader else None)
        return cls(dataset, 2, num_workers=2, pin_memory=True)

    assert assert_same(build, epochs=1).stats().workers_replaced == 2
    assert "bit for bit" not in caplog.text


def test_a_streams_dead_worker_is_reported_and_the_others_go_with_the_iterator(pinned):
    class Pids(IterableDataset):
        def __iter__(self):
            return map(pid, range(99))

    batches = iter(potluck.DataLoader(Pids(), None, num_workers=2, pin_memory=True))
    killed, other = next(batches), next(batches)
    os.kill(killed, signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"pid {killed}\) is killed"):
            list(batches)
    del batches
    gc.collect()
    wait_until(lambda: is_gone(other), "the other worker is gone")
    assert not pinning_threads()


class Fields(dict):
    """Like `EasyDict`, it has its items as attributes, and they hide its methods."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


@pytest.mark.parametrize("make", [wide, large])
def test_a_mapping_with_a_field_named_values(pinned, make):
    options = {"num_workers": 1, "pin_memory": True, "collate_fn": lambda sample: Fields(values=sample)}
    assert_same(lambda cls: cls(Made(make, 3), None, **options), epochs=1, limit=3)
    assert pinned


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    neighbours: list


def complete_graph(index):
    nodes = []
    nodes += [Node(nodes) for _ in range(300)]
    return nodes[0], large(index)


@pytest.mark.timeout(30)
def test_a_batch_of_objects_that_refer_to_each_other(pinned):
    def read(cls):
        loader = cls(Made(complete_graph, 3), None, num_workers=1, pin_memory=True)
        return [(len(node.neighbours), int(tensor.max())) for node, tensor in loader]

    assert read(potluck.DataLoader) == read(DataLoader) == [(300, 1), (300, 2), (300, 3)]

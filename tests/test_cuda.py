"""Pinning, `device=`, `"auto"` and `tune` on a real GPU. They skip without one."""

import sys
import time

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchvision import datasets

import potluck
from potluck.cli.demo.job import imagenet_recipe
from potluck.loader.batches.structure import pinned_size_of
from potluck.tuning.trials.trainer import Trainer
from tests.support.auto_loaders import ManualController
from tests.support.dying import Deadly, Fault
from tests.support.loader_datasets import Made, Stream, identity, wide, wide_and_random
from tests.support.parity import assert_same, describe, seed_everything
from tests.support.programs import finished
from tests.support.tuning_datasets import Sleepy, tune

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")

MILLISECOND = 2_000_000  # Roughly, in a GPU's cycles.
MODES = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
modes = pytest.mark.parametrize("mode", MODES, ids=["local", "workers", "persistent"])
any_workers = pytest.mark.parametrize("workers", [0, 2, "auto"])
both_ways = pytest.mark.parametrize(
    "way", [{"pin_memory": True}, {"device": "cuda"}], ids=["pinned", "device"]
)


def large(index):
    """4 MB, whose copy lasts long enough to be overtaken."""
    return torch.full((1 << 20,), float(index))


def assorted(index):
    grid = torch.arange(2 * 3 * 40 * 50).reshape(2, 3, 40, 50) + index
    return {
        "channels_last": grid.float().contiguous(memory_format=torch.channels_last),
        "transposed": grid[0, 0].T,
        "with_gaps": grid[:, :, ::2],
        "expanded": torch.tensor([index]).expand(5, 4),
        "bfloat16": grid.bfloat16(),
        "complex": grid * 1j,
        "mask": grid % 3 == 0,
        "scalar": torch.tensor(index),
        "empty": torch.empty(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "packed": pack_sequence([grid[0, 0]]),
    }


@modes
@pytest.mark.parametrize("dataset", [Made(wide_and_random, 15), Stream((9, 13))], ids=["map", "stream"])
def test_pinned_batches_are_torchs(mode, dataset):
    loader = assert_same(lambda cls: cls(dataset, 2, pin_memory=True, **mode))
    assert {tensor.is_pinned() for batch in loader for tensor in batch} == {True}


@modes
def test_photos_arrive_as_with_torchs_loader_and_to(mode, image_folder):
    def epochs(loader, move):
        seed_everything(0)
        return [[move(tensor) for tensor in batch] for _ in range(2) for batch in loader]

    dataset = datasets.ImageFolder(image_folder, imagenet_recipe())
    loader = potluck.DataLoader(dataset, 5, shuffle=True, device="cuda", **mode)
    ours = epochs(loader, identity)
    assert describe(ours) == describe(epochs(DataLoader(dataset, 5, shuffle=True, **mode), torch.Tensor.cuda))
    assert {tensor.device for batch in ours for tensor in batch} == {torch.device("cuda", 0)}
    assert loader.stats().fused == 48


@any_workers
def test_every_kind_of_tensor_arrives_as_with_to(workers):
    loader = potluck.DataLoader(Made(assorted, 3), None, num_workers=workers, collate_fn=identity, device=0)
    for index, batch in enumerate(loader):
        expected = {name: item.to("cuda") for name, item in assorted(index).items()}
        assert describe(batch) == describe(expected)
        assert all(item.is_cuda for item in batch.values())
    assert index == 2


@any_workers
@both_ways
@pytest.mark.parametrize("own_stream", [False, True])
def test_no_memory_is_reused_while_a_busy_stream_has_yet_to_read_it(workers, way, own_stream):
    """The host runs far ahead, and drops each batch before the GPU has looked at it."""
    ranges = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in potluck.DataLoader(Made(large, 100), num_workers=workers, share="none", **way):
            torch.cuda._sleep(5 * MILLISECOND)
            ranges.append(torch.stack(batch.cuda(non_blocking=True).aminmax()))
        assert torch.stack(ranges).tolist() == [[index, index] for index in range(100)]


@any_workers
def test_the_step_waits_for_a_copy_that_is_held_up(workers):
    loader, ranges = potluck.DataLoader(Made(large, 30), num_workers=workers, device="cuda"), []
    for batch in loader:
        ranges.append(torch.stack(batch.aminmax()))
        with torch.cuda.stream(loader._runtime._transfer._stream):
            torch.cuda._sleep(10 * MILLISECOND)
    assert torch.stack(ranges).tolist() == [[index, index] for index in range(30)]


def test_an_abandoned_epoch_leaves_nothing_on_the_device():
    before = torch.cuda.memory_allocated()
    loader = potluck.DataLoader(Made(large, 50), num_workers=2, device="cuda")
    for _ in range(3):
        batches = iter(loader)
        assert [int(next(batches).max()) for _ in range(10)] == list(range(10))
        assert torch.cuda.memory_allocated() - before <= large(0).nbytes
        del batches
        assert torch.cuda.memory_allocated() == before


FIRST_FORK = """
import os, sys, torch, potluck
from tests.support.loader_datasets import Made

def on_the_gpu(index):
    return (torch.ones(1, device="cuda") * index).item()

started = []
os.register_at_fork(before=lambda: started.append(torch.cuda.is_initialized()))
workers, way = eval(sys.argv[1])
# As under torch, pin_memory=True asks whether there is a GPU, after which no fork can use one.
dataset = Made(on_the_gpu if "device" in way else float, 4)
batches = list(potluck.DataLoader(dataset, num_workers=workers, **way))
assert [batch.item() for batch in batches] == [0, 1, 2, 3]
assert all(batch.is_cuda or batch.is_pinned() for batch in batches)
assert started and not any(started), started
"""


@pytest.mark.parametrize("workers", [2, "auto"])
@both_ways
def test_cuda_has_not_started_when_the_first_workers_are_forked(workers, way):
    finished(sys.executable, "-c", FIRST_FORK, repr((workers, way)), CUDA_VISIBLE_DEVICES="0")


@both_ways
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_replaced_after_cuda_has_started(way, persistent, tmp_path, caplog):
    def epochs(cls, fault, **options):
        seed_everything(0)
        loader = cls(Deadly(fault), 2, num_workers=2, persistent_workers=persistent, **options)
        return loader, [[tensor.cuda() for tensor in batch] for _ in range(2) for batch in loader]

    loader, ours = epochs(potluck.DataLoader, Fault(tmp_path, [9, 15, 22]), **way)
    assert describe(ours) == describe(epochs(DataLoader, None)[1])
    assert loader.stats().workers_replaced == 3
    assert "bit for bit" not in caplog.text


@both_ways
@pytest.mark.parametrize("persistent", [False, True])
def test_auto_adds_and_retires_workers_after_cuda_has_started(way, persistent, monkeypatch):
    manual, counts = ManualController(monkeypatch), set()
    dataset = Made(lambda index: time.sleep(0.003) or wide(index), 120)
    loader = potluck.DataLoader(dataset, num_workers="auto", persistent_workers=persistent, **way)
    for _ in range(2):
        for index, batch in enumerate(loader):
            manual.choose(1 + 3 * (index // 20 % 2))
            counts.add(loader.stats().workers)
            assert batch.cuda().unique().tolist() == [index]
        assert index == 119
    assert {1, 4} <= counts


def test_pinned_blocks_are_as_large_as_auto_takes_them_to_be():
    def allocated():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    torch.cuda.init()
    before = allocated()
    batch = [torch.empty(size << 20, dtype=torch.uint8).pin_memory() for size in (65, 147)]
    assert allocated() - before == pinned_size_of(batch) == (128 + 256) << 20


@pytest.mark.parametrize("cls", [DataLoader, potluck.DataLoader], ids=["torch", "potluck"])
@pytest.mark.parametrize("device", [None, "cuda"])
def test_tune_gives_the_step_its_batches_and_keeps_the_gpus_generator(cls, device):
    def step(batch):
        seen.add((batch[0].device.type, batch[0].is_pinned()))
        torch.rand(4, device="cuda") * batch.pop(0).cuda()

    seen, state = set(), torch.cuda.get_rng_state()
    tune(cls(Sleepy(), 4, pin_memory=True), step=step, device=device)
    assert seen == {("cuda", False) if device else ("cpu", True)}
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("in_background", [False, True])
def test_tune_waits_for_a_step_that_only_queues_its_work(device, in_background):
    def step(_):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50 * MILLISECOND)

    stream, trainer = torch.cuda.Stream(), Trainer(step, device, pin_memory=True)
    trainer.warm_up([wide(0), wide(1)])
    trainer.consume(in_background)
    assert stream.query()

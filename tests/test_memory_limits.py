"""Jobs that fit a real memory limit under torch's loader fit it under Potluck's, with default settings."""

import gc
import json
import os
import resource

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import potluck
from potluck.client import control
from potluck.machine.cgroups import Cgroup, memory_room
from potluck.machine.timeouts import timeouts
from tests.support.cgroups import MIB, memory_limit
from tests.support.loader_datasets import Made, identity
from tests.support.parity import describe
from tests.support.pools import start_server
from tests.support.processes import in_a_fork, run_script, wait_until

PHOTO = 500 * 375 * 3

# Each round reads an epoch, and then takes the trainer alone to 90% of the limit in one allocation.
CHECKPOINTS = """
import json, os, sys
folder, cgroup, limit, rounds, library, threads = sys.argv[1:]
with open(cgroup + "/cgroup.procs", "w") as file:
    file.write("0")
import numpy, potluck, torch
from torchvision import datasets, transforms as T
from potluck.machine.memory import anonymous_memory

torch.set_num_threads(int(threads))
photos = datasets.ImageFolder(folder, T.Compose([T.RandomResizedCrop(32), T.ToTensor()]))
# Python's own fork server would take memory that the allocation below doesn't count.
loader, pooled = potluck.DataLoader(photos, 16, True, num_workers=2, multiprocessing_context="fork"), []
for _ in range(int(rounds)):
    for batch in loader:
        pass
    with open(cgroup + "/memory.stat") as file:
        pooled.append(int(dict(map(str.split, file))["shmem"]))
    size = int(0.9 * int(limit)) - anonymous_memory()
    checkpoint = torch.ones(size // 4) if library == "torch" else numpy.ones(size // 8)
    del checkpoint
print(json.dumps(pooled))
"""


@pytest.fixture(autouse=True)
def default_settings(home, monkeypatch):
    monkeypatch.delenv("POTLUCK_MEMORY")


def write_photos(folder, size):
    """So many bytes when decoded."""
    (folder / "class").mkdir()
    for number in range(size // PHOTO):
        Image.new("RGB", (500, 375), (1, 2, 3)).save(folder / "class" / f"{number}.jpg", comment=str(number))
    return folder


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.timeout(900)])


@pytest.mark.parametrize(
    ("limit_mib", "rounds", "library", "threads"),
    [
        (800, 3, "torch", os.cpu_count()),
        slow(800, 50, "torch", os.cpu_count()),
        slow(2000, 50, "torch", os.cpu_count()),
        slow(2000, 50, "torch", 64),
        slow(2000, 50, "numpy", 1),  # It asks for huge pages, which fill eight times as fast.
    ],
)
def test_the_pool_makes_way_for_a_sudden_allocation(tmp_path, limit_mib, rounds, library, threads):
    size = limit_mib * MIB
    with memory_limit(size) as limit:
        photos = write_photos(tmp_path, size // 4)
        output, _ = run_script(CHECKPOINTS, photos, limit.folder, size, rounds, library, threads, seconds=800)
        assert limit.kills() == 0
    pooled = json.loads(output)
    print("MiB in the pool before each allocation:", [size // MIB for size in pooled])
    assert len(pooled) == rounds
    assert max(pooled) > size // 30


def test_a_dataset_that_fits_comfortably_is_pooled_whole(tmp_path):
    from torchvision import datasets, transforms

    def second_epoch():
        limit.enter()
        chain = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
        loader = potluck.DataLoader(datasets.ImageFolder(tmp_path, chain), 16, num_workers=2)
        assert len([*loader, *loader, *loader]) == 3 * len(loader)
        return loader.stats().reused

    write_photos(tmp_path, 100 * PHOTO)
    with memory_limit(2000 * MIB) as limit:
        assert in_a_fork(second_epoch) >= 190


@pytest.mark.parametrize(
    ("workers", "way"), [(2, "to its end"), (2, "to its last batch"), ("auto", "to its end"), (2, "small")]
)
def test_idle_persistent_workers_give_their_memory_back(workers, way, monkeypatch):
    def job():
        limit.enter()
        loader = potluck.DataLoader(dataset, 32, num_workers=workers, persistent_workers=True, share="none")
        for _ in range(2):
            batches, most = iter(loader), 0
            for number in range(8):
                assert next(batches)[:, -1].tolist() == list(range(32 * number, 32 * number + 32))
                most = max(most, limit.shared())
            if way == "to its end":
                assert next(batches, None) is None
            assert most >= 2 * batch_size
            # Small buffers wait a moment for the next epoch, and the last batch's stays.
            left = MIB + batch_size * (way == "small")
            wait_until(lambda left=left: limit.shared() < left, "the buffers have gone")
        return True

    width = 1 << (14 if way == "small" else 17)
    dataset, batch_size = Made(lambda index: torch.full((width,), float(index)), 256), 32 * 4 * width
    if way != "small":
        monkeypatch.setattr(timeouts, "worker_idle_s", 1000)
    with memory_limit(2000 * MIB if way == "small" else 1000 * MIB) as limit:
        assert in_a_fork(job)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"num_workers": "auto"}], ids=str)
def test_a_kept_mask_holds_no_more_than_itself(options):
    def make(index):
        return torch.full((200_000,), float(index)), torch.full((10_000,), float(index))

    def job():
        limit.enter()
        loader = potluck.DataLoader(
            Made(make, 200), 8, collate_fn=identity, share="none", **{"num_workers": 2} | options
        )
        masks, most = [], 0
        for batch in loader:
            assert all((image == mask[0]).all() for image, mask in batch)
            masks += [mask for _, mask in batch]
            most = max(most, limit.shared())
        del batch
        wait_until(lambda: limit.shared() < 1.3 * 200 * 40_000, "only the masks are left")
        assert [mask.unique().tolist() for mask in masks] == [[index] for index in range(200)]
        return most

    with memory_limit(500 * MIB) as limit:
        assert in_a_fork(job) < 100 * MIB  # The images come to 160 MB.


def test_a_neighbours_order_takes_little_of_the_job_that_started_the_server(caplog):
    def first_job():
        limit.enter()
        return len(list(potluck.DataLoader(range(8), 4)))

    def reads(length):
        loader = potluck.DataLoader(range(length), 256, shuffle=True, share="order")
        return len({index for _, batch in zip(range(4), loader, strict=False) for index in batch.tolist()})

    with memory_limit(400 * MIB) as limit:
        assert in_a_fork(first_job) == 2
        assert reads(10_000) == 1024
        assert "keeps its own order" not in caplog.text
        before = limit.private()
        assert reads(2_000_000) == 1024
        assert caplog.text.count("keeps its own order") == 1
        assert limit.private() - before < 8 * MIB


def test_a_limit_above_the_cgroups_that_a_container_sees():
    with memory_limit(300 * MIB) as limit:
        if limit.version != 1:
            pytest.skip("only version 1 tells of it")
        (inner := limit.folder / "inner").mkdir()
        try:
            assert memory_room(Cgroup(inner, 1)).limit == 300 * MIB
        finally:
            inner.rmdir()


BATCHES = {
    "stacked": (lambda index: torch.full((40_000,), float(index)), None),
    "many small tensors": (lambda index: torch.full((100_000,), float(index)), identity),
    "arrays": (lambda index: np.full(500_000, index), identity),
    "both": (lambda index: (torch.full((300_000,), float(index)), np.full(50_000, index)), identity),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_under_a_limit_on_the_size_of_files(kind):
    def read(cls):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_300_000, 1_300_000))
        make, collate_fn = BATCHES[kind]
        return [describe(batch) for batch in cls(Made(make, 24), 8, num_workers=1, collate_fn=collate_fn)]

    assert in_a_fork(read, potluck.DataLoader) == in_a_fork(read, torch.utils.data.DataLoader)


def test_under_a_limit_on_the_size_of_files_the_pool_is_smaller(image_folder):
    from torchvision import datasets, transforms

    def reused():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 * MIB, 20 * MIB))
        chain = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
        loader = potluck.DataLoader(datasets.ImageFolder(image_folder, chain), 4, num_workers=1)
        assert len([*loader, *loader]) == 12
        return loader.stats().reused

    assert in_a_fork(reused) == 24


def test_under_a_limit_on_address_space_only_the_batches_in_use_are_mapped():
    def read():
        limit = psutil.Process().memory_info().vms + 330 * MIB  # Of which a thread takes over 70.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        dataset = Made(lambda index: torch.tensor(float(index)).expand(17 * MIB), 10)  # 68 MiB.
        loader = potluck.DataLoader(dataset, num_workers=1, prefetch_factor=4)
        return [int(batch[0, -1]) for batch in loader]

    assert in_a_fork(read) == list(range(10))


def test_a_pool_that_is_kept_after_its_job_gives_way(home, monkeypatch):
    def job():
        gc.freeze()  # Or a collection would copy the test process into the cgroup.
        limit.enter()
        make = potluck.shared(lambda index: np.full(MIB, index, np.uint8))
        loader = potluck.DataLoader(Made(make, 200))
        return wait_until(lambda: sum(1 for _ in loader) and limit.shared() > 100 * MIB, "the pool is filled")

    def other_program():
        gc.freeze()  # Or a collection would copy the test process into the cgroup.
        limit.enter()
        held = []
        while limit.shared() + limit.private() < 965 * MIB:
            held.append(np.ones(MIB, np.uint8))
            if limit.shared() < pooled - 10 * MIB:
                break
        return wait_until(lambda: limit.shared() < pooled - 10 * MIB, "the pool has shrunk")

    monkeypatch.setenv("POTLUCK_KEEP", "1h")
    monkeypatch.setenv("POTLUCK_MEMORY", "512MB")
    server = start_server(home)
    with memory_limit(1000 * MIB) as limit:
        assert in_a_fork(job)
        wait_until(lambda: not control.status(home).jobs, "the job has gone")
        pooled = limit.shared()
        assert in_a_fork(other_program)
        assert (limit.kills(), control.status(home).server_pid) == (0, server.pid)

"""Keys, values and pools for tests that need no images, and no torch."""

import os
import random

import psutil
import xxhash

from potluck.client import control
from potluck.client.launch import launch
from potluck.machine.forks import Descriptor
from potluck.pool.client import PoolClient
from tests.support.processes import wait_until

MB = 1_000_000


def key_of(name):
    return xxhash.xxh3_128_digest(repr(name).encode())


def value_of(name, size):
    return memoryview(random.Random(repr(name)).randbytes(size))


def client_of(pool):
    return PoolClient(Descriptor(os.dup(pool.fd)))


def check_blocks(allocator, datasets):
    """Every block is free, in one segment, retired or set aside."""
    segments = [(s.start, s.end) for name in datasets for s in allocator.budget.segments(name)]
    position = allocator.pool.layout.segments
    for start, end in sorted(
        [*allocator.holes.ranges(), *segments, *allocator.space.retired, *allocator.space.aside]
    ):
        assert position == start < end
        position = end
    assert position == allocator.pool.layout.size
    assert allocator.holes.total == sum(end - start for start, end in allocator.holes.ranges())


def start_server(home, memory=512 * MB, **how):
    """A server that is ready to answer."""
    assert launch(home, memory, f"{memory} bytes", **how)
    return psutil.Process(control.status(home).server_pid)


def servers_under(folder):
    """The live servers whose homes are in `folder`."""
    lines = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
    return [
        p
        for p, line in lines.items()
        if any(w.startswith(f"{folder}/") and w.endswith(".sock") for w in line)
    ]


def pause(pid):
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the process has stopped")


def open_pool(pid):
    """A descriptor of the pool that a process holds, which outlasts it."""
    paths = [entry.path for entry in os.scandir(f"/proc/{pid}/fd")]
    return Descriptor(os.open(next(p for p in paths if "potluck-pool" in os.path.realpath(p)), os.O_RDWR))


def allocated(pool):
    """The bytes that the kernel has really given it."""
    return os.fstat(pool.fd).st_blocks * 512


def pool_memory_in_use(server_pid):
    return allocated(open_pool(server_pid))


def fetch(pool, name, size=50_000):
    """Whether the store had the value. If not, it is published."""
    key, value = key_of(name), value_of(name, size)
    if found := pool.find_or_claim(key, size, 0.001):
        assert found.data.tobytes() == value.obj
        found.release()
        return True
    pool.publish(key, value)
    pool.unclaim(key)
    return False

"""Holding a process at a chosen moment, so that a fault lands exactly there.

Each hook is set in a forked job, whose workers inherit it. The first process to get there waits at a gate.
"""

import contextlib
import itertools
import os
import re
import socket
import struct
from pathlib import Path

from potluck.machine.fault_points import hooks
from potluck.pool import locks
from potluck.pool.client import PoolClient
from potluck.pool.layout import GENERATION, Layout
from tests.faults.jobs import PATIENCE_S

_IN_SECOND_BATCH = 5  # So that a worker has made a batch, and some draws, before it is hurt.
_PIXELS = 700  # Bytes. Smaller values are notes.

# The server's process knows nothing of the tests, so this is source. Whoever comes first takes the name.
_WAIT = """
import os, socket
try:
    os.rename({path!r}, {path!r} + "-taken")
except FileNotFoundError:
    pass
else:
    with socket.socket(socket.AF_UNIX) as gate:
        folder = os.open(os.path.dirname({path!r}), os.O_RDONLY)
        gate.connect(f"/proc/self/fd/{{folder}}/gate-taken")
        os.close(folder)
        gate.send(b"!")
        gate.recv(1)
"""


class Gate(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.source = _WAIT.format(path=str(folder / "gate"))
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        fd = os.open(folder, os.O_RDONLY)  # Its path may be too long for an address.
        self._listener.bind(f"/proc/self/fd/{fd}/gate")
        os.close(fd)
        self._listener.listen()
        self._listener.settimeout(PATIENCE_S)

    def wait_here(self):
        exec(self.source, {})

    def arrival(self):
        """The process that is waiting."""
        self._waiter = self.enter_context(self._listener.accept()[0])
        self._waiter.settimeout(PATIENCE_S)
        assert self._waiter.recv(1)
        return struct.unpack("iII", self._waiter.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

    def open(self):
        self._waiter.shutdown(socket.SHUT_WR)


def _wait_at(point, gate):
    hooks[point] = lambda *_: gate.wait_here()


def _wait_after(method, gate, counts):
    """Wait once this method of the pool's client has given a few results that count."""
    original, calls = getattr(PoolClient, method), itertools.count()

    def hooked(*arguments):
        result = original(*arguments)
        if counts(result) and next(calls) == _IN_SECOND_BATCH:
            gate.wait_here()
        return result

    setattr(PoolClient, method, hooked)


def starting_workers(gate):
    """The trainer, after its first fork."""
    _wait_at("worker launched", gate)


def just_forked(gate):
    _wait_at("worker forked", gate)


def starting_as_a_worker(gate):
    _wait_at("worker setting up", gate)


def starting_the_server(gate):
    """The trainer, with the home's lock and a socket that nobody serves yet."""
    _wait_at("spawning the server", gate)


def starting_as_the_server(gate):
    def wait_before_the_imports(command):
        script = command.index("-c") + 1
        command[script] = command[script].replace("from potluck", gate.source + "from potluck", 1)

    hooks["spawning the server"] = wait_before_the_imports


def claiming(gate):
    _wait_after("claim", gate, bool)


def writing(gate):
    """A worker, with half of an image in the pool."""
    calls = itertools.count()

    def wait_without_second_half(fd, start, size):
        if size > _PIXELS and next(calls) == _IN_SECOND_BATCH:
            half = os.pread(fd, size // 2, middle := start + size - size // 2)
            os.pwrite(fd, bytes(len(half)), middle)
            gate.wait_here()
            os.pwrite(fd, half, middle)

    hooks["value written"] = wait_without_second_half


def pinning(gate):
    """A worker, about to read an image from the pool."""
    _wait_after("find", gate, lambda found: found and found.data.nbytes > _PIXELS)


def ending_an_epoch(gate):
    """The trainer, with every batch handed out and the workers still there."""
    _wait_at("epoch ending", gate)


LOCK_HELD = {claiming: "claim", writing: "lease", pinning: "pin", starting_the_server: "home"}
_RANGES = {locks.PINS: "pin", locks.LEASES: "lease", locks.CLAIMS: "claim"}


def locks_of(pid):
    """By kind, the file and the position of a lock that the kernel says a process holds."""
    found = {}
    for file in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            for kind, start in re.findall(r"^lock:.* (FLOCK|OFDLCK) .* (\d+) \w+$", file.read_text(), re.M):
                name = "home" if kind == "FLOCK" else _RANGES.get(int(start) >> 60 << 60)
                found[name] = Path(f"/proc/{pid}/fd", file.name), int(start)
    return found


def has_recycled_pin(pid):
    """Whether the server has taken back the segment in which the process has a value pinned."""
    path, offset = locks_of(pid)["pin"]
    with path.open("rb") as pool:
        entry = Layout(path.stat().st_size).generation_at(offset)
        return not any(os.pread(pool.fileno(), GENERATION.size, entry))

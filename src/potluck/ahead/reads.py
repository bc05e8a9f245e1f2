"""The reads of one fetcher: starting them within its budget, and deciding whether a sample may use one.

A dataset may wait for another process to write its file, in ways that can't be seen. So when it asks for a
file, the storage is asked for the file's status, past any cache, and the read is used only if that is as it
was before the read. Times are coarse, so a file that had changed just before is not used either.
"""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from os import getcwd  # By name, so that a shared function is not taken to have called it.

from potluck.ahead.pace import Pace
from potluck.machine import filesystems
from potluck.machine.timeouts import timeouts

try:
    import potluck.ahead._native as native
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

if sys.platform != "win32":
    import resource

MOST_OPEN = 64

_SHARE_OF_DESCRIPTORS = 16  # It takes at most one in this many of those that `ulimit -n` allows.
_PATIENCE = 20  # A read is stuck after this many typical ones, and no sooner than `timeouts.stuck_read_s`.
_WAKE_S = 0.1  # A wait is interrupted this often, for signals.


def install_hooks(opener_for: Callable[[str], Callable[[str, int], int] | None]) -> None:
    """From now on count the process's writes, and have Python's `open` ask for an opener."""
    native.install(io.FileIO, opener_for)


@dataclass
class Tally:
    """What reading ahead has achieved since it was last reviewed."""

    samples: int = 0
    pooled: int = 0  # Samples whose results were all in the pool.
    ended: int = 0  # Reads.
    used: int = 0
    saved_s: float = 0.0  # How long the used reads waited for the storage, less the checks of their status.


@dataclass
class _Read:
    ticket: int
    fd: int = -1  # Once it has been used.


class Reads:
    """Owns the reads that are under way or unused."""

    def __init__(self, budget: int) -> None:
        self.pace, self.tally = Pace(), Tally()
        self.is_sealed = False  # If so, no code runs that could wait for a writer, and no status is needed.
        self._budget, self._typical_size = budget, 0.0
        self._count = self._most = self._writes = 0

    def prepare(self) -> None:
        """Get ready to start reads. There must be none."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = MOST_OPEN if descriptors < 0 else min(MOST_OPEN, descriptors // _SHARE_OF_DESCRIPTORS)
        self._writes = native.writes()

    def has_written(self) -> bool:
        """Return whether the process may have changed a file since `prepare`. That voids every read."""
        return native.writes() != self._writes

    def has_room(self, more: int) -> bool:
        total = self._count + more
        return total <= self._most and (not self._count or total * self._typical_size <= self._budget)

    def start(self, path: str) -> _Read | None:
        """Start reading an absolute path, unless that can't be done now."""
        with contextlib.suppress(UnicodeError):
            if self._count < self._most:
                ticket = native.submit(os.fsencode(path), self.pace.depth, self._budget)
                if ticket >= 0:
                    self._count += 1
                    return _Read(ticket)
        return None

    def descriptor(self, read: _Read) -> int | None:
        """Wait for a read. Return its descriptor, unless it failed, is stuck or may be out of date."""
        if self.has_written() or (outcome := self._wait(read.ticket)) is None:
            return None
        fd, size, age_s, seconds, depth, was_blocked, was_late = outcome
        if size < 0 or age_s <= timeouts.file_settle_s:
            return None
        began = time.perf_counter()
        if not (self.is_sealed or native.is_unchanged(read.ticket)):
            return None
        self.tally.saved_s -= min(time.perf_counter() - began, seconds)  # It may also have waited for a CPU.
        if read.fd < 0:
            read.fd = fd
            self.tally.saved_s += seconds * was_blocked
            self._typical_size += (size - self._typical_size) / 8
            self.pace.record(seconds, depth, was_late)
        return fd

    def end(self, read: _Read, keep_open: bool) -> None:
        self._count -= 1
        self.tally.ended += 1
        self.tally.used += read.fd >= 0
        native.release(read.ticket, read.fd >= 0, keep_open)

    def _wait(self, ticket: int) -> tuple[int, int, float, float, int, bool, bool] | None:
        deadline = time.monotonic() + max(timeouts.stuck_read_s, _PATIENCE * self.pace.typical_s)
        while (outcome := native.wait(ticket, _WAKE_S)) is None and time.monotonic() < deadline:
            pass
        return outcome


class Sample:
    """The files of one sample: those that are read for it, and those that it takes whole."""

    def __init__(self, number: int | None, reads: Reads) -> None:
        self.number, self._reads = number, reads
        self.whole: list[str] = []
        self.is_guessed = False  # Whether any file was expected of it.
        self._started: dict[str, _Read | None] = {}  # By absolute path. None once the read has ended.

    def start(self, paths: list[str]) -> None:
        self.is_guessed = bool(paths)
        for path in set(map(_absolute, paths)):
            if read := self._reads.start(path):
                self._started[path] = read

    def borrow(self, path: str) -> int | None:
        """Return the descriptor of the file's read, which stays the sample's, or None if none is usable."""
        if not self._started or (path := _absolute(path)) not in self._started:
            return None
        if (read := self._started[path]) and (fd := self._reads.descriptor(read)) is not None:
            return fd
        self._end(path)
        filesystems.refresh_status(path)  # Or the sample's own open would go by what the early one cached.
        return None

    def take(self, path: str) -> int:
        """Return a descriptor that has just been borrowed, and make it the caller's."""
        return self._end(_absolute(path), keep_open=True)

    def close(self) -> None:
        for path in self._started:
            self._end(path)

    def _end(self, path: str, keep_open: bool = False) -> int:
        read, self._started[path] = self._started[path], None
        if read:
            self._reads.end(read, keep_open)
        return read.fd if read else -1


def _absolute(path: str) -> str:
    """Not `abspath`, which would take "link/.." for the folder that holds the link."""
    try:
        return path if path.startswith("/") else f"{getcwd()}/{path}"
    except FileNotFoundError:
        return ""

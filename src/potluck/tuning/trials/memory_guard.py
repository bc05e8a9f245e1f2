"""Watching a trial's memory, and freezing the trial before the system has to kill anything."""

import contextlib
import math
import os
import signal
import threading
import time
from typing import NamedTuple

from potluck.machine.cpus import usable_cpus
from potluck.machine.memory import anonymous_memory, available_memory, memory_limit, private_memory
from potluck.tuning.trials import processes

NEAR = 0.9  # Of the limit or the cap.

_FASTEST_GROWTH = 2e9  # Bytes a second for each CPU, about what page faults allow.
_SHORTEST_S, _LONGEST_S = 0.004, 0.1
_COUNTING_SHARE = 0.02  # Of a CPU.
_COPIED = 10_000_000  # About what a forked worker copies just by starting.
_MOST_SAMPLED = 6  # Workers, for a count that is only reported.


class _Snapshot(NamedTuple):
    """Memory figures that are cheap to read. Only `free` shows copied pages, and other jobs move it too."""

    time: float
    free: int
    resident: int

    def grown_since(self, earlier: "_Snapshot") -> int:
        return max(0, earlier.free - self.free, self.resident - earlier.resident)


class MemoryGuard:
    """Threads that watch the process group `pid`. `in_flight` is an allowance for its batches, in bytes.

    An exact count of private memory takes milliseconds for each process, which would slow the trial and make
    the guard late. So the guard goes by cheap snapshots, and counts at the end. Under a cap it also counts
    when a snapshot nears the cap, and now and then in a second thread.
    """

    def __init__(self, pid: int, cap: int | None, in_flight: int) -> None:
        self._pid, self._in_flight = pid, in_flight
        self._most = NEAR * cap if cap else math.inf
        self._growth = _FASTEST_GROWTH * usable_cpus()
        self._snapshots = [self._snapshot()]
        self._last_count = in_flight, self._snapshots[0]
        self._margin = min((1 - NEAR) * memory_limit(), self._snapshots[0].free / 2)
        self._ending = threading.Event()
        self.tripped = False
        self.peak = 0
        self._threads = [
            threading.Thread(target=target, name="potluck-guard", daemon=True)
            for target in ([self._watch, self._count_periodically] if cap else [self._watch])
        ]
        for thread in self._threads:
            thread.start()

    def growth(self, seconds: float) -> float:
        """Return the bytes a second gained in the last `seconds`, or 0 if that was another job's growth."""
        used, last = self._last_count
        first = next(
            snapshot for snapshot in (*self._snapshots, last) if snapshot.time >= last.time - seconds
        )
        elapsed, grown = last.time - first.time, last.grown_since(first)
        return grown / elapsed if elapsed >= seconds / 4 and grown <= used else 0.0

    def close(self) -> None:
        self._ending.set()
        for thread in self._threads:
            thread.join()

    def check_finally(self) -> None:
        self.close()
        self._signal(signal.SIGSTOP)  # Nothing watches its workers any more.
        used = self._count_exactly()
        self.tripped |= self.peak >= self._most
        released = max(snapshot.resident for snapshot in self._snapshots) - self._last_count[1].resident
        self.peak = max(self.peak, used + released)

    def _count_periodically(self) -> None:
        cost_s = 0.0
        while not self._ending.wait(max(_LONGEST_S, cost_s / _COUNTING_SHARE)):
            began = time.thread_time()
            self._count_exactly()
            cost_s = time.thread_time() - began

    def _watch(self) -> None:
        while (room := self._room()) > 0:
            if self._ending.wait(min(_LONGEST_S, max(_SHORTEST_S, room / self._growth / 4))):
                return
        self._signal(signal.SIGSTOP)
        self.tripped = True

    def _room(self) -> float:
        self._snapshots.append(now := self._snapshot())
        used, then = self._last_count
        estimate = used + now.grown_since(then)
        if estimate >= self._most:
            self._signal(signal.SIGSTOP)
            if (estimate := self._count_exactly()) < self._most and now.free > self._margin:
                self._signal(signal.SIGCONT)
        return min(now.free - self._margin, self._most - estimate)

    def _count_exactly(self) -> int:
        snapshot, workers = self._snapshot(), processes.descendants(self._pid)
        counted = workers if self._most < math.inf else workers[-_MOST_SAMPLED:]
        theirs = sum(map(private_memory, counted)) * len(workers) // max(1, len(counted))
        used = private_memory(self._pid) + theirs + self._in_flight
        self._last_count, self.peak = (used, snapshot), max(self.peak, used)
        return used

    def _snapshot(self) -> _Snapshot:
        """Take a snapshot. A worker counts by what it has beyond the first process's inherited pages."""
        first, *workers = map(anonymous_memory, (self._pid, *processes.descendants(self._pid)))
        resident = first + sum(max(0, size - first) + _COPIED for size in workers)
        return _Snapshot(time.monotonic(), available_memory(), resident)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)

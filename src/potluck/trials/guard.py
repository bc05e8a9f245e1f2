"""Watching a trial's memory, and freezing the trial before the system has to kill anything."""

import contextlib
import os
import signal
import threading
import time

from potluck.machine.cpus import usable_cpus
from potluck.machine.memory import available_memory, memory_limit, private_memory
from potluck.trials import family

NEAR = 0.9  # Of the limit or the cap.

_FASTEST_GROWTH = 2e9  # Bytes a second for each CPU, about what page faults allow.
_SHORTEST_S, _LONGEST_S = 0.005, 0.1
_CENSUS_SHARE = 0.02  # Of a CPU. A census takes milliseconds for each process, so most checks do without.


class Guard:
    """`pid` leads the trial's process group. `in_flight` is an allowance for its batches, in bytes."""

    def __init__(self, pid: int, cap: int | None, in_flight: int) -> None:
        self._pid, self._in_flight = pid, in_flight
        self._most = NEAR * cap if cap else float("inf")
        self._free_then = available_memory()
        self._reserve = min((1 - NEAR) * memory_limit(), self._free_then / 2)
        self._growth = _FASTEST_GROWTH * usable_cpus()
        self._resident_then = self._used = 0
        self._census_at = 0.0
        self._history: list[tuple[float, int]] = []
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="potluck-guard", daemon=True)
        self.tripped = False
        self._thread.start()

    @property
    def peak(self) -> int:
        return max((used for _, used in self._history), default=0)

    def growth(self, seconds: float) -> float:
        """Bytes a second, over the last `seconds`."""
        end, last = self._history[-1]
        start, first = next(point for point in self._history if point[0] >= end - seconds)
        return (last - first) / (end - start) if end - start >= seconds / 4 else 0.0

    def close(self) -> None:
        self._ending.set()
        self._thread.join()

    def check_finally(self) -> None:
        self.close()
        self._take_census()
        self.tripped |= self._used >= self._most

    def _watch(self) -> None:
        while (room := self._room()) > 0:
            if self._ending.wait(min(_LONGEST_S, max(_SHORTEST_S, room / self._growth / 2))):
                return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGSTOP)
        self.tripped = True
        self._take_census()

    def _room(self) -> float:
        free = available_memory()
        if free <= self._reserve:
            return 0
        estimate = self._used
        if self._most < float("inf"):
            estimate += max(0, self._free_then - free, self._resident() - self._resident_then)
        if estimate >= self._most or time.monotonic() >= self._census_at:
            self._take_census()
            estimate = self._used
        return min(free - self._reserve, self._most - estimate)

    def _take_census(self) -> None:
        began = time.thread_time()
        self._free_then, self._resident_then = available_memory(), self._resident()
        self._used = sum(map(private_memory, self._members())) + self._in_flight
        self._history.append((time.monotonic(), self._used))
        self._census_at = time.monotonic() + (time.thread_time() - began) / _CENSUS_SHARE

    def _resident(self) -> int:
        return sum(map(family.resident_memory, self._members()))

    def _members(self) -> list[int]:
        return [self._pid, *family.descendants(self._pid)]

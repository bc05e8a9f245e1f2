"""Timing batches where they are made, and the samples in them."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from potluck.context.counters import Timing
from potluck.context.fetch import Fetch
from potluck.loader.epoch.failures import shown
from potluck.machine.cpus import queued_s

# About what timing costs, with its report. Quick batches go untimed, so that it takes one part in `_RARITY`.
_BATCH_S, _SAMPLE_S = 120e-6, 0.2e-6
_RARITY = 300


class BatchTimer:
    """Times a fetcher's batches: some for the profile, and under "auto" all of them for the autoscaler.

    `start` and `stop` go around each batch, and `stop` only if it `is_running`. If it `is_continuous`, a
    batch's time runs from the last `lap` or `restart`, and so includes the worker's time between batches.
    """

    def __init__(self, owns_process: bool) -> None:
        self._cpu_time = time.process_time if owns_process else time.thread_time
        self._due = 0.0
        self._untimed = 0
        self._cold = True
        self._origin = 0.0, 0.0, 0.0
        self._slowest: tuple[float, Any, str | None] | None = None
        self.is_running = self.is_continuous = False

    def start(self) -> None:
        if time.perf_counter() < self._due:
            self._untimed += 1
            return
        self.is_running, self._slowest = True, None
        if not self.is_continuous:
            self.restart()

    def restart(self) -> None:
        # Reading the CPU's clock may cost the thread its core, so the other two readings enclose it.
        self._origin = queued_s() or 0.0, time.perf_counter(), self._cpu_time()

    def lap(self, restart: bool = True) -> tuple[float, float, float, float]:
        """Return when the batch began, and its seconds in all, on a CPU and ready to run without one."""
        cpu, now, queued = self._cpu_time(), time.perf_counter(), queued_s() or 0.0
        queued_before, began, cpu_before = self._origin
        if restart:
            self._origin = queued, now, cpu
        return began, now - began, cpu - cpu_before, max(queued - queued_before, 0.0)

    def each(self, indices: Iterable[Any], fetch: Fetch) -> Iterable[Any]:
        """Yield the indices, and time each sample from its index until the next is asked for."""
        return self._timed(indices, fetch) if self.is_running else indices

    def stop(self, samples: int) -> Timing | None:
        self.is_running = False
        began, wall_s, cpu_s, queue_s = self.lap(restart=False)
        self._due = began + _RARITY * (_BATCH_S + samples * _SAMPLE_S)
        weight, self._untimed = self._untimed + 1, 0
        cold, self._cold = self._cold, False
        if not samples:
            return None
        cpu_s = min(cpu_s, wall_s)
        off_s = wall_s - cpu_s
        queue_s = min(queue_s, off_s)
        slowest = self._slowest and (self._slowest[0], _name(self._slowest[1]), self._slowest[2] or "")
        return Timing(
            weight * samples, weight * cpu_s, weight * (off_s - queue_s), weight * queue_s, slowest, cold
        )

    def _timed(self, indices: Iterable[Any], fetch: Fetch) -> Iterator[Any]:
        now, longest, is_first = time.perf_counter, 0.0, self._cold  # That one is slow whichever it is.
        for index in indices:
            began = now()
            yield index
            ended = now()
            if ended - began > longest and not is_first:
                longest = ended - began
                self._slowest = longest, index, fetch.last_file
            is_first = False


def _name(index: Any) -> str:
    return "an item of the stream" if index is None else f"index {shown(index)}"

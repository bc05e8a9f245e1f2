"""Timing batches where they are made, and the samples in them."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from potluck.context.counters import Timing
from potluck.context.fetch import Fetch
from potluck.loader.epoch.failures import shown
from potluck.loader.fetch.stacks import StackSampler
from potluck.loader.state.generators import capture
from potluck.machine.cpus import queued_s

# About what timing costs, with its report. Quick batches go untimed, so that it takes one part in `_RARITY`.
_BATCH_S, _SAMPLE_S = 120e-6, 0.2e-6
_RARITY = 300
_SPACING_S = 0.001  # Even `start` and `stop` take a few percent of the quickest batches.


class BatchTimer:
    """Times a fetcher's batches, and samples its stacks while it makes them. `start` and `stop` enclose each.

    Each such batch's length counts, but the CPU's clocks are read for only some. If it `is_continuous`, `lap`
    runs from the last `lap` or `restart`, and so includes the worker's time between batches.
    """

    def __init__(self, owns_process: bool) -> None:
        self._cpu_time = time.process_time if owns_process else time.thread_time
        self._sampler: StackSampler | None = None
        self._began = self._due = 0.0
        self._last_s = _SPACING_S
        self._samples, self._seconds = 0, 0.0  # Since the last timing.
        self._shares = 1.0, 0.0  # Of the last timed batch: on a CPU, and ready to run without one.
        self._cold = True
        self._origin = 0.0, 0.0, 0.0
        self._slowest: tuple[float, Any, str | None] | None = None
        self._is_timed = self.is_continuous = False

    def start(self) -> None:
        if self._sampler is None:
            self._sampler, self._generators = StackSampler(sys._getframe(1).f_code), capture()
        self._sampler.resume()
        self._began = now = time.perf_counter()
        if now >= self._due:
            self._is_timed = True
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
        return self._timed(indices, fetch) if self._is_timed else indices

    def stop(self, samples: int) -> Timing | None:
        """Return a timing after a timed batch, a long one, or a stream's end, since no other may follow."""
        assert self._sampler is not None
        self._sampler.pause()
        self._last_s = seconds = time.perf_counter() - self._began
        self._samples += samples
        self._seconds += seconds
        if self._is_timed:
            _, wall_s, cpu_s, queue_s = self.lap(restart=False)
            self._shares = (on_cpu := min(cpu_s / wall_s, 1.0)), min(queue_s / wall_s, 1.0 - on_cpu)
            self._due = self._began + _RARITY * (_BATCH_S + samples * _SAMPLE_S)
        elif samples and seconds < _RARITY * _BATCH_S:
            return None
        cpu_s, queue_s = (share * self._seconds for share in self._shares)
        times = self._samples, cpu_s, max(self._seconds - cpu_s - queue_s, 0.0), queue_s
        slowest = self._slowest and (self._slowest[0], _name(self._slowest[1]), self._slowest[2] or "")
        cold, drew = self._cold, self._cold and capture() != self._generators
        self._samples, self._seconds, self._slowest, self._is_timed, self._cold = 0, 0.0, None, False, False
        return Timing(*times, self._sampler.sites(), slowest, cold, drew)

    def batches_to_skip(self) -> int:
        """Return how many batches like the last should go unmeasured, where nothing else dilutes the cost."""
        return int(_SPACING_S / max(self._last_s, _BATCH_S / 4))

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

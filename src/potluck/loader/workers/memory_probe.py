"""A worker's measurements of itself."""

import mmap
import os
import time

from potluck.loader.autoscale.load import BatchCost
from potluck.machine.cpus import queued_s
from potluck.machine.memory import anonymous_memory, private_memory

# Weighing takes a hundredth of the worker's CPU time, and less and less while it finds no copied pages.
_WORK_PER_WEIGHING, _MOST_WORK_PER_WEIGHING = 100, 800
_NEWS = 1 << 20
_FIRST_FAULTS = 8 << 20  # After so many bytes of faults, a second reading shows whether they copy pages.


def _page_faults() -> int:
    import resource  # Windows has none, and runs no workers of ours.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class BatchStopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        # Where the kernel doesn't count the queue it looks like waiting, and the controller's brake acts.
        self._marks = time.monotonic(), time.process_time(), queued_s() or 0.0

    def lap(self, samples: int, batch_bytes: int, cold: bool) -> BatchCost:
        before = self._marks
        self.restart()
        wall_s, cpu_s, queue_s = (
            max(0.0, end - start) for start, end in zip(before, self._marks, strict=True)
        )
        return BatchCost(before[0], wall_s, cpu_s, queue_s, samples, batch_bytes, cold)


class MemoryProbe:
    """A worker's private memory, which is slow to get exactly.

    Between two readings, new memory shows at once, and copied pages are estimated from the page faults.
    """

    def __init__(self) -> None:
        self._inherited = self._faults = 0
        self._copying: float | None = None  # The share of faults that copied a page, once it is known.
        self._due = self._overdue = 0.0
        self._work = _WORK_PER_WEIGHING

    def private(self) -> int:
        now = time.process_time()
        faults, anonymous = _page_faults(), anonymous_memory()
        # It takes a fault to copy a page. Only the trainer's writes make one private without any.
        faulted = (faults - self._faults) * mmap.PAGESIZE
        is_blind = self._copying is None and faulted >= _FIRST_FAULTS
        if is_blind or now >= (self._due if faulted >= _NEWS else self._overdue):
            self._weigh(now, anonymous, faulted)
            self._faults, faulted = faults, 0
        copied = min(int(faulted * (self._copying or 0)), max(0, self._inherited))
        return max(1, anonymous - self._inherited + copied)

    def _weigh(self, began: float, anonymous: int, faulted: int) -> None:
        before, self._inherited = self._inherited, anonymous - private_memory(os.getpid())
        unchanged = abs(before - self._inherited) < _NEWS
        if self._faults and faulted >= _NEWS:
            self._copying = 0 if unchanged else min(max(0, before - self._inherited) / faulted, 1)
        self._work = min(2 * self._work, _MOST_WORK_PER_WEIGHING) if unchanged else _WORK_PER_WEIGHING
        took_s = time.process_time() - began
        self._due = began + self._work * took_s
        self._overdue = began + _MOST_WORK_PER_WEIGHING * took_s

"""A worker's measurements of itself."""

import mmap
import os
import time

from potluck.machine.cpus import queued_s
from potluck.machine.memory import anonymous_memory, private_memory
from potluck.tuning.controller_load import Effort

# Weighing takes a hundredth of the worker's CPU time, and less and less while it finds no copied pages.
_WORK_PER_WEIGHING, _MOST_WORK_PER_WEIGHING = 100, 800
_NEWS = 1 << 20


def _page_faults() -> int:
    import resource  # Windows has none, and runs no workers of ours.

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Stopwatch:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        # Where the kernel doesn't count the queue it looks like waiting, and the controller's brake acts.
        self._marks = time.monotonic(), time.process_time(), queued_s() or 0.0

    def lap(self, samples: int, batch_bytes: int, cold: bool) -> Effort:
        before = self._marks
        self.restart()
        wall_s, cpu_s, queue_s = (
            max(0.0, end - start) for start, end in zip(before, self._marks, strict=True)
        )
        return Effort(before[0], wall_s, cpu_s, queue_s, samples, batch_bytes, cold)


class Scales:
    """The exact private memory is slow to get. In between, new memory shows at once and copied pages late."""

    def __init__(self) -> None:
        self._inherited = self._faults = 0
        self._due = self._overdue = 0.0
        self._work = _WORK_PER_WEIGHING

    def private(self) -> int:
        now = time.process_time()
        faults, anonymous = _page_faults(), anonymous_memory()
        # It takes a fault to copy a page. Only the trainer's writes make one private without any.
        may_have_copied = (faults - self._faults) * mmap.PAGESIZE >= _NEWS
        if now >= (self._due if may_have_copied else self._overdue):
            self._weigh(now, anonymous)
            self._faults = faults
        return max(1, anonymous - self._inherited)

    def _weigh(self, began: float, anonymous: int) -> None:
        before, self._inherited = self._inherited, anonymous - private_memory(os.getpid())
        unchanged = abs(before - self._inherited) < _NEWS
        self._work = min(2 * self._work, _MOST_WORK_PER_WEIGHING) if unchanged else _WORK_PER_WEIGHING
        took_s = time.process_time() - began
        self._due = began + self._work * took_s
        self._overdue = began + _MOST_WORK_PER_WEIGHING * took_s

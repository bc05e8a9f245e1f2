"""A worker's measurement of its own memory."""

import mmap
import os
import time

from potluck.machine.memory import anonymous_memory, private_memory

_MOST_BACKOFF = 8  # Exact readings get up to so many times rarer while they find no copied pages.
_SIGNIFICANT = 1 << 20
_FIRST_FAULTS = 8 << 20  # After so many bytes of faults, a second reading shows whether they copy pages.


class MemoryProbe:
    """An estimate of this process's private memory, which is slow to read exactly.

    Between two exact readings, new memory shows at once, and copied pages are estimated from the page faults.
    The readings take at most one part in `rarity` of the CPU time.
    """

    def __init__(self, rarity: int = 100) -> None:
        self._inherited = self._faults = 0
        self._copying: float | None = None  # The share of faults that copied a page, once it is known.
        self._due = self._overdue = 0.0
        self._rarity, self._backoff = rarity, 1

    def private(self) -> int:
        import resource  # Windows has none, and runs no workers of ours.

        now = time.process_time()
        faults, anonymous = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, anonymous_memory()
        # It takes a fault to copy a page. Only the trainer's writes make one private without any.
        faulted = (faults - self._faults) * mmap.PAGESIZE
        needs_rate = self._copying is None and faulted >= _FIRST_FAULTS
        if needs_rate or now >= (self._due if faulted >= _SIGNIFICANT else self._overdue):
            self._read_exactly(now, anonymous, faulted)
            self._faults, faulted = faults, 0
        copied = min(int(faulted * (self._copying or 0)), max(0, self._inherited))
        return max(1, anonymous - self._inherited + copied)

    def _read_exactly(self, began: float, anonymous: int, faulted: int) -> None:
        before, self._inherited = self._inherited, anonymous - private_memory(os.getpid())
        unchanged = abs(before - self._inherited) < _SIGNIFICANT
        if self._faults and faulted >= _SIGNIFICANT:
            self._copying = 0 if unchanged else min(max(0, before - self._inherited) / faulted, 1)
        self._backoff = min(2 * self._backoff, _MOST_BACKOFF) if unchanged else 1
        interval_s = self._rarity * (time.process_time() - began)
        self._due, self._overdue = began + self._backoff * interval_s, began + _MOST_BACKOFF * interval_s

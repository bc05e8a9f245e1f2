"""Keeping a worker's prefetch within the job's memory.

Tasks are still read and dealt out as under torch, so the batches are the same. A worker that is short of
memory only puts off its next task, until a buffer comes back or the loader is waiting for it.
"""

import time

from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.workers.status import StatusTable
from potluck.machine.memory import memory_limit, rooms

_UNCHECKED = 4 << 20  # Buffers may grow by so much without a reading of the limits, which is not free.
_RESERVE_SHARE, _MOST_RESERVE = 0.05, 256 << 20
_LITTLE_SHARE = 0.01
_AMPLE_S, _SHORT_S = 1.0, 0.05  # For so long a reading holds.

NOTICE = (
    "memory is short, so workers prefetch fewer batches than prefetch_factor allows. The batches are the "
    "same. To go faster, lower batch_size or num_workers, or raise the job's limit."
)


def is_much(size: int) -> bool:
    """Whether so many bytes matter beside the job's limit."""
    return size > _UNCHECKED and size > _LITTLE_SHARE * memory_limit()


class PrefetchThrottle:
    def __init__(self, stock: WorkerBuffers, statuses: StatusTable, workers: int) -> None:
        self._stock, self._slates, self._workers = stock, statuses, workers
        self._cleared = 0  # So much may its buffers take,
        self._until = 0.0  # until then.
        self._is_short = False

    def must_wait(self, task: int) -> bool:
        stock = self._stock
        if (held := stock.memory()) + stock.last_batch <= _UNCHECKED:
            return False
        grows = stock.spare() < stock.last_batch
        stock.is_lean = self._lacks(held + grows * stock.last_batch)
        return stock.is_lean and grows and task > self._slates.awaited

    def _lacks(self, wanted: int) -> bool:
        """Every other worker may be asking at this moment, and the trainer needs room for a copy."""
        if (now := time.monotonic()) >= self._until or (wanted > self._cleared and not self._is_short):
            room = min(room.free - min(_RESERVE_SHARE * room.limit, _MOST_RESERVE) for room in rooms())
            self._is_short = room < (self._workers + 1) * self._stock.last_batch
            self._cleared = wanted + _UNCHECKED
            self._until = now + (_SHORT_S if self._is_short else _AMPLE_S)
        return self._is_short

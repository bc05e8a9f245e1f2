"""Keeping a worker's prefetch within the job's memory.

Tasks are still read and assigned as under torch, so the batches are the same. A worker that is short of
memory only puts off its next task, until a buffer comes back or the loader is waiting for it.
"""

import time

from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.workers.status import StatusTable
from potluck.machine.memory import memory_limit, rooms

_UNCHECKED = 4 << 20  # Buffers may grow by so much without a reading of the limits, which is not free.
_MARGIN_SHARE, _MOST_MARGIN = 0.05, 256 << 20
_LITTLE_SHARE = 0.01
_AMPLE_S, _SHORT_S = 1.0, 0.05  # For so long a reading holds.

NOTICE = (
    "memory is short, so workers prefetch fewer batches than prefetch_factor allows. The batches are the "
    "same. To go faster, lower batch_size or num_workers, or raise the job's limit."
)


def is_significant(size: int) -> bool:
    """Return whether so many bytes matter beside the job's limit."""
    return size > _UNCHECKED and size > _LITTLE_SHARE * memory_limit()


class PrefetchThrottle:
    """Decides whether a worker must put off a task because its batch buffers may not grow."""

    def __init__(self, buffers: WorkerBuffers, statuses: StatusTable, workers: int) -> None:
        self._buffers, self._statuses, self._workers = buffers, statuses, workers
        self._cleared, self._until = 0, 0.0  # The bytes that its buffers may take, and until when.
        self._is_short = False

    def must_wait(self, task: int) -> bool:
        buffers = self._buffers
        if (held := buffers.memory()) + buffers.last_batch <= _UNCHECKED:
            return False
        grows = buffers.unused() < buffers.last_batch
        buffers.keeps_no_spare = self._is_short_of(held + grows * buffers.last_batch)
        return buffers.keeps_no_spare and grows and task > self._statuses.awaited

    def _is_short_of(self, wanted: int) -> bool:
        """Return whether memory lacks room for one more batch in every worker, and a copy in the trainer."""
        if (now := time.monotonic()) >= self._until or (wanted > self._cleared and not self._is_short):
            room = min(room.free - min(_MARGIN_SHARE * room.limit, _MOST_MARGIN) for room in rooms())
            self._is_short = room < (self._workers + 1) * self._buffers.last_batch
            self._cleared = wanted + _UNCHECKED
            self._until = now + (_SHORT_S if self._is_short else _AMPLE_S)
        return self._is_short

"""The memory of a loader's workers: how many fit, and which have grown so much that they must go. Pure.

A worker grows by copying the pages that it inherited, by caching or by leaking. A new one starts small, so a
worker is budgeted at the size that it reaches within a life long enough to repay its start.
"""

from collections.abc import Collection
from dataclasses import dataclass

_SHORTEST_LIFE_S = 2.0
_LIFE_IN_STARTS = 20
_HALF_LIFE_S = 60.0  # Of the record of a size that no worker has any more.
_SMOOTHING = 0.1
_WORTH_RECYCLING = 16 << 20
_STILL_BATCHES, _STILL_SHARE = 3, 0.005


@dataclass
class _Worker:
    born: float
    fresh: int  # After its first batch.
    young: int  # The most within its shortest life.
    private: int
    buffers: int
    still: int = 0  # Batches since it last grew.


class Footprints:
    """The latest and the expected memory of each worker, by its serial."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._past_size, self._past_at = 0.0, 0.0
        self.growth = 0.0  # Bytes that a worker adds with each batch.
        self.pinned = 0  # Bytes of page-locked memory for batches, in the trainer's process.

    @property
    def held(self) -> int:
        return self.pinned + sum(worker.private + worker.buffers for worker in self._workers.values())

    def record(self, serial: int, now: float, private: int, buffers: int, start_s: float) -> None:
        """Record a worker's memory after a batch. `start_s` is what it costs to start a worker."""
        if (worker := self._workers.get(serial)) is None:
            self._workers[serial] = _Worker(now, private, private, private, buffers)
            return
        added = private - worker.private
        worker.still = worker.still + 1 if added < _STILL_SHARE * private else 0
        # A new worker that catches up with those that have stopped growing is in the budget already. Counted
        # as growth, it would have another worker replaced, and so on for ever.
        if not worker.still:
            added = min(added, max(0, private - self._plateau()))
        self.growth = max(0.0, self.growth + _SMOOTHING * (added - self.growth))
        worker.private, worker.buffers = private, buffers
        if now - worker.born <= max(_SHORTEST_LIFE_S, _LIFE_IN_STARTS * start_s):
            worker.young = max(worker.young, private)

    def forget(self, serial: int, now: float) -> None:
        if worker := self._workers.pop(serial, None):
            self._past_size, self._past_at = max(worker.young, self._remembered(now)), now

    def size(self, now: float) -> float:
        """Return the memory to budget for a worker, or 0 until one has reported."""
        return max([self._remembered(now), *(worker.young for worker in self._workers.values())])

    def size_to_come(self, now: float, batch_s: float) -> float:
        """Return `size`, allowing for growth that the workers have been too young to show."""
        fresh = max((worker.fresh for worker in self._workers.values()), default=0)
        return max(self.size(now), fresh + self.growth * _SHORTEST_LIFE_S / batch_s)

    def to_recycle(
        self, active: Collection[int], allowance: float, batches: int, batch_bytes: int
    ) -> list[int]:
        """Return the most grown workers, enough of them for the rest to fit with `batches` in flight."""
        workers = {serial: self._workers[serial] for serial in active if serial in self._workers}
        buffers = max(sum(worker.buffers for worker in workers.values()), batches * batch_bytes)
        plateau = self._plateau()
        private = sum(max(worker.private, plateau) for worker in workers.values())
        excess = private + buffers + self.growth * batches - allowance
        chosen = []
        for serial, worker in sorted(workers.items(), key=lambda item: item[1].fresh - item[1].private):
            grown = worker.private - worker.fresh
            if excess > 0 and grown > max(_WORTH_RECYCLING, worker.private / 8):
                chosen.append(serial)
                excess -= grown
        return chosen

    def _plateau(self) -> int:
        return max((w.young for w in self._workers.values() if w.still >= _STILL_BATCHES), default=0)

    def _remembered(self, now: float) -> float:
        return float(self._past_size * 0.5 ** (max(0.0, now - self._past_at) / _HALF_LIFE_S))

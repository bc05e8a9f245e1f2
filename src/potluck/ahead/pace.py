"""Choosing how many reads to run at once, from how long they take. Pure."""

FEWEST, MOST = 2, 32

_SMALLEST_WINDOW = 4
_FREE, _QUEUEING = 1.5, 2.5  # Times the quickest window's read. Between the two, the depth stays.
_MOST_STRAIN = 50.0


class Pace:
    """Doubles the depth while the worker waits and reads are no slower for it. Lowers it once they queue."""

    def __init__(self) -> None:
        self.depth = FEWEST
        self.is_queueing = False  # Whether the storage, and not this worker, has been the limit of late.
        self.typical_s = 0.0
        self._quickest_s = float("inf")
        self._strain = 0.0
        self._seconds: list[float] = []
        self._was_late = False

    def record(self, seconds: float, depth: int, was_late: bool) -> None:
        """Record a read, the depth at which it ran, and whether the worker had to wait for it."""
        self._was_late |= was_late
        if depth == self.depth:
            self._seconds.append(seconds)
        if len(self._seconds) >= max(self.depth, _SMALLEST_WINDOW):
            self._decide(sorted(self._seconds)[len(self._seconds) // 4])  # A queue slows even the quick ones.
            self._seconds, self._was_late = [], False

    def _decide(self, typical_s: float) -> None:
        # If even the fewest reads stay slow, so is the storage. Other workers would have backed off by now.
        excess = typical_s / self._quickest_s - _QUEUEING
        self._strain = self._strain + excess if excess > 0 and self.depth == FEWEST else 0.0
        if typical_s < self._quickest_s or self._strain > _MOST_STRAIN:
            self._quickest_s = max(typical_s, 1e-6)
        self.typical_s = typical_s
        self.is_queueing = self._was_late and typical_s > _FREE * self._quickest_s
        if typical_s > _QUEUEING * self._quickest_s:
            self.depth = max(self.depth * 2 // 3, FEWEST)
        elif self._was_late and not self.is_queueing:
            self.depth = min(2 * self.depth, MOST)

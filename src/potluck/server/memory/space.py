"""The parts of a real pool that are in no segment: free, waiting for pins to go, or set aside.

A free range keeps its pages, since writing them again is several times quicker than taking new ones. But they
are charged to their first writer's cgroups, so they are kept only for a writer in the same ones.
"""

from operator import itemgetter

from potluck.pool.owner import PoolOwner
from potluck.server.memory.pressure import Payers


class FreeRanges:
    """A set of free ranges, or holes, in which neighbours are joined."""

    def __init__(self, start: int, end: int) -> None:
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._largest: tuple[int, int] | None = None
        self.total = 0
        self.add(start, end)

    def add(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._start_of:
            start, _ = self.remove(self._start_of[start])
        if end in self._end_of:
            _, end = self.remove(end)
        self._end_of[start], self._start_of[end] = end, start
        self.total += end - start
        self._largest = None

    def remove(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end]
        self.total -= end - start
        self._largest = None
        return start, end

    def largest(self) -> tuple[int, int]:
        """Return the start and the size of the largest hole."""
        if self._largest is None:
            holes = [(start, end - start) for start, end in self._end_of.items()]
            self._largest = max(holes, key=itemgetter(1), default=(0, 0))
        return self._largest

    def ranges(self) -> list[tuple[int, int]]:
        return sorted(self._end_of.items())


class UnusedSpace:
    """The holes, and the ranges that will become holes."""

    def __init__(self, pool: PoolOwner) -> None:
        self._pool = pool
        self.holes = FreeRanges(pool.layout.segments, pool.layout.size)
        self.retired: list[tuple[int, int]] = []  # Invalidated; readers may still be reading.
        self.aside: list[tuple[int, int]] = []  # Never written, so that page tables can have their memory.
        self.hole_payers: Payers | None = None  # Who pays for the pages that the holes have, if any.

    @property
    def aside_size(self) -> int:
        return sum(end - start for start, end in self.aside)

    def add(self, start: int, end: int, payers: Payers | None) -> None:
        """Free a range that nobody reads. Without `payers`, its memory goes back to the system."""
        if payers is None or self.hole_payers not in (None, payers):
            self._pool.discard(start, end)
        elif start < end:
            self.hole_payers = payers
        self.holes.add(start, end)

    def retire(self, start: int, end: int, payers: Payers | None) -> bool:
        """Hide a sealed range from readers. Return whether it is free already."""
        self._pool.invalidate(start, end)
        if free := self._pool.is_unpinned(start, end):
            self.add(start, end, payers)
        else:
            self.retired.append((start, end))
        return free

    def settle(self) -> None:
        waiting, self.retired = self.retired, []
        for start, end in waiting:
            self.retire(start, end, None)

    def discard_holes(self) -> None:
        """Give the holes' memory back to the system."""
        if self.hole_payers is not None:
            self.hole_payers = None
            for start, end in self.holes.ranges():
                self._pool.discard(start, end)

    def set_aside(self, size: int) -> bool:
        """Take from the holes until so much is set aside. Return False if they run out."""
        while (lacking := size - self.aside_size) > 0 and self.holes.total:
            start, end = self.holes.remove(self.holes.largest()[0])
            cut = max(start, end - lacking)
            self.holes.add(start, cut)
            self._pool.discard(cut, end)
            self.aside.append((cut, end))
        return lacking <= 0

    def release_aside(self) -> None:
        while self.aside:
            self.holes.add(*self.aside.pop())

"""The parts of a real pool that are in no segment: free, waiting for pins to go, or set aside.

A free range keeps its pages, since writing them again is several times quicker than taking new ones. But they
are charged to their first writer's cgroups, so they are kept only for a writer in the same ones.
"""

from potluck.pool.owner import PoolOwner
from potluck.server.memory.free_ranges import FreeRanges
from potluck.server.memory.pressure import Payers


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

"""Carrying out the budget on a real pool. Every block is free, in one segment, or waiting for pins to go."""

from potluck.machine.linux import HUGE_PAGE
from potluck.pool.layout import BLOCK, round_up
from potluck.pool.owner import Owner
from potluck.server.budget import Budget, Segment
from potluck.server.holes import Holes

_USUAL_SEGMENT = 32 << 20  # About a batch of photos, so a worker asks about once a batch.
_FEWEST_SEGMENTS = 32  # A small pool is cut finer, so that open segments are a small part of it.
_MOST_SEGMENTS = 1024  # A huge pool is cut coarser, so that going through its segments stays cheap.
_FEWEST_VALUES = 8  # A segment ends in a gap of about half a value, which little else fits into.
_LARGEST_VALUE = 1 / 4  # Of the pool. Anything larger would push out too much.


class Lender:
    def __init__(self, memory: int) -> None:
        self.pool = Owner(memory)
        layout = self.pool.layout
        self.capacity = layout.size - layout.segments
        self.budget = Budget(self.capacity)
        self.holes = Holes(layout.segments, layout.size)
        self._returned: list[Segment] = []  # Their writers may still be writing.
        self._retired: list[tuple[int, int]] = []  # Invalidated; readers may still be reading.

    @property
    def used(self) -> int:
        return self.capacity - self.holes.total

    def room(self) -> int:
        return min(self.holes.largest()[1], int(self.capacity * _LARGEST_VALUE))

    def lend(self, dataset: str, size: int, writers: int, now: float) -> Segment | None:
        """A new segment of at least `size` bytes, or None if nothing in the pool should give way."""
        size = round_up(max(size, 1), BLOCK)
        if size > self.capacity * _LARGEST_VALUE:
            return None
        self.settle(now)
        usual = self._usual_size(size, writers)
        if self.holes.largest()[1] >= size:
            # The last of the free space goes out in small pieces, or it would lie idle in others' segments.
            usual = min(usual, max(self.holes.total // (2 * writers), usual // 4))
        elif not self._make_room(dataset, size, usual, now):
            return None
        start, end = self._cut(size, usual)
        segment = Segment(start, end, self.pool.open(start, end), dataset)
        self.budget.add(segment)
        return segment

    def take_back(self, segment: Segment) -> None:
        self._returned.append(segment)

    def settle(self, now: float) -> None:
        """Seal the segments whose writers have let go, and free the ranges whose readers have."""
        self._returned = [segment for segment in self._returned if not self._seal(segment, now)]
        self._retired = [span for span in self._retired if not self._free(*span)]

    def note_reads(self, dataset: str, now: float) -> None:
        self.settle(now)
        for segment in self.budget.segments(dataset):
            self._note_reads(segment, now)

    def _note_reads(self, segment: Segment, now: float) -> None:
        self.budget.note_reads(segment, self.pool.take_marks(segment.start, segment.end), now)

    def _usual_size(self, size: int, writers: int) -> int:
        most = self.capacity // max(_FEWEST_SEGMENTS, 4 * writers)
        return max(min(max(_USUAL_SEGMENT, _FEWEST_VALUES * size), most), self.capacity // _MOST_SEGMENTS)

    def _cut(self, size: int, usual: int) -> tuple[int, int]:
        start, hole_end = self.holes.remove(self.holes.largest()[0])
        end = start + size
        if not _is_better_alone(size, usual):
            end = min(hole_end, round_up(start + usual, HUGE_PAGE if usual >= 2 * HUGE_PAGE else BLOCK))
        self.holes.add(end, hole_end)
        return start, end

    def _make_room(self, dataset: str, size: int, usual: int, now: float) -> bool:
        for victim in self.budget.victims(dataset, size, now):
            was_stale = victim.stale
            self._note_reads(victim, now)
            if was_stale and not victim.stale:
                continue
            self._recycle(victim, dataset, now)
            if self.holes.largest()[1] >= size:
                if victim.dataset == dataset and not victim.stale:
                    self._widen_hole(dataset, usual // 2, now)
                return True
        return False

    def _widen_hole(self, dataset: str, size: int, now: float) -> None:
        """Take old neighbours too, or the window would crumble into segments of one value each."""
        old = self.budget.oldest_of_window(dataset)
        while (hole := self.holes.largest())[1] < size:
            neighbour = next((s for s in old if s.end == hole[0] or s.start == sum(hole)), None)
            if neighbour is None:
                return
            old.remove(neighbour)
            self._note_reads(neighbour, now)
            self._recycle(neighbour, dataset, now)

    def _recycle(self, victim: Segment, dataset: str, now: float) -> None:
        self.budget.recycle(victim, dataset, now)
        self.pool.invalidate(victim.start, victim.end)
        if not self._free(victim.start, victim.end):
            self._retired.append((victim.start, victim.end))

    def _seal(self, segment: Segment, now: float) -> bool:
        filled = self.pool.seal(segment.start, segment.end, segment.generation)
        if filled is None:
            return False
        self.holes.add(filled, segment.end)  # Nothing was published there, so nothing there is read.
        segment.end, segment.sealed, segment.read_at = filled, True, now
        if not segment.size:
            self.budget.remove(segment)
        return True

    def _free(self, start: int, end: int) -> bool:
        if free := self.pool.is_unpinned(start, end):
            self.holes.add(start, end)
        return free


def _is_better_alone(size: int, usual: int) -> bool:
    """Whether a value gets a segment of just its size. That wastes up to a block, in place of the gap."""
    return usual <= size or (usual < _FEWEST_VALUES * size and BLOCK / size < size / 2 / usual)

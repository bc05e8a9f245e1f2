"""Carrying out the budget on a real pool, within the memory that the machine and each cgroup can spare."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from potluck.machine.cgroups import Room
from potluck.machine.linux import HUGE_PAGE
from potluck.pool.layout import BLOCK, round_up
from potluck.pool.owner import PoolOwner
from potluck.server.memory.budget import Budget, Segment
from potluck.server.memory.pressure import Holding, Payers, Pressure
from potluck.server.memory.space import UnusedSpace

_USUAL_SEGMENT = 32 << 20  # About a batch of photos, so a worker asks about once a batch.
_FEWEST_SEGMENTS = 32  # A small pool is cut finer, so that open segments are a small part of it.
_MOST_SEGMENTS = 1024  # A huge pool is cut coarser, so that going through its segments stays cheap.
_FEWEST_VALUES = 8  # A segment ends in a gap of about half a value, which little else fits into.
_NOTES_FINER = 8  # A segment of notes is this much smaller, and still lasts for many batches.
_LARGEST_VALUE = 1 / 4  # Of the pool. Anything larger would push out too much.
_MOST_ASIDE = 1 / 2
_MOST_AT_ONCE = 1 << 30  # Freeing takes time, in which no job is answered.
_NOBODY: Payers = frozenset()


class SegmentAllocator:
    """The owner of the pool's space. It cuts segments for workers, and evicts segments to make room."""

    def __init__(self, memory: int) -> None:
        self.pool = PoolOwner(memory)
        layout = self.pool.layout
        self.capacity = layout.size - layout.segments
        self.budget = Budget(self.capacity)
        self.space = UnusedSpace(self.pool)
        self.holes = self.space.holes
        self.pressure = Pressure()
        self._open: set[Segment] = set()
        self._released: list[Segment] = []  # Their writers may still be writing.

    @property
    def used(self) -> int:
        return self.capacity - self.holes.total - self.space.aside_size

    def max_size(self) -> int:
        """Return how much the pool may hold for now: what it holds, and what its payers can spare."""
        groups = {segment.payers for segment in self.budget.all_segments()} or {self.pressure.payers}
        return self.used + max(map(self.pressure.spare, groups))

    def room(self, payers: Payers) -> int:
        return min(self.holes.largest()[1], int(self.capacity * _LARGEST_VALUE), self.pressure.spare(payers))

    def allocate(
        self,
        dataset: str,
        size: int,
        writers: int,
        now: float,
        payers: Payers = _NOBODY,
        for_notes: bool = False,
    ) -> Segment | None:
        """Return a new segment of at least `size` bytes, or None if nothing in the pool should give way."""
        size = round_up(max(size, 1), BLOCK)
        if size > self.capacity * _LARGEST_VALUE:
            return None
        self.settle(now)
        usual = min(self._usual_size(size, writers), self.pressure.most_open(payers) // writers)
        usual //= _NOTES_FINER if for_notes else 1
        if (short := self.pressure.short_of(size, payers)) and self.pool.can_free:
            self._evict_for(dataset, max(size, usual // 2), short, now, for_notes)
        if (spare := self.pressure.spare(payers)) < size:
            return None
        usual = min(usual, spare)
        if self.holes.largest()[1] >= size:
            # The last of the free space goes out in small pieces, or it would lie idle in others' segments.
            usual = min(usual, max(self.holes.total // (2 * writers), usual // 4))
        elif not self._make_room(dataset, size, usual, now, for_notes):
            return None
        if self.space.hole_payers != payers:
            self.space.discard_holes()
        start, end = self._cut(size, usual)
        segment = Segment(start, end, self.pool.open(start, end), dataset, for_notes, payers=payers)
        self.budget.add(segment)
        self._open.add(segment)
        self.pressure.charge(payers, segment.size)
        return segment

    def release(self, segment: Segment) -> None:
        self._released.append(segment)

    def settle(self, now: float) -> None:
        """Seal the segments whose writers have let go, and free the ranges whose readers have."""
        self._released = [segment for segment in self._released if not self._seal(segment, now)]
        self.space.settle()

    def payers(self) -> set[str]:
        return set(self.space.hole_payers or _NOBODY).union(*{s.payers for s in self.budget.all_segments()})

    def watch(self, rooms: Sequence[Room], now: float) -> int:
        """Shrink the pool under each limit that is short of memory. Return the bytes evicted."""
        self.settle(now)
        promised: Counter[str] = Counter()  # Allocated, and not yet written.
        unwritten = 0
        for segment in self._open:
            filled, segment.huge = self.pool.progress(segment.start, segment.end, segment.generation)
            promised.update(dict.fromkeys(segment.payers, segment.end - filled))
            unwritten += segment.end - filled
        rooms = [room._replace(free=room.free - promised[room.name]) for room in rooms]
        self.pressure.record(rooms, self._holdings(unwritten), self.pool.can_free)
        shortfalls = self.pressure.shortfalls()
        return self._shrink(shortfalls, now) if shortfalls and self.pool.can_free else 0

    def allow_for_page_tables(self, workers: int, now: float) -> None:
        """Set space aside for the workers' page tables. It only grows, as workers come and go each epoch."""
        size = round_up(min(workers * self.pool.layout.page_tables, int(self.capacity * _MOST_ASIDE)), BLOCK)
        if not self.space.set_aside(size):
            for victim in self.budget.expendable(now):
                self._evict(victim)
                if self.space.set_aside(size):
                    return

    def record_reads(self, dataset: str, now: float) -> None:
        self.settle(now)
        for segment in self.budget.segments(dataset):
            self._record_reads(segment, now)

    def _holdings(self, unwritten: int) -> dict[str, Holding]:
        """Return what each payer pays for: its segments, and the pages that the holes have kept."""
        groups: defaultdict[Payers, Holding] = defaultdict(Holding)
        for segment in self.budget.all_segments():
            group = groups[segment.payers]
            group.size += segment.end - segment.start
            group.huge += segment.huge
        written = sum(group.size for group in groups.values()) - unwritten
        groups[self.space.hole_payers or _NOBODY].size += max(0, self.pool.allocated - written)
        holdings: defaultdict[str, Holding] = defaultdict(Holding)
        for payers, group in groups.items():
            for name in payers:
                holdings[name].size += group.size
                holdings[name].huge += group.huge
        return holdings

    def _shrink(self, shortfalls: dict[str, int], now: float) -> int:
        self.space.discard_holes()
        owed = {name: min(size, _MOST_AT_ONCE) for name, size in shortfalls.items()}
        total = 0
        for victim in self.budget.expendable(now):
            if self.pool.can_free and any(owed.get(name, 0) > 0 for name in victim.payers):
                total += victim.size
                if self._evict(victim):
                    self.pressure.charge(victim.payers, -victim.size)
                    owed = {name: size - victim.size * (name in victim.payers) for name, size in owed.items()}
        return total if self.pool.can_free else 0

    def _record_reads(self, segment: Segment, now: float) -> None:
        self.budget.record_reads(segment, self.pool.take_read_share(segment.start, segment.end), now)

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

    def _victims(self, dataset: str, size: int, now: float, for_notes: bool) -> Iterator[Segment]:
        for victim in self.budget.victims(dataset, size, now, for_notes):
            was_stale = victim.stale
            self._record_reads(victim, now)
            if victim.stale or not was_stale:
                yield victim

    def _evict_for(self, dataset: str, size: int, short: Payers, now: float, for_notes: bool) -> None:
        """Evict segments that the `short` payers pay for, since they can spare no memory for a new one."""
        for victim in self._victims(dataset, size, now, for_notes):
            if short <= victim.payers:
                self.budget.recycle(victim, dataset, now)
                if self.space.retire(victim.start, victim.end, None) and self.pool.can_free:
                    self.pressure.charge(victim.payers, -victim.size)
                if self.pressure.spare(short) >= size or not self.pool.can_free:
                    return

    def _make_room(self, dataset: str, size: int, usual: int, now: float, for_notes: bool) -> bool:
        for victim in self._victims(dataset, size, now, for_notes):
            self._recycle(victim, dataset, now)
            if self.holes.largest()[1] >= size:
                if victim.dataset == dataset and not (victim.stale or for_notes):
                    self._widen_hole(dataset, usual // 2, now)
                return True
        return False

    def _widen_hole(self, dataset: str, size: int, now: float) -> None:
        """Evict the hole's old neighbours too, or the window would end up in segments of one value each."""
        old = self.budget.oldest_of_window(dataset)
        while (hole := self.holes.largest())[1] < size:
            neighbour = next((s for s in old if s.end == hole[0] or s.start == sum(hole)), None)
            if neighbour is None:
                return
            old.remove(neighbour)
            self._record_reads(neighbour, now)
            self._recycle(neighbour, dataset, now)

    def _recycle(self, victim: Segment, dataset: str, now: float) -> None:
        self.budget.recycle(victim, dataset, now)
        self.space.retire(victim.start, victim.end, victim.payers)

    def _evict(self, victim: Segment) -> bool:
        self.budget.remove(victim)
        return self.space.retire(victim.start, victim.end, None) and self.pool.can_free

    def _seal(self, segment: Segment, now: float) -> bool:
        if (progress := self.pool.seal(segment.start, segment.end, segment.generation)) is None:
            return False
        filled, segment.huge = progress
        self._open.remove(segment)
        self.space.add(filled, segment.end, segment.payers)  # Nothing there was published, or is read.
        segment.end, segment.sealed, segment.read_at = filled, True, now
        if not segment.size:
            self.budget.remove(segment)
        return True


def _is_better_alone(size: int, usual: int) -> bool:
    """Return whether a value gets a segment of just its size, wasting up to a block in place of a gap."""
    return usual <= size or (usual < _FEWEST_VALUES * size and BLOCK / size < size / 2 / usual)

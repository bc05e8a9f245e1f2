"""Which values stay in a full pool. Pure: time comes in as an argument.

A shuffled epoch reads every sample once, so all of a dataset's values are worth the same, and replacing one
with another gains nothing. LRU would evict each value shortly before its next use. Whatever entered first
therefore stays, as the *kept set*. It yields only to a better use, in this order:

1. values that no job reads any more go to whoever asks;
2. a dataset with more than its fair share gives to one with less;
3. a dataset's values give way to its notes, which save far more for each byte, up to half of what it holds;
4. where several jobs read one dataset, its newest segments form a *window* that is recycled in order, so that
   jobs which go through the samples in the same order can follow each other. Under shared order it grows
   until values outlast the jobs' queues, if need be at the cost of the whole kept set. A window that
   nobody reads closes until a job's next epoch, since writing to it would be work for nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

QUIET_S = 300.0  # A job that loads nothing for this long no longer holds on to its dataset.
WIDEST_WINDOW = 1 / 2  # As shares of what the dataset holds.
NARROWEST_WINDOW = 1 / 16
_FEW = 1 / 4  # Reading this share of a segment saves about as much as writing it cost.


@dataclass(eq=False)
class Segment:
    """A range of the pool that one worker fills. It is sealed once the worker has released it."""

    start: int
    end: int
    generation: int
    dataset: str
    holds_notes: bool = False
    sealed: bool = False
    read_at: float = 0.0  # No earlier than its last use.
    read_share: float = 0.0  # How much of it has been read.
    stale: bool = False
    clock: int = 0  # Its dataset's when it was allocated.
    opening: int = 0  # Its dataset's `openings` then.
    payers: frozenset[str] = frozenset()  # Whose memory it takes.
    huge: int = 0  # Bytes of it that are in huge pages.

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass
class Turnover:
    """How fast a dataset's values pass through the pool. The clock counts what shared order has sent in."""

    clock: int = 0
    lifetime: int = 0  # How long on that clock a value should stay.
    gone_until: int = 0  # What was sent in earlier has left the window, or never entered.
    short_at: float = -math.inf  # When the pool last had no free room for it.


@dataclass
class _Job:
    dataset: str
    active_at: float
    epoch_began: float = -math.inf
    horizon: float = -math.inf  # It has read everything that it wants since this time.


@dataclass
class _Dataset:
    segments: list[Segment] = field(default_factory=list)  # Oldest first.
    window: float = WIDEST_WINDOW
    is_closed: bool = False  # The window.
    openings: int = 0

    def open_window(self) -> None:
        self.openings, self.is_closed = self.openings + self.is_closed, False

    @property
    def held(self) -> int:
        return sum([segment.end - segment.start for segment in self.segments])


class Budget:
    """The segments of each dataset, and the order in which they are evicted."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._jobs: dict[str, _Job] = {}
        self._datasets: dict[str, _Dataset] = {}
        self._turnovers: dict[str, Turnover] = {}

    def join(self, job: str, dataset: str, now: float) -> None:
        self._jobs[job] = _Job(dataset, now)
        if dataset in self._datasets:
            self._datasets[dataset].window = max(self._datasets[dataset].window, WIDEST_WINDOW)

    def leave(self, job: str) -> None:
        self._jobs.pop(job, None)
        # Segments are dated by their dataset's clock, so it lasts as long as they do.
        known = {other.dataset for other in self._jobs.values()} | self._datasets.keys()
        self._turnovers = {name: turnover for name, turnover in self._turnovers.items() if name in known}

    def turnover(self, dataset: str) -> Turnover:
        return self._turnovers.setdefault(dataset, Turnover())

    def record_refusal(self, dataset: str, now: float) -> None:
        turnover = self.turnover(dataset)
        turnover.short_at = now
        if len(self._readers(now).get(dataset, [])) < 2:  # With no window, nothing more enters.
            turnover.gone_until = turnover.clock

    def record_activity(self, job: str, now: float) -> None:
        if job in self._jobs:
            self._jobs[job].active_at = now

    def begin_epoch(self, job: str, now: float) -> None:
        self._jobs[job].active_at = self._jobs[job].epoch_began = now
        if dataset := self._datasets.get(self._jobs[job].dataset):
            dataset.open_window()

    def finish_epoch(self, job: str, now: float) -> None:
        """Mark as stale what no job has read for a whole epoch: files that changed, or a wrong hint."""
        self._jobs[job].horizon = self._jobs[job].epoch_began
        dataset = self._jobs[job].dataset
        horizon = min((reader.horizon for reader in self._readers(now).get(dataset, [])), default=-math.inf)
        for segment in self.segments(dataset):
            segment.stale = segment.sealed and segment.read_at <= horizon

    def record_reads(self, segment: Segment, share: float, now: float) -> None:
        if share:
            segment.read_at, segment.stale = now, False
            segment.read_share = max(segment.read_share, share)

    def segments(self, dataset: str) -> list[Segment]:
        return self._datasets[dataset].segments if dataset in self._datasets else []

    def add(self, segment: Segment) -> None:
        segment.clock = self.turnover(segment.dataset).clock
        dataset = self._datasets.setdefault(segment.dataset, _Dataset())
        segment.opening = dataset.openings
        dataset.segments.append(segment)

    def remove(self, segment: Segment) -> None:
        self._datasets[segment.dataset].segments.remove(segment)
        if not self._datasets[segment.dataset].segments:
            del self._datasets[segment.dataset]

    def recycle(self, segment: Segment, requester: str, now: float) -> None:
        """Remove a victim. The window widens while what leaves it has been read, and narrows otherwise."""
        if segment.dataset == requester and not segment.stale:
            dataset, turnover = self._datasets[requester], self.turnover(requester)
            step = segment.size / dataset.held
            age = turnover.clock - segment.clock  # The clock stops when shared order does.
            if 0 < age < turnover.lifetime:
                dataset.window = min(dataset.window + 4 * step, 1)
            elif segment.opening < dataset.openings:
                pass  # It stayed while the window was closed, so its reads say nothing about the window.
            elif segment.read_share >= 0.5:
                dataset.window = max(dataset.window, min(dataset.window + step, WIDEST_WINDOW))
            else:
                dataset.is_closed = (
                    dataset.window <= NARROWEST_WINDOW and not age and segment.read_share < _FEW
                )
                dataset.window = max(dataset.window - step / 2, NARROWEST_WINDOW)
            turnover.short_at, turnover.gone_until = now, max(turnover.gone_until, segment.clock)
        self.remove(segment)

    def victims(self, dataset: str, size: int, now: float, for_notes: bool = False) -> Iterator[Segment]:
        """Yield the sealed segments that should give way to `size` bytes of `dataset`, best first.

        The caller recycles each one before it takes the next.
        """
        readers = self._readers(now)
        readers.setdefault(dataset, [])
        for name, other in list(self._datasets.items()):
            yield from [s for s in other.segments if s.sealed and (s.stale or name not in readers)]
        if len(readers) > 1:
            yield from self._excess(dataset, size, self.capacity // len(readers))
        if (own := self._datasets.get(dataset)) is None:
            return
        if for_notes:
            if sum(segment.size for segment in own.segments if segment.holds_notes) < own.held / 2:
                yield from [s for s in reversed(own.segments) if s.sealed and not s.holds_notes]
        elif len(readers[dataset]) > 1 and not own.is_closed:
            yield from self.oldest_of_window(dataset)

    def expendable(self, now: float) -> list[Segment]:
        """Return every sealed segment, in the order in which a pool that must shrink evicts them."""
        readers = self._readers(now)
        ranked = [
            (name in readers and not segment.stale, -place, segment)
            for name, dataset in self._datasets.items()
            for place, segment in enumerate(dataset.segments)
            if segment.sealed
        ]
        return [segment for *_, segment in sorted(ranked, key=lambda entry: entry[:2])]

    def all_segments(self) -> list[Segment]:
        return [segment for dataset in self._datasets.values() for segment in dataset.segments]

    def _excess(self, dataset: str, size: int, fair_share: int) -> Iterator[Segment]:
        if sum(segment.size for segment in self.segments(dataset)) + size > fair_share:
            return
        for other in sorted(self._datasets.values(), key=lambda other: -other.held):
            excess = other.held - fair_share
            for segment in [s for s in other.segments if s.sealed]:
                if (excess := excess - segment.size) < 0:
                    break
                yield segment

    def oldest_of_window(self, dataset: str) -> list[Segment]:
        sealed = [s for s in self.segments(dataset) if s.sealed and not s.holds_notes]
        if not sealed:
            return []
        room = self._datasets[dataset].window * self._datasets[dataset].held
        count = 0
        for segment in reversed(sealed):
            if room <= 0:
                break
            count, room = count + 1, room - segment.end + segment.start
        return sealed[-count:][: (count + 1) // 2]

    def _readers(self, now: float) -> dict[str, list[_Job]]:
        readers: dict[str, list[_Job]] = {}
        for job in self._jobs.values():
            if now - job.active_at < QUIET_S:
                readers.setdefault(job.dataset, []).append(job)
        return readers

"""Shared order: rearranging each job's epoch so that jobs read the same samples at about one time. Pure.

Samples that belong to the same set of jobs form a *class*. A job's own permutation decides the class of each
place in its epoch, and only the choice within the class is made here. So a neighbour that uses half of the
labels can't pull those labels to the front. For each place, the first of these that exists is taken:

1. a sample that another job has been given lately, and is therefore in the window;
2. a sample that is also needed by a job with little left for it in the window;
3. the next sample of the job's own permutation.

Nobody waits, and the time for a batch does not grow with the number of samples.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

MOST_JOBS = 64
LONGEST_WINDOW = 1 << 16  # Samples. A job that is further behind finds enough among the newer ones.

_CHUNK = 2048
_CHUNKS_A_BATCH = 24  # Bounds the search on others' behalf.
_ANY_CLASS = -1
_NOTHING_YET = -1
_SAMPLE_BITS = 32


@dataclass(eq=False)
class _Job:
    bit: int
    order: NDArray[np.int32]
    place: int = 0  # How many samples it has been given this epoch.
    floor: int = 0  # It has had every sample before this position in `order`.
    batch_size: int = 1
    seen_until: int = 0  # The clock at its last batch.
    # By class, oldest first: the clock when each sample entered the window, and the sample, in one integer.
    offers: defaultdict[int, deque[int]] = field(default_factory=lambda: defaultdict(deque))
    scans: dict[tuple[int, int], Iterator[int]] = field(default_factory=dict)  # By partner and class.

    @property
    def left(self) -> int:
        return len(self.order) - self.place


class SharedOrder:
    """For the jobs of one dataset, whose samples are numbered from 0 to `size`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._jobs: dict[str, _Job] = {}
        # For each sample, a bit for each job: whether it is in the job's epoch, and is still to come.
        self._members: NDArray[np.unsignedinteger] = np.zeros(size, np.uint8)
        self._needs: NDArray[np.unsignedinteger] = np.zeros(size, np.uint8)
        self.clock = 0  # Counts the samples that have entered the window.
        self._window: deque[int] = deque(maxlen=LONGEST_WINDOW)
        self._chunks_left = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, name: str) -> bool:
        return name in self._jobs

    def begin(self, name: str, order: NDArray[np.int32]) -> None:
        """Start a job's epoch. Raises ValueError if the samples repeat or are out of range."""
        if len(order) and not 0 <= order.min() <= order.max() < self.size:
            raise ValueError(f"samples must be numbered from 0 to {self.size - 1:,}")
        chosen = np.zeros(self.size, bool)
        chosen[order] = True
        if np.count_nonzero(chosen) != len(order):
            raise ValueError("a sample occurs twice")
        last = self._jobs.get(name)
        job = self._jobs[name] = _Job(last.bit if last else self._free_bit(), order)
        self._assign(job.bit, chosen)
        # Not what it has just had at the end of its last epoch, or it would see that twice in a row.
        unseen = (last.seen_until if last else 0) << _SAMPLE_BITS
        self._offer_again(job, [entry for entry in self._window if entry >= unseen])

    def leave(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            self._assign(job.bit, np.zeros(self.size, bool))

    def take(self, name: str, count: int, window: int | None) -> list[int]:
        """The job's next samples. `window` is how many the pool holds on to; None, that it holds them all."""
        job = self._jobs[name]
        job.batch_size = max(job.batch_size, count)
        self._chunks_left = _CHUNKS_A_BATCH
        oldest = max(0, self.clock - min(window or 0, LONGEST_WINDOW)) << _SAMPLE_BITS
        needs, others = self._needs.data, [other for other in self._jobs.values() if other is not job]
        own = job.order[job.place : job.place + count]
        partners: dict[int, list[_Job]] = {}
        batch = []
        for sample, class_ in zip(own.tolist(), self._members[own].tolist(), strict=True):
            offers, chosen = job.offers[class_], _NOTHING_YET
            # The newest first, because it is the surest to be in the pool still when a worker gets to it.
            while window and offers and offers[-1] >= oldest and chosen < 0:
                offer = offers.pop() & 0xFFFFFFFF
                chosen = offer if needs[offer] & job.bit else _NOTHING_YET
            if chosen < 0:
                if class_ not in partners:
                    partners[class_] = _hungry(others, class_, oldest) if window else []
                chosen = self._fresh(job, sample, class_, partners[class_])
                self._enter_window(chosen, others)
            needs[chosen] ^= job.bit
            batch.append(chosen)
        job.place += len(batch)
        job.seen_until = self.clock
        return batch

    def _fresh(self, job: _Job, own: int, class_: int, partners: list[_Job]) -> int:
        for partner in partners:
            if (sample := next(self._scan(job, partner, class_), _NOTHING_YET)) >= 0:
                return sample
        if self._needs.data[own] & job.bit:
            return own
        # A class can run out early only if jobs have come or gone during the epoch.
        sample = next(self._scan(job, job, class_), _NOTHING_YET)
        return sample if sample >= 0 else next(self._scan(job, job, _ANY_CLASS))

    def _enter_window(self, sample: int, others: list[_Job]) -> None:
        entry, needs, class_ = (
            self.clock << _SAMPLE_BITS | sample,
            self._needs.data[sample],
            self._members.data[sample],
        )
        self.clock += 1
        self._window.append(entry)
        expired = self._window[0]
        for other in others:
            if needs & other.bit:
                offers = other.offers[class_]
                offers.append(entry)
                if offers[0] < expired:
                    offers.popleft()

    def _offer_again(self, job: _Job, entries: list[int]) -> None:
        job.offers.clear()
        needs, members = self._needs.data, self._members.data
        for entry in entries:
            if needs[sample := entry & 0xFFFFFFFF] & job.bit:
                job.offers[members[sample]].append(entry)

    def _scan(self, job: _Job, partner: _Job, class_: int) -> Iterator[int]:
        if (scan := job.scans.get((partner.bit, class_))) is None:
            scan = job.scans[partner.bit, class_] = self._search(job, partner, class_)
        return scan

    def _search(self, job: _Job, partner: _Job, class_: int) -> Iterator[int]:
        """The samples of a class that both jobs need, in the partner's order. Needs only ever shrink."""
        both, needs = job.bit | partner.bit, self._needs.data
        for start in range(partner.floor, len(partner.order), _CHUNK):
            while partner is not job and self._chunks_left <= 0:
                yield _NOTHING_YET
            self._chunks_left -= 1
            samples = partner.order[start : start + _CHUNK]
            needed_by = self._needs[samples]
            if start == partner.floor and not (needed_by & partner.bit).any():
                partner.floor += _CHUNK
            samples = samples[needed_by & both == both]
            if class_ != _ANY_CLASS:
                samples = samples[self._members[samples] == class_]
            yield from (sample for sample in samples.tolist() if needs[sample] & both == both)

    def _free_bit(self) -> int:
        used = sum(job.bit for job in self._jobs.values())
        bit = ~used & (used + 1)
        if bit.bit_length() > MOST_JOBS:
            raise ValueError(f"at most {MOST_JOBS} jobs can share the order of one dataset")
        if bit.bit_length() > 8 * self._needs.itemsize:
            wider = np.min_scalar_type(bit)
            self._members, self._needs = self._members.astype(wider), self._needs.astype(wider)
            for job in self._jobs.values():
                job.scans = {}  # They hold the old tables.
        return bit

    def _assign(self, bit: int, chosen: NDArray[np.bool_]) -> None:
        """Make these samples the epoch of the job with this bit."""
        mask = self._needs.dtype.type(bit)
        bits = chosen * mask
        reclassed = not np.array_equal(self._members & mask, bits)
        for table in (self._members, self._needs):
            table &= ~mask
            table |= bits
        for job in self._jobs.values():
            job.scans = {} if reclassed else {name: s for name, s in job.scans.items() if name[0] != bit}
            if reclassed:
                self._offer_again(job, sorted(entry for offers in job.offers.values() for entry in offers))


def _hungry(jobs: list[_Job], class_: int, oldest: int) -> list[_Job]:
    """Those with less than a batch of this class in the window. The nearest to its epoch's end is first."""
    hungry = []
    for job in jobs:
        if job.bit & class_ and job.left:
            offers = job.offers[class_]
            if len(offers) < job.batch_size or offers[-job.batch_size] < oldest:
                hungry.append(job)
    return sorted(hungry, key=lambda job: job.left / len(job.order))

"""Shared order: rearranging each job's epoch so that jobs read the same samples at about one time. Pure.

Samples that belong to the same set of jobs form a *class*. A job's own permutation decides the class of each
place in its epoch, and only the choice within the class is made here. So a neighbour that uses half of the
labels can't pull those labels to the front. For each place, the first of these that exists is taken:

1. a sample that another job has been given lately, and is therefore in the window;
2. a sample that is also needed by a job with little left for it in the window;
3. the next sample of the job's own permutation.

Nobody waits, and the time for a batch does not grow with the number of samples. Many jobs on unrelated
subsets make nearly as many classes as samples; then only some are shared, and the rest keep their places.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

MOST_JOBS = 64
LONGEST_WINDOW = 1 << 16  # Samples. A job that is further behind finds enough among the newer ones.

_CHUNK = 2048
_CHUNKS_A_BATCH = 24  # Bounds the search on others' behalf. A job's own gets another chunk for each sample.
_MOST_CLASSES = 2048  # That are shared, for each job. It has as many searches on others' behalf.
_STALLED_BATCHES = 16  # The others have gone on by this many of a job's batches, and a window, without it.
_SAME_SAMPLES = 0.9  # Epochs that overlap this much differ only by what `drop_last` leaves out.
_ANY_CLASS = -1
_NOTHING_YET = -1
_SAMPLE_BITS = 32


def is_dense_enough(count: int, size: int) -> bool:
    """Return whether an epoch is long enough to pay for tables that cover the whole dataset."""
    return size <= max(1 << 24, 64 * count)


@dataclass(eq=False)
class _Job:
    bit: int
    order: NDArray[np.int32]
    place: int = 0  # How many samples it has been given this epoch.
    floor: int = 0  # It has had every sample before this position in `order`.
    batch_size: int = 1
    seen_until: int = 0  # The clock at its last batch.
    # By class, oldest first: the clock when each sample entered the window, and the sample, in one integer.
    offers: dict[int, deque[int]] = field(default_factory=dict)
    scans: dict[tuple[int, int], Iterator[int]] = field(default_factory=dict)  # By partner and class.

    @property
    def left(self) -> int:
        return len(self.order) - self.place

    def offers_of(self, class_: int) -> deque[int] | None:
        """Return the window's samples of this class that the job needs. None if the class is not shared."""
        if (offers := self.offers.get(class_)) is None and len(self.offers) < _MOST_CLASSES:
            offers = self.offers[class_] = deque()
        return offers


class SharedOrder:
    """The orders of one dataset's jobs. Its samples are numbered from 0 to `size`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._jobs: dict[str, _Job] = {}
        # For each sample, a bit for each job: whether it is in the job's epoch, and is still to come.
        self._members: NDArray[np.unsignedinteger] = np.zeros(size, np.uint8)
        self._needs: NDArray[np.unsignedinteger] = np.zeros(size, np.uint8)
        self.clock = 0  # Counts the samples that have entered the window.
        self._window: deque[int] = deque(maxlen=LONGEST_WINDOW)
        self._chunks_left = self._own_chunks_left = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, name: str) -> bool:
        return name in self._jobs

    def begin(self, name: str, order: NDArray[np.int32], is_shard: bool = False) -> None:
        """Start a job's epoch. Raises ValueError if the samples repeat or are out of range.

        A shard is a part that is drawn at random for each epoch, and so favours no labels.
        """
        if len(order) and not 0 <= order.min() <= order.max() < self.size:
            raise ValueError(f"samples must be numbered from 0 to {self.size - 1:,}")
        chosen = np.zeros(self.size, bool)
        chosen[order] = True
        if np.count_nonzero(chosen) != len(order):
            raise ValueError("a sample occurs twice")
        last = self._jobs.get(name)
        job = self._jobs[name] = _Job(last.bit if last else self._free_bit(), order)
        if last:
            last.scans.clear()  # They refer to it, and its order is too large to wait for the collector.
            job.seen_until = last.seen_until
            if not is_shard:
                self._drop_window_if_biased(last, chosen)
        self._assign(job.bit, chosen)
        # Not what it has just had at the end of its last epoch, or it would see that twice in a row.
        unseen = job.seen_until << _SAMPLE_BITS
        self._offer_again(job, [entry for entry in self._window if entry >= unseen])

    def leave(self, name: str) -> None:
        if job := self._jobs.pop(name, None):
            job.scans.clear()
            chosen = np.zeros(self.size, bool)
            self._drop_window_if_biased(job, chosen)
            self._assign(job.bit, chosen)

    def take(self, name: str, count: int, window: int | None) -> list[int]:
        """Return the job's next samples. `window` is how many the pool holds on to, or None for all."""
        job = self._jobs[name]
        job.batch_size = max(job.batch_size, count)
        self._chunks_left, self._own_chunks_left = _CHUNKS_A_BATCH, _CHUNKS_A_BATCH + count
        oldest = max(0, self.clock - min(window or 0, LONGEST_WINDOW)) << _SAMPLE_BITS
        needs, others = self._needs.data, [other for other in self._jobs.values() if other is not job]
        own = job.order[job.place : job.place + count]
        partners: dict[int, list[_Job]] = {}
        batch = []
        for sample, class_ in zip(own.tolist(), self._members[own].tolist(), strict=True):
            offers, chosen = job.offers_of(class_), _NOTHING_YET
            # The newest first, because it is the surest to be in the pool still when a worker gets to it.
            while window and offers and offers[-1] >= oldest and chosen < 0:
                offer = offers.pop() & 0xFFFFFFFF
                chosen = offer if needs[offer] & job.bit else _NOTHING_YET
            if chosen < 0:
                if class_ not in partners:
                    is_shared = window and offers is not None
                    partners[class_] = _short_of_offers(others, class_, oldest) if is_shared else []
                chosen = self._fresh(job, sample, class_, partners[class_])
                self._enter_window(chosen, others)
            needs[chosen] ^= job.bit
            batch.append(chosen)
        if job.floor >= job.place and batch == own.tolist():
            job.floor = max(job.floor, job.place + len(batch))
        job.place += len(batch)
        job.seen_until = self.clock
        return batch

    def _fresh(self, job: _Job, own: int, class_: int, partners: list[_Job]) -> int:
        for partner in partners:
            if len(job.scans) >= _MOST_CLASSES and (partner.bit, class_) not in job.scans:
                continue
            if (sample := next(self._scan(job, partner, class_), _NOTHING_YET)) >= 0:
                return sample
        if self._needs.data[own] & job.bit:
            return own
        # A class may be too rare to find in time, or have run out because jobs came or went mid-epoch.
        sample = next(self._scan(job, job, class_), _NOTHING_YET) if class_ in job.offers else _NOTHING_YET
        return sample if sample >= 0 else next(self._scan(job, job, _ANY_CLASS))

    def _enter_window(self, sample: int, others: list[_Job]) -> None:
        entry = self.clock << _SAMPLE_BITS | sample
        needs, class_ = self._needs.data[sample], self._members.data[sample]
        self.clock += 1
        self._window.append(entry)
        expired = self._window[0]
        for other in others:
            if needs & other.bit and (offers := other.offers_of(class_)) is not None:
                offers.append(entry)
                if offers[0] < expired:
                    offers.popleft()

    def _offer_again(self, job: _Job, entries: list[int]) -> None:
        job.offers.clear()
        needs, members = self._needs.data, self._members.data
        for entry in entries:
            sample = entry & 0xFFFFFFFF
            if needs[sample] & job.bit and (offers := job.offers_of(members[sample])) is not None:
                offers.append(entry)

    def _scan(self, job: _Job, partner: _Job, class_: int) -> Iterator[int]:
        if (scan := job.scans.get((partner.bit, class_))) is None:
            scan = job.scans[partner.bit, class_] = self._search(job, partner, class_)
        return scan

    def _search(self, job: _Job, partner: _Job, class_: int) -> Iterator[int]:
        """Yield the samples of a class that both jobs need, in the partner's order. Needs only shrink."""
        both, needs = job.bit | partner.bit, self._needs.data
        start = 0
        while (start := max(start, partner.floor)) < len(partner.order):
            if class_ != _ANY_CLASS and not self._may_search(partner is job):
                yield _NOTHING_YET
                continue
            for sample in self._search_chunk(partner, start, both, class_):
                if needs[sample] & both == both:
                    yield sample
            start += _CHUNK

    def _may_search(self, own: bool) -> bool:
        self._own_chunks_left -= own
        self._chunks_left -= not own
        return (self._own_chunks_left if own else self._chunks_left) >= 0

    def _search_chunk(self, partner: _Job, start: int, both: int, class_: int) -> list[int]:
        samples = partner.order[start : start + _CHUNK]
        needed_by = self._needs[samples]
        if start == partner.floor and not (needed_by & partner.bit).any():
            partner.floor += _CHUNK
        samples = samples[needed_by & both == both]
        if class_ != _ANY_CLASS:
            samples = samples[self._members[samples] == class_]
        found: list[int] = samples.tolist()
        return found

    def _drop_window_if_biased(self, job: _Job, chosen: NDArray[np.bool_]) -> None:
        """Empty the window if a job's samples stop being a class, or its labels would come all in a row."""
        if np.count_nonzero(self._members) == len(job.order):
            return
        stay = np.count_nonzero(chosen[job.order])
        if stay < _SAME_SAMPLES * max(len(job.order), int(np.count_nonzero(chosen))):
            self._window.clear()
            for other in self._jobs.values():
                other.offers.clear()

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
        expired = self._window[0] if self._window else 0
        for job in self._jobs.values():
            job.scans = {} if reclassed else {name: s for name, s in job.scans.items() if name[0] != bit}
            if reclassed:
                entries = (entry for offers in job.offers.values() for entry in offers if entry >= expired)
                self._offer_again(job, sorted(entries))


def _short_of_offers(jobs: list[_Job], class_: int, oldest: int) -> list[_Job]:
    """Return the jobs with less than a batch of this class in the window, the nearest to its end first."""
    short = []
    for job in jobs:
        # Following one that has stalled would give every epoch the same order.
        moving = job.seen_until + _STALLED_BATCHES * job.batch_size >= oldest >> _SAMPLE_BITS
        offers = job.offers_of(class_) if job.bit & class_ and job.left and moving else None
        if offers is not None and (len(offers) < job.batch_size or offers[-job.batch_size] < oldest):
            short.append(job)
    return sorted(short, key=lambda job: job.left / len(job.order))

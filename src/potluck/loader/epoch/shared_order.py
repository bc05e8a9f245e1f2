"""The job's side of shared order. The server only proposes: the job checks that it gets each sample once."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler

from potluck.client.job import Job
from potluck.context.counters import Counters
from potluck.loader.config.requirements import process_group
from potluck.loader.epoch.numbering import Numbers, SampleNumbering
from potluck.protocol import messages as m
from potluck.server.order import is_dense_enough

_FEWEST_A_REQUEST = 8
_STRIDE = 2048  # Of the search for samples that are still to come.
_MOST_SENDS = 8  # Of an epoch's order, which is sent again whenever the server has lost track.


def sampler_of(index_sampler: Any) -> Any:
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


def why_not_shareable(index_sampler: Any, batched: bool) -> str | None:
    """Return why the epoch's order must stay as the sampler gives it, if it must."""
    sampler = sampler_of(index_sampler)
    if batched != (type(index_sampler) is BatchSampler):
        return "the batches are not made by torch's BatchSampler"
    if type(sampler) not in (RandomSampler, SubsetRandomSampler, DistributedSampler):
        return f"{type(sampler).__name__} is not a plain shuffle"
    if getattr(sampler, "replacement", False) or not getattr(sampler, "shuffle", True):
        return "the sampler does not shuffle, or draws with replacement"
    if getattr(sampler, "num_replicas", 1) < _world_size():
        return "several ranks may have to see the same batches"
    return None


def _world_size() -> int:
    if ranks := process_group():
        return ranks[0]
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1


class SharedEpoch:
    """The index sampler's samples, in batches of the same sizes, in an order agreed with the other jobs."""

    def __init__(
        self,
        indices: Iterator[Any],
        batch_size: int | None,
        samples: SampleNumbering,
        job: Job,
        counters: Counters,
    ) -> None:
        self._source, self._batch_size, self._samples = indices, batch_size, samples
        self._job, self._epoch = job, job.epochs
        self._counters = counters
        self._sent = False  # Whether the server's list of the remaining samples is right.
        self._sends, self._joins = 0, job.joins
        self.is_rearranging = False  # Known from the first batch on.

    def __iter__(self) -> Iterator[Any]:
        chunks = self._chunks()
        if self._batch_size is None:
            return itertools.chain.from_iterable(chunks)
        size = self._batch_size
        return (chunk[start : start + size] for chunk in chunks for start in range(0, len(chunk), size))

    def _chunks(self) -> Iterator[list[Any]]:
        source = self._source if self._batch_size is None else itertools.chain.from_iterable(self._source)
        items = list(source)
        size = self._batch_size or 1
        size *= -(-_FEWEST_A_REQUEST // size)
        # The dataset gets the sampler's own objects, but a list of plain integers is ten times the size.
        is_plain = set(map(type, items)) == {int}
        numbers = _as_integers(items, is_plain)
        remaining = self._remaining_of(numbers) if numbers is not None and size <= m.MOST_PROPOSED else None
        if numbers is None or remaining is None:
            yield from (items[done : done + size] for done in range(0, len(items), size))
            return
        indices = numbers if is_plain else np.fromiter(items, object, len(items))
        del items, numbers
        self.is_rearranging, shuffler = True, np.random.default_rng()
        for done in range(0, len(indices), size):
            positions = self._next_positions(remaining, min(size, len(indices) - done))
            moved = int(np.count_nonzero((positions < done) | (positions >= done + size)))
            self._counters.reordered += moved
            # Workers that go through the same samples in the same order would only wait for each other.
            yield indices[shuffler.permutation(positions) if moved else np.sort(positions)].tolist()

    def _remaining_of(self, indices: Numbers) -> "_Remaining | None":
        """Number the epoch's samples. Return None unless each index is of another sample."""
        if self._samples.size > m.MOST_SAMPLES or not is_dense_enough(len(indices), self._samples.size):
            return None
        if (numbers := self._samples.numbers(indices)) is None:
            return None
        remaining = _Remaining(numbers, self._samples.size)
        return remaining if remaining.is_distinct() else None

    def _next_positions(self, remaining: "_Remaining", count: int) -> Numbers:
        # The server knows one epoch for each job. An earlier iterator, if still in use, keeps its order.
        asking = self._job.epochs == self._epoch and self._job.is_responsive()
        if self._joins != self._job.joins:  # A new server knows nothing of it.
            self._sent, self._sends, self._joins = False, 0, self._job.joins
        if asking and not self._sent and self._sends < _MOST_SENDS:
            self._job.send_order(remaining.numbers().data, self._samples.size)
            self._sent, self._sends = True, self._sends + 1
        proposal = self._job.next_samples(count) if asking and self._sent else b""
        positions = remaining.take(np.frombuffer(proposal, np.int32)) if len(proposal) == 4 * count else None
        if positions is not None:
            return positions
        self._sent = False
        return remaining.take_own(count)


def _as_integers(items: list[Any], is_plain: bool) -> Numbers | None:
    try:
        array = np.fromiter(items, np.int64, len(items)) if is_plain else np.array(items)
    except (OverflowError, TypeError, ValueError):
        return None
    return array.astype(np.int64, copy=False) if array.ndim == 1 and array.dtype.kind in "iu" else None


class _Remaining:
    """The epoch's samples that are still to come."""

    def __init__(self, numbers: Numbers, size: int) -> None:
        self._order = numbers.astype(np.int32)
        self._position_of = np.full(size, -1, np.int32)  # -1 for samples that are done, or not in the epoch.
        self._position_of[self._order] = np.arange(len(numbers), dtype=np.int32)
        self._cursor, self._has_taken = 0, False

    def is_distinct(self) -> bool:
        return int(np.count_nonzero(self._position_of >= 0)) == len(self._order)

    def numbers(self) -> NDArray[np.int32]:
        return self._order[self._position_of[self._order] >= 0] if self._has_taken else self._order

    def take(self, numbers: NDArray[np.int32]) -> Numbers | None:
        """Take these samples and return their positions in the sampler's order, if all are still to come."""
        is_valid = numbers.min() >= 0 and numbers.max() < len(self._position_of)
        if not is_valid or len(set(numbers.tolist())) != len(numbers):
            return None
        if (positions := self._position_of[numbers]).min() < 0:
            return None
        self._position_of[numbers], self._has_taken = -1, True
        return np.asarray(positions, np.int64)

    def take_own(self, count: int) -> Numbers:
        positions: list[int] = []
        self._has_taken = True
        while len(positions) < count:
            wanted = count - len(positions)
            found = self._position_of[self._order[self._cursor : self._cursor + wanted + _STRIDE]]
            found = found[found >= 0][:wanted]
            self._position_of[self._order[found]] = -1
            self._cursor = int(found[-1]) + 1 if len(found) else self._cursor + wanted + _STRIDE
            positions += found.tolist()
        return np.array(positions)

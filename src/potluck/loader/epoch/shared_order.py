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
_MOST_SENDINGS = 8  # Of an epoch's order, which is sent again whenever the server has lost track.


def sampler_of(index_sampler: Any) -> Any:
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


def objection(index_sampler: Any, batched: bool) -> str | None:
    """Why the epoch's order must stay as the sampler gives it."""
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
    typed = os.environ.get("WORLD_SIZE", "")
    return int(typed) if typed.isdecimal() else 1


class SharedEpoch:
    """Yields what the index sampler would, in an order agreed with the other jobs."""

    def __init__(
        self,
        indices: Iterator[Any],
        batch_size: int | None,
        samples: SampleNumbering,
        job: Job,
        counters: Counters,
    ) -> None:
        self._source = indices
        self._batch_size = batch_size
        self._samples = samples
        self._job, self._epoch = job, job.epochs
        self._counters = counters
        self._sent = False  # Whether the server's picture of what is left is right.
        self._sendings, self._joins = 0, job.joins
        self.is_rearranging = False  # Known from the first batch on.

    def __iter__(self) -> Iterator[Any]:
        chunks = self._chunks()
        if self._batch_size is None:
            return itertools.chain.from_iterable(chunks)
        size = self._batch_size
        return (chunk[start : start + size] for chunk in chunks for start in range(0, len(chunk), size))

    def _chunks(self) -> Iterator[list[Any]]:
        items = list(
            self._source if self._batch_size is None else itertools.chain.from_iterable(self._source)
        )
        size = self._batch_size or 1
        size *= -(-_FEWEST_A_REQUEST // size)
        ledger = self._ledger_of(items) if size <= m.MOST_PROPOSED else None
        if ledger is None:
            yield from (items[done : done + size] for done in range(0, len(items), size))
            return
        # The dataset gets the sampler's own objects, but a list of plain integers is ten times the size.
        plain = set(map(type, items)) == {int}
        indices = np.fromiter(items, np.int64 if plain else object, len(items))
        del items
        self.is_rearranging = True
        for done in range(0, len(indices), size):
            places = self._next_places(ledger, min(size, len(indices) - done))
            moved = int(np.count_nonzero((places < done) | (places >= done + size)))
            self._counters.reordered += moved
            # Workers that go through the same samples in the same order would only wait for each other.
            yield indices[ledger.shuffled(places) if moved else np.sort(places)].tolist()

    def _ledger_of(self, items: list[Any]) -> "_Ledger | None":
        """None unless the indices are integers, and each stands for a different sample."""
        if self._samples.size > m.MOST_SAMPLES or not is_dense_enough(len(items), self._samples.size):
            return None
        try:
            indices = np.array(items)
        except (TypeError, ValueError):
            return None
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            return None
        if (numbers := self._samples.numbers(indices.astype(np.int64, copy=False))) is None:
            return None
        ledger = _Ledger(numbers, self._samples.size)
        return ledger if ledger.is_distinct() else None

    def _next_places(self, ledger: "_Ledger", count: int) -> Numbers:
        # The server knows one epoch for each job. An earlier iterator, if still in use, keeps its order.
        asking = self._job.epochs == self._epoch and self._job.is_responsive()
        if self._joins != self._job.joins:  # A new server knows nothing of it.
            self._sent, self._sendings, self._joins = False, 0, self._job.joins
        if asking and not self._sent and self._sendings < _MOST_SENDINGS:
            self._job.send_order(ledger.remaining().data, self._samples.size)
            self._sent, self._sendings = True, self._sendings + 1
        proposal = self._job.next_samples(count) if asking and self._sent else b""
        if (
            len(proposal) == 4 * count
            and (places := ledger.take(np.frombuffer(proposal, np.int32))) is not None
        ):
            return places
        self._sent = False
        return ledger.take_own(count)


class _Ledger:
    """Which of the epoch's samples are still to come."""

    def __init__(self, numbers: Numbers, size: int) -> None:
        self._order = numbers.astype(np.int32)
        self._place_of = np.full(size, -1, np.int32)  # -1 for samples that are done, or not in the epoch.
        self._place_of[self._order] = np.arange(len(numbers), dtype=np.int32)
        self._cursor = 0
        self._shuffler = np.random.default_rng()

    def is_distinct(self) -> bool:
        return int(np.count_nonzero(self._place_of >= 0)) == len(self._order)

    def remaining(self) -> NDArray[np.int32]:
        return self._order[self._place_of[self._order] >= 0]

    def take(self, numbers: NDArray[np.int32]) -> Numbers | None:
        """Their places in the sampler's order. None, with nothing taken, unless all are still to come."""
        if len(set(numbers.tolist())) != len(numbers):
            return None
        if (
            numbers.min() < 0
            or numbers.max() >= len(self._place_of)
            or (places := self._place_of[numbers]).min() < 0
        ):
            return None
        self._place_of[numbers] = -1
        return np.asarray(places, np.int64)

    def take_own(self, count: int) -> Numbers:
        places: list[int] = []
        while len(places) < count:
            wanted = count - len(places)
            found = self._place_of[self._order[self._cursor : self._cursor + wanted + _STRIDE]]
            found = found[found >= 0][:wanted]
            self._place_of[self._order[found]] = -1
            self._cursor = int(found[-1]) + 1 if len(found) else self._cursor + wanted + _STRIDE
            places += found.tolist()
        return np.array(places)

    def shuffled(self, places: Numbers) -> Numbers:
        return self._shuffler.permutation(places)

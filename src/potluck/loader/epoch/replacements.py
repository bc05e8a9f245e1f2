"""The indices that may replace a sample that fails. They are always the sampler's own.

Any other index could belong to another rank, or to the validation split.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash
from torch.utils import data

from potluck.loader.epoch.shared_order import sampler_of

_OFFERED = 128  # More than may fail before the loader stops.
_REMEMBERED = 4096


class Replacements(NamedTuple):
    """The indices that one task may use in place of samples that fail."""

    indices: Sequence[Any]
    seed: int
    batch_first: bool  # A batch sampler of the user's may group samples by size, so they'd not collate.

    def candidates(self, position: int, batch: list[Any]) -> Iterator[Any]:
        seed = xxhash.xxh3_64_intdigest(b"%d" % position, self.seed)
        parts = (batch, self.indices) if self.batch_first else (self.indices, batch)
        return itertools.chain.from_iterable(_some(part, seed) for part in parts)


class ReplacementIndices(Iterator[Any]):
    """An iterator over one epoch's `tasks` that also collects indices for their `Replacements`."""

    def __init__(self, tasks: Iterator[Any], index_sampler: Any, batched: bool, salt: object) -> None:
        self._tasks, self._batched = tasks, batched
        self._salt = xxhash.xxh3_64_intdigest(repr(salt).encode())
        self._batch_first = batched and type(index_sampler) is not data.BatchSampler
        self._sampler = None if self._batch_first else sampler_of(index_sampler)
        self._all: Sequence[Any] | None = None
        self._recent: list[Any] = []
        self._ahead: deque[Any] = deque()
        self._started = False

    def __next__(self) -> Any:
        if not self._started:
            self._started, self._all = True, _population(self._sampler)
            with contextlib.suppress(StopIteration):  # Or a first batch would have nothing to fall back on.
                while self._all is None and max(len(self._recent), len(self._ahead)) < _OFFERED:
                    self._ahead.append(self._read())
        return self._ahead.popleft() if self._ahead else self._read()

    def for_task(self, number: int) -> Replacements:
        seed = xxhash.xxh3_64_intdigest(b"%d" % number, self._salt)
        known = self._recent if self._all is None else self._all
        offered = known if type(known) is range else list(_some(known, seed))
        return Replacements(offered, seed, self._batch_first)

    def _read(self) -> Any:
        task = next(self._tasks)
        if self._batched and not hasattr(task, "__len__"):
            task = list(task)
        if self._all is None:
            self._recent.extend(task if self._batched else [task])
            del self._recent[:-_REMEMBERED]
        return task


def _population(sampler: Any) -> Sequence[Any] | None:
    """Return all of the epoch's indices, if they can be had without a side effect."""
    kind = type(sampler)
    if kind is data.RandomSampler and (sampler.replacement or len(sampler) < len(sampler.data_source)):
        return None
    if kind in (data.RandomSampler, data.SequentialSampler):
        return range(len(sampler.data_source))
    if kind is data.SubsetRandomSampler:
        return sampler.indices  # type: ignore[no-any-return]
    if kind is data.DistributedSampler:
        return list(sampler)
    return sampler if kind in (list, range) else None


def _some(items: Sequence[Any], seed: int) -> Iterator[Any]:
    """Yield different items, spread over the whole sequence."""
    count = len(items)
    stride = (seed >> 32) % max(count, 1) + 1
    while math.gcd(stride, count or 1) != 1:
        stride += 1
    return (items[(seed + step * stride) % count] for step in range(min(count, _OFFERED)))

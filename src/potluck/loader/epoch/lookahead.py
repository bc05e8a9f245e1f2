"""Reading a sampler so that it makes no difference how far ahead a tuned loader is.

Otherwise a sampler that draws as it goes would take turns at a generator with the training step, and the
turns would depend on the prefetch depth.
"""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data

from potluck.loader.config.limits import MOST_DEPTH
from potluck.loader.epoch.seeding import generators_restored, seed_torch
from potluck.loader.epoch.shared_order import sampler_of

_DRAW_AT_ONCE = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    list,
    range,
)


def is_torchs(sampler: object) -> bool:
    """Return whether the sampler is of a known class, which makes its global draws before its first index."""
    return type(sampler) in _DRAW_AT_ONCE


class Lookahead(Iterator[Any]):
    """An iterator over one epoch's `indices` whose random draws don't depend on when it is read."""

    def __init__(self, indices: Iterator[Any], index_sampler: Any, epoch: int) -> None:
        sampler = sampler_of(index_sampler)
        self._indices = indices if type(sampler) in _DRAW_AT_ONCE else _OwnDraws(indices, epoch)
        # With the script's generator it draws up to its very end, so it is read at a fixed distance ahead.
        self._fixed = type(sampler) is data.RandomSampler and sampler.generator is not None
        self._read = deque(itertools.islice(indices, MOST_DEPTH if self._fixed else 0))

    def __next__(self) -> Any:
        return self._read.popleft() if self._read else next(self._indices)

    def note_delivery(self) -> None:
        if self._fixed:
            self._read.extend(itertools.islice(self._indices, 1))


class _OwnDraws(Iterator[Any]):
    """Reads a sampler with private seeds. Only the first read, where most shuffle, uses the script's."""

    def __init__(self, indices: Iterator[Any], epoch: int) -> None:
        self._indices, self._epoch = indices, epoch
        self._salts: tuple[object, ...] = ()
        self._reads = 0

    def __next__(self) -> Any:
        if not self._salts:
            first = next(self._indices)
            # One for each generator, so that ranks which agree on the state of one still agree on its draws.
            with generators_restored():
                self._salts = int(torch.randint(1 << 62, (), device="cpu")), random.random(), np.random.rand()
            return first
        self._reads += 1
        names = (repr((salt, self._epoch, self._reads)).encode() for salt in self._salts)
        for_torch, for_random, for_numpy = map(xxhash.xxh32_intdigest, names)
        with generators_restored():
            seed_torch(for_torch)
            random.seed(for_random)
            np.random.seed(for_numpy)
            return next(self._indices)

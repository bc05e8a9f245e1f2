"""Seeds for each sample, so that its augmentation depends neither on the worker nor on other jobs."""

import contextlib
import operator
import random
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from potluck.loader.state.saved import Occurrences

_PAIR = struct.Struct("<QQ")
_BATCH = (1 << 64) - 1  # In place of an occurrence.
_LONGEST_TABLE = 1 << 27


class Seeds(NamedTuple):
    """The seeds of one task."""

    samples: list[int]
    batch: int  # For a batched `__getitems__`; and, with its last bit flipped, for `collate_fn`.
    common: bool = False  # Whether they are common to the jobs of a `share="all"` group.
    digested: Mapping[int, int] = {}  # By position in the batch, samples whose digest goes to the server.


class Seeder:
    """Makes one epoch's seeds, from each sample's id and how often that sample has occurred."""

    def __init__(self, salt: tuple[int, ...], size: int) -> None:
        self._salt = xxhash.xxh3_64_intdigest(repr(salt).encode())
        self._batches = 0
        # How often each sample has occurred. A dict of millions is large, and so is a table of billions.
        self._table = np.zeros(size if size <= _LONGEST_TABLE else 0, np.uint32).data
        self._others: Counter[int] = Counter()

    def seeds(self, ids: list[int]) -> Seeds:
        self._batches += 1
        samples = [self._seed(sample, self._occurrence(sample)) for sample in ids]
        return Seeds(samples, self._seed(self._batches, _BATCH))

    def occurrences(self, without: list[int]) -> Occurrences:
        table, others = np.array(self._table), self._others.copy()
        for sample in without:
            (table if sample < len(table) else others)[sample] -= 1
        return Occurrences(table.tobytes(), dict(others))

    def resume(self, batches: int, saved: Occurrences | None) -> None:
        self._batches = batches
        if saved and len(saved.table) == self._table.nbytes:
            self._table = np.frombuffer(saved.table, np.uint32).copy().data
            self._others = Counter(saved.others)

    def _occurrence(self, sample: int) -> int:
        counts = self._table if sample < len(self._table) else self._others
        counts[sample] += 1
        return counts[sample] - 1

    def _seed(self, sample: int, occurrence: int) -> int:
        return xxhash.xxh3_64_intdigest(_PAIR.pack(sample, occurrence), self._salt) >> 1


def index_id(index: Any) -> int:
    """Return a number for an index of any kind, the same in every process."""
    simple = index if type(index) is int else plain(index)
    if type(simple) is int and 0 <= simple < 1 << 63:
        return simple
    return xxhash.xxh3_64_intdigest(ascii(simple).encode())


def plain(index: Any) -> Any:
    """Return an index as plain Python values. Other objects all give None, and so share one id."""
    if isinstance(index, torch.Tensor | np.ndarray | np.generic):
        return index.tolist()
    if isinstance(index, list | tuple):
        return [plain(item) for item in index]
    if hasattr(index, "__index__"):
        return operator.index(index)
    return index if isinstance(index, str | bytes | float) else None


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` seeds every device, at 20 times the cost.


def seed_all(seed: int) -> None:
    seed_torch(seed)
    random.seed(seed)
    np.random.seed((seed >> 31) ^ (seed & 1))  # torch takes the low 32 bits; NumPy's stream must differ.


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Restore the global generators afterwards, so that the samples' seeds don't reach the training step."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])

"""Numbering a dataset's samples in a way that other jobs are likely to share.

`Subset` and `ConcatDataset` are unwrapped to their bases. A base that lists its files is numbered by their
sorted paths, and any other by its own indices. This is only a hint: it can't change any data.
"""

import bisect
import os
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset

from potluck.pipeline.subsets import is_concatenation, is_subset, walk

Numbers = NDArray[np.int64]

_LONGEST = 1 << 60  # An endless dataset may claim any length, and messages can't carry more.
_MOST_READ = 1 << 14  # Of a longer list of files only a sample is read, or the first batch would wait.
_SAMPLED = 1 << 10


class _Base:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.size = _size(dataset)
        lists = [items for items in getattr(dataset, "__dict__", {}).values() if type(items) in (list, tuple)]
        files: Any = max(
            (items for items in lists if items and _is_file(items[0])),
            key=lambda items: (len(items) == self.size, len(items)),
            default=[],
        )
        self._files = files if len(files) == self.size else []
        is_long = len(files) > _MOST_READ
        paths = _paths([*_spread(files, _SAMPLED), files[-1]] if is_long else files)
        self._seems_sorted = is_long and paths == sorted(paths)
        # The name must be the same for any order of the files.
        if is_long:
            shared = os.path.commonprefix(paths)  # noqa: RUF071 (`commonpath` raises for odd items)
            self.paths = _digest([_real(os.path.dirname(shared)), len(files)])
        else:
            self.paths = _digest([_real(min(paths)), _real(max(paths))]) if paths else ""
        self._ranks: Numbers | None = None

    def some_files(self, most: int) -> list[str]:
        return _paths(_spread(self._files, most))

    def numbers(self, indices: Numbers) -> Numbers:
        if self._files and self._ranks is None and not self._seems_sorted:
            paths = _paths(self._files)
            self._ranks = np.empty(len(paths), np.int64)
            self._ranks[sorted(range(len(paths)), key=paths.__getitem__)] = np.arange(len(paths))
        return indices if self._ranks is None else self._ranks[indices]


class SampleNumbering:
    """The map from a dataset's indices to sample numbers. `hint` names the dataset to the server."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        bases = [part for part in walk(dataset) if not (is_subset(part) or is_concatenation(part))]
        self._bases = {id(base): _Base(base) for base in reversed(bases)}
        # Two objects for the same files are one base. Without paths, there is no telling.
        names = {
            n: (base.paths, base.size, 0 if base.paths else position)
            for position, (n, base) in enumerate(self._bases.items())
        }
        starts, self.size = {}, 0
        for name in sorted(set(names.values())):
            starts[name], self.size = self.size, self.size + name[1]
        self._starts = {n: starts[name] for n, name in names.items()}
        self.length = self._bases[id(dataset)].size if id(dataset) in self._bases else _size(dataset)
        known = [paths for paths, _, _ in starts if paths]
        self.hint = f"{self.size}:{known[0] if len(known) == 1 else _digest(known) if known else ''}"

    def some_files(self, most: int) -> list[str]:
        """Return some paths, spread over the files that the dataset's bases list."""
        each = max(1, most // max(1, len(self._bases)))
        return [path for base in self._bases.values() for path in base.some_files(each)][:most]

    def numbers(self, indices: Numbers) -> Numbers | None:
        """Return the samples' numbers, or None if the indices or the dataset's parts are not as expected."""
        try:
            numbers = self._unwrap(self._dataset, indices)
        except Exception:  # A subset's indices may be any object. The fetch meets the fault, and raises it.
            return None
        return numbers if not len(numbers) or 0 <= numbers.min() <= numbers.max() < self.size else None

    def numbers_of_ids(self, ids: list[int]) -> list[int] | None:
        """Return `numbers` for a task's `index_id`s, which are indices only if they are below the length."""
        numbers = self.numbers(np.array(ids, np.int64)) if ids and max(ids) < self.length else None
        return None if numbers is None else numbers.tolist()

    def _unwrap(self, dataset: Any, indices: Numbers) -> Numbers:
        if not len(indices):
            return indices
        if is_subset(dataset):
            return self._unwrap(dataset.dataset, _picked(dataset.indices, indices).reshape(len(indices)))
        if not is_concatenation(dataset):
            return self._starts[id(dataset)] + self._bases[id(dataset)].numbers(indices)
        # Only the parts that occur, since there may be thousands and this runs for every batch.
        by_index, numbers, done = np.argsort(indices), np.empty(len(indices), np.int64), 0
        ascending, ends = indices[by_index], dataset.cumulative_sizes
        while done < len(indices):
            part = bisect.bisect_right(ends, int(ascending[done]))
            until = int(np.searchsorted(ascending, ends[part]))
            inside = ascending[done:until] - (ends[part - 1] if part else 0)
            numbers[by_index[done:until]], done = self._unwrap(dataset.datasets[part], inside), until
        return numbers


def _spread(files: Any, most: int) -> Any:
    return files[:: len(files) // most + 1]


def _picked(items: Any, which: Numbers) -> Numbers:
    picked = items[which] if isinstance(items, np.ndarray | Tensor) else [items[i] for i in which.tolist()]
    return np.asarray(picked, np.int64)


def length_of(items: Any) -> int | None:
    try:
        return len(items)
    except Exception:  # Streams need no working length, nor do samplers, or datasets that have their own.
        return None


def _size(dataset: Any) -> int:
    return 0 if isinstance(dataset, IterableDataset) else min(length_of(dataset) or 0, _LONGEST)


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _real(path: str) -> str:
    try:
        return os.path.realpath(path)
    except (OSError, ValueError):  # Only the list's first item is known to be a path.
        return path


def _path(item: Any) -> Any:
    """Return a list item's path. Datasets list paths or, like `ImageFolder`, pairs of a path and a label."""
    return item[0] if type(item) in (list, tuple) and item else item


def _paths(files: Any) -> list[str]:
    return [str(path) if isinstance(path := _path(item), str | PurePath) else "" for item in files]


def _is_file(item: object) -> bool:
    return isinstance(path := _path(item), str | PurePath) and os.path.isfile(path)

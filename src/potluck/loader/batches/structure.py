"""Measuring and copying batches of any structure."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 8
_CONTENTS = (torch.Tensor, np.ndarray, str, bytes, bytearray)


def size_of(batch: Any) -> int:
    """Return the bytes of a batch's arrays and strings."""
    return sum(map(_size, _contents(batch, {})))


def pinned_size_of(batch: Any) -> int:
    """Return the page-locked memory that a batch takes: torch rounds each tensor up to a power of two."""
    sizes = (_size(item) for item in _contents(batch, {}) if isinstance(item, torch.Tensor))
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def in_new_containers(batch: Any) -> Any:
    """Copy a batch but not its arrays and strings, so that taking the copy apart leaves the batch whole."""
    return copy.deepcopy(batch, {id(item): item for item in _contents(batch, {})})


def parts_of(batch: Any) -> list[Any]:
    """Return what a mapping, a list or a tuple holds, and nothing for any other value."""
    if isinstance(batch, Mapping):
        return [part for _, part in batch.items()]  # As torch does. A field may hide the method `values`.
    return list(batch) if isinstance(batch, list | tuple) else []


def _contents(batch: Any, seen: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    """Yield the arrays and strings. Objects may refer to each other, so each is entered only once."""
    if isinstance(batch, _CONTENTS):
        yield batch
    elif depth < _DEEPEST and id(batch) not in seen:
        if not isinstance(batch, Mapping | list | tuple):
            if isinstance(batch, type) or not hasattr(batch, "__dict__"):
                return
            seen[id(batch)] = batch
            batch = batch.__dict__
        for part in parts_of(batch):
            yield from _contents(part, seen, depth + 1)


def _size(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        return item.nbytes if item.layout == torch.strided and not item.is_nested else 0
    return item.nbytes if isinstance(item, np.ndarray) else len(item)

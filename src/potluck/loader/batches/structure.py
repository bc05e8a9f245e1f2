"""Looking into batches of any structure."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 8
_CONTENTS = (torch.Tensor, np.ndarray, str, bytes, bytearray)


def size_of(batch: Any) -> int:
    """The bytes of its arrays and strings."""
    return sum(map(_size, _contents(batch)))


def pinned_size_of(batch: Any) -> int:
    """The page-locked memory that its tensors take: torch rounds each block up to a power of two."""
    sizes = (_size(item) for item in _contents(batch) if isinstance(item, torch.Tensor))
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def in_new_containers(batch: Any) -> Any:
    """A copy that shares the batch's arrays and strings, and can be taken apart without changing it."""
    return copy.deepcopy(batch, {id(item): item for item in _contents(batch)})


def _contents(batch: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(batch, _CONTENTS):
        yield batch
    elif depth < _DEEPEST:
        for part in _parts(batch):
            yield from _contents(part, depth + 1)


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, list | tuple):
        return list(batch)
    return [] if isinstance(batch, type) else list(getattr(batch, "__dict__", {}).values())


def _size(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        return item.nbytes if item.layout == torch.strided and not item.is_nested else 0
    return item.nbytes if isinstance(item, np.ndarray) else len(item)

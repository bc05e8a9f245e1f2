"""Looking into batches of any structure."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 8


def size_of(batch: Any, depth: int = 0) -> int:
    """The bytes of its arrays and strings."""
    if isinstance(batch, torch.Tensor):
        return (batch.nbytes if batch.layout == torch.strided else 0) if not batch.is_nested else 0
    if isinstance(batch, np.ndarray):
        return batch.nbytes
    if isinstance(batch, str | bytes | bytearray):
        return len(batch)
    return sum(size_of(part, depth + 1) for part in _parts(batch)) if depth < _DEEPEST else 0


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, list | tuple):
        return list(batch)
    return [] if isinstance(batch, type) else list(getattr(batch, "__dict__", {}).values())


def moved(batch: Any, device: torch.device | None) -> Any:
    """In new containers, so that a step which takes them apart can be given the batch again."""
    if isinstance(batch, torch.Tensor):
        return batch if device is None else batch.to(device, non_blocking=True)
    if isinstance(batch, MutableMapping):
        twin = copy.copy(batch)
        twin.update({key: moved(value, device) for key, value in batch.items()})
        return twin
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(moved(part, device) for part in batch))
    if type(batch) in (list, tuple):
        return type(batch)(moved(part, device) for part in batch)
    if device is not None and callable(getattr(batch, "to", None)):
        return copy.copy(batch).to(device)
    return batch

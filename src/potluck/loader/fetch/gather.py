"""Gathering a whole batch from a `TensorDataset` at once, where no user code would run in between.

Anything unusual, a bad index included, is left to the per-sample path, which raises what torch raises.
"""

import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from potluck.context.originals import PatchDetector, is_default_collate
from potluck.context.settings import has_torch_mode
from potluck.pipeline.subsets import unwrapped

# An empty, contiguous tensor of this shape and type in a batch buffer. Only workers have one.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

_INTEGERS = frozenset({int, np.int64, np.int32})  # Not `bool`, which a tensor takes for a mask.
_LISTS = (list, tuple, range)
_SUBSET = PatchDetector(Subset, ("__getitem__", "__getitems__"))
_TENSORS = PatchDetector(TensorDataset, ("__getitem__",))
_STACK = PatchDetector(torch, ("stack",))


def applies_to(dataset: Any) -> bool:
    return type(unwrapped(dataset, _is_plain_subset)[1]) is TensorDataset


def batch_of(dataset: Any, indices: Any, collate_fn: object, allocate: Allocate | None) -> list[Any] | None:
    """Return the collated batch, or None if the samples must be fetched one by one."""
    subsets, base = unwrapped(dataset, _is_plain_subset)
    if type(base) is not TensorDataset or hasattr(base, "__getitems__") or (subsets and not _SUBSET.intact()):
        return None
    if not (is_default_collate(collate_fn) and _stacks_plainly()):
        return None
    for items in subsets:
        indices = _looked_up(items, indices) if _are_integers(indices) else None
    return _from_tensors(base, indices, allocate) if _are_integers(indices) else None


def _is_plain_subset(dataset: Any) -> bool:
    return type(dataset) is Subset and "__getitems__" not in vars(dataset)


def _are_integers(indices: Any) -> bool:
    return type(indices) is list and bool(indices) and _INTEGERS.issuperset(map(type, indices))


def _looked_up(items: Any, places: list[int]) -> Any:
    try:
        if type(items) in _LISTS:
            return [items[place] for place in places]
        if type(items) is np.ndarray or (type(items) is torch.Tensor and items.dtype is torch.int64):
            return items[places].tolist()
    except (IndexError, OverflowError, RuntimeError, ValueError):
        pass
    return None


def _stacks_plainly() -> bool:
    """Whether `torch.stack` would only copy."""
    return not (has_torch_mode() or torch.is_autocast_enabled("cpu")) and _STACK.intact()


def _from_tensors(dataset: TensorDataset, places: list[int], allocate: Allocate | None) -> list[Any] | None:
    tensors = dataset.tensors
    if type(tensors) not in (tuple, list) or not (_TENSORS.intact() and all(map(_is_plain, tensors))):
        return None
    try:
        index = torch.frombuffer(array.array("q", places), dtype=torch.int64)
        return [_rows(tensor, index, allocate) for tensor in tensors]
    except (IndexError, OverflowError, RuntimeError):  # A negative index too, or a type with no kernel.
        return None


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.ndim > 0
        and tensor.numel() > 0
    )


def _rows(tensor: torch.Tensor, index: torch.Tensor, allocate: Allocate | None) -> torch.Tensor:
    if allocate:
        shape = len(index), *tensor.shape[1:]
        return torch.index_select(tensor, 0, index, out=allocate(shape, tensor.dtype))
    rows = tensor.index_select(0, index)
    # Outside a worker, images and clips that have their channels last may be stacked so.
    if tensor.ndim in (4, 5) and (strides := torch.stack([tensor[0]]).stride()) != rows.stride():
        return torch.empty_strided(rows.shape, strides, dtype=rows.dtype).copy_(rows)
    return rows

"""Filling a batch's tensor with large samples by a kernel, where possible each as soon as it has been made.

A sample moves early only if nothing else refers to it or to its containers, so no later change can be missed.
The caller has checked `is_unobserved`, and has switched off the `__torch_function__` of subclasses.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from potluck.context.plain_tensors import is_plain, is_unshared, memory_of
from potluck.context.settings import keeps_subclasses
from potluck.transforms.kernels import tensors

# The bytes of a sample from which the kernel, and an early move, save more than their calls cost.
_LARGE, _WORTH_MOVING = 64 << 10, 128 << 10
_UNCACHED = 2 << 20  # A batch of this size would only push the worker's own data out of the cache.
_DEEPEST, _WIDEST = 3, 32  # Keeps the search of a sample short.
_NUMBER_CODES = "?bBhHiIlLefd"


class Column:
    """One tensor of a batch, and which of its rows already hold their samples."""

    def __init__(self, whole: torch.Tensor) -> None:
        self._whole, self._memory = whole, memory_of(whole)
        self._kind, self._size = (whole.shape[1:], whole.dtype), whole.nbytes // len(whole)
        self._moved: set[int] = set()

    def fits(self, row: int, tensor: torch.Tensor) -> bool:
        return row not in self._moved and (tensor.shape, tensor.dtype) == self._kind

    def move(self, row: int, tensor: torch.Tensor, kind: type) -> Any:
        """Copy a sample to its row. Return the row, as the same kind of array, to take the sample's place."""
        self._copy(row, tensor)
        self._moved.add(row)
        view = self._whole[row]
        return (
            view if kind is torch.Tensor else view.numpy() if kind is np.ndarray else view.as_subclass(kind)
        )

    def belongs_to(self, samples: Sequence[torch.Tensor]) -> bool:
        """Whether there is a sample for each row, and those that were moved are among them."""
        start, size = self._whole.data_ptr(), self._size
        in_place = (samples[row].data_ptr() == start + row * size for row in self._moved)
        return len(samples) == len(self._whole) and all(in_place)

    def complete(self, samples: Sequence[torch.Tensor]) -> torch.Tensor:
        for row, sample in enumerate(samples):
            if row not in self._moved:
                self._copy(row, sample)
        return self._whole

    def _copy(self, row: int, tensor: torch.Tensor) -> None:
        if channels := _interleaved_channels(tensor):
            out, stream = (
                self._memory[row * self._size : (row + 1) * self._size],
                len(self._memory) >= _UNCACHED,
            )
            tensors.copy_planes(
                memory_of(tensor), out, channels, tensor.itemsize if channels > 1 else 1, stream
            )
        else:
            self._whole[row].copy_(tensor)


def _interleaved_channels(tensor: torch.Tensor) -> int:
    """Return 1 for a contiguous tensor, the channels of a channels-last image, or else 0."""
    if tensor.is_contiguous():
        return 1
    shape = tensor.shape
    fits = len(shape) == 3 and shape[0] <= tensors.MAX_CHANNELS and tensor.itemsize <= 8
    return shape[0] if fits and tensor.stride() == (1, shape[2] * shape[0], shape[0]) else 0


def _stacks_plainly(kind: type) -> bool:
    """Whether this class of tensor runs no code of the user's, and its batch is a plain tensor."""
    if kind is torch.Tensor:
        return True
    from_torchvision = issubclass(kind, torch.Tensor) and kind.__module__.startswith(
        "torchvision.tv_tensors."
    )
    return from_torchvision and not keeps_subclasses()


def are_large_and_alike(samples: Sequence[torch.Tensor]) -> bool:
    first = samples[0]
    if not (_stacks_plainly(type(first)) and is_plain(first) and first.nbytes >= _LARGE):
        return False
    kind, shape, dtype = type(first), first.shape, first.dtype
    return all(type(s) is kind and is_plain(s) and s.shape == shape and s.dtype is dtype for s in samples)


def unshared_tensor(array: Any) -> torch.Tensor | None:
    """Return a tensor or a NumPy array as a tensor, if nothing but this object can change its values."""
    if type(array) is not np.ndarray:
        return array if is_unshared(array) else None
    owner = array if array.base is None else array.base
    if type(owner) is not np.ndarray or not owner.flags.owndata:
        return None
    if weakref.getweakrefcount(array) or weakref.getweakrefcount(owner):
        return None
    del owner
    if array.base is not None and sys.getrefcount(array.base) > 2:
        return None
    # torch warns of other arrays or refuses them, which must happen in the collation.
    usual = array.flags.behaved and array.dtype.isnative and array.dtype.char in _NUMBER_CODES
    return (
        torch.from_numpy(array)
        if usual and all(s > 0 and s % array.itemsize == 0 for s in array.strides)
        else None
    )


def replace_large_arrays(parent: Any, key: Any, replace: Callable[[Any], Any], depth: int = 0) -> None:
    """Replace the large arrays in `parent[key]`, if they and their containers have no other reference."""
    if sys.getrefcount(parent[key]) > 2:  # The parent's and the argument's.
        return
    kind = type(value := parent[key])
    if kind is tuple or kind is list or kind is dict:
        if depth < _DEEPEST and len(value) <= _WIDEST:
            parent[key] = value = list(value) if kind is tuple else value
            for inner in value if kind is dict else range(len(value)):
                replace_large_arrays(value, inner, replace, depth + 1)
            parent[key] = tuple(value) if kind is tuple else value
    elif kind is np.ndarray or (_stacks_plainly(kind) and is_plain(value)):
        parent[key] = replace(value) if value.nbytes >= _WORTH_MOVING else value

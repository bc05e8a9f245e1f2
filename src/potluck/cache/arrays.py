"""Decoded arrays and tensors as bytes for the pool. Unlike `values.py`, it keeps `_base` and resizability."""

import math
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

Parts = tuple[bytes, memoryview]


def join(description: object, body: memoryview) -> Parts:
    head = msgspec.msgpack.encode(description)
    return len(head).to_bytes(2, "little") + head, body


def split(data: memoryview) -> tuple[Any, memoryview]:
    start = 2 + int.from_bytes(data[:2], "little")
    return msgspec.msgpack.decode(data[2:start]), data[start:]


def pack_array(array: Any, extra: object = None) -> Parts | None:
    """Return an array's description and bytes, or None if a copy would differ from it, as from a view."""
    if type(array) is not np.ndarray or array.base is not None or not (array.size and array.flags.carray):
        return None
    return join((array.dtype.str, array.shape, array.strides, extra), array.data.cast("B"))


def unpack_array(data: memoryview) -> tuple[NDArray[Any], Any]:
    (dtype, shape, strides, extra), body = split(data)
    if np.dtype(dtype).kind not in "biufc":  # Objects would be pointers.
        raise ValueError(f"not a pooled decode: it has the type {dtype!r}")
    _check_dense(shape, strides, np.dtype(dtype).itemsize, len(body))
    array: NDArray[Any] = np.ndarray(shape, dtype, strides=strides)
    array.data.cast("B")[:] = body
    return array, extra


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a dense tensor's memory. `numpy()` would leave its storage unable to grow."""
    writable_memory = (tensor.data_ptr(), False)
    interface = {"data": writable_memory, "shape": (tensor.nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).data


def pack_tensor(tensor: Any) -> Parts | None:
    """Return a tensor's description and bytes, or None. A permuted view is described with its base."""
    base, storage = tensor if tensor._base is None else tensor._base, tensor.untyped_storage()
    if not 0 < storage.nbytes() == base.nbytes == tensor.nbytes or base.dtype != tensor.dtype:
        return None
    view = None if base is tensor else (tuple(tensor.shape), tensor.stride())
    dtype = str(base.dtype).removeprefix("torch.")
    return join((dtype, tuple(base.shape), base.stride(), view, storage.resizable()), bytes_of(base))


def unpack_tensor(data: memoryview) -> torch.Tensor:
    (dtype, shape, strides, view, resizable), body = split(data)
    if not isinstance(kind := vars(torch).get(dtype), torch.dtype):
        raise ValueError(f"not a pooled decode: it has the type {dtype!r}")
    _check_dense(shape, [stride * kind.itemsize for stride in strides], kind.itemsize, len(body))
    base = torch.empty_strided(shape, strides, dtype=kind, device="cpu")
    bytes_of(base)[:] = body
    if not resizable:
        base.numpy()
    return base.as_strided(*view) if view else base


def _check_dense(shape: list[int], strides: list[int], itemsize: int, size: int) -> None:
    """Raise unless the elements span exactly `size` bytes, which are about to be copied in unchecked."""
    span = itemsize + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if min([*shape, *strides], default=0) < 0 or not 0 < size == span == math.prod(shape) * itemsize:
        raise ValueError(f"not a pooled decode: {size} bytes with the shape {shape} and strides {strides}")

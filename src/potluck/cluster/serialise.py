"""Samples as they cross the network: pickled, with tensors in their smallest exact form."""

import functools
import io
import math
import pickle
import sys
from typing import Any

import numpy as np
import torch

from potluck.cache import values
from potluck.cluster import narrowing


class _Pickler(pickle.Pickler):
    def __init__(self, value: object, is_for_comparing: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.fast = self._is_for_comparing = is_for_comparing  # `fast` ignores which objects are identical.
        self._tables: dict[int, bytes] = {}
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":  # On a node, that is not the script.
            return _from_script, (obj.__qualname__,)
        if type(obj) is object:
            raise pickle.PicklingError("it holds a bare object, which is known only by its identity")
        if type(obj) is np.ndarray and obj.dtype.kind in "biufc" and obj.strides != _plain_strides(obj):
            return _decoded, (b"".join(values.encode(obj)),)  # NumPy would not keep them.
        if not isinstance(obj, torch.Tensor):
            return NotImplemented
        if type(obj) is not torch.Tensor or vars(obj):
            return _as_subclass, (obj.as_subclass(torch.Tensor), type(obj), vars(obj))
        is_plain = obj.is_cpu and obj.layout == torch.strided and not (obj.requires_grad or obj.is_nested)
        if is_plain and not self._is_for_comparing and (narrow := narrowing.narrowed(obj)):
            pixels, table, is_planar = narrow  # One object for each table, so that it is pickled only once.
            return narrowing.widened, (pixels, self._tables.setdefault(id(table), bytes(table)), is_planar)
        return _decoded, (b"".join(values.encode(obj)),)  # torch would send all that it is a view of.


def _plain_strides(array: Any) -> tuple[int, ...]:
    return tuple(array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))


def _from_script(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def _as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    vars(tensor := tensor.as_subclass(kind)).update(attributes)
    return tensor


def _decoded(data: bytes) -> Any:
    return values.decode(memoryview(data))


def packed(value: object) -> memoryview:
    """Serialise a value for the network. `pickle.loads` reads it."""
    return _Pickler(value, is_for_comparing=False).file.getbuffer()


def comparable_bytes(value: object) -> bytes:
    """Return bytes that are equal for values that are equal in every bit, type and stride."""
    return _Pickler(value, is_for_comparing=True).file.getvalue()

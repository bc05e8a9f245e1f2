"""Deciding whether a kernel may use a tensor's memory directly, with no difference that torch would show."""

import functools
import sys
import weakref
from typing import Any

import torch
from torch.autograd import forward_ad

from potluck.context.settings import has_torch_mode
from potluck.machine.linux import bytes_at


def is_unobserved() -> bool:
    """Whether no mode, tracer, default device or function transform would see an operator run."""
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (transformed or has_torch_mode() or torch._C._get_tracing_state())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in ordinary memory as its strides say, and need no gradient."""
    if tensor.requires_grad or torch._C._dispatch_keys(tensor).raw_repr() not in _plain_keys():
        return False
    address = tensor.data_ptr()
    return address != 0 and address % tensor.itemsize == 0


@functools.cache
def _plain_keys() -> set[int]:
    """The dispatch keys of a dense CPU tensor. Any other device, layout, wrapper or lazy sign adds one."""
    made = (torch.inference_mode(mode)(torch.empty)(1, device="cpu") for mode in (False, True))
    return {torch._C._dispatch_keys(tensor).raw_repr() for tensor in made}


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a plain tensor that has no gaps. After `numpy()` it could not be resized."""
    return bytes_at(tensor.data_ptr(), tensor.nbytes)


def image_strides(shape: tuple[int, ...], interleaved: bool) -> tuple[int, ...]:
    """Return the strides of a dense image or clip of this shape: any frames, channels, height and width."""
    channels, height, width = shape[-3:]
    strides = (1, width * channels, channels) if interleaved else (height * width, width, 1)
    return strides if len(shape) == 3 else (channels * height * width, *strides)


def is_unshared(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's memory can be reached only through this object, and can't be written unseen.

    A storage that can't be resized belongs to something else, such as a NumPy array, or has been lent to one.
    """
    if not tensor.untyped_storage().resizable() or tensor.untyped_storage().is_shared():
        return False
    return _references(tensor) in _fewest_references()


def _references(tensor: Any) -> tuple[object, ...]:
    """Count what refers to a tensor from C++ or weakly, and in any way to its storage and its base."""
    storage, base = tensor.untyped_storage(), tensor._base
    return (
        (tensor._use_count(), weakref.getweakrefcount(tensor)),
        (
            torch._C._storage_Use_Count(storage._cdata),
            sys.getrefcount(storage),
            weakref.getweakrefcount(storage),
        ),
        base is not None and (base._use_count(), sys.getrefcount(base), weakref.getweakrefcount(base)),
    )


@functools.cache
def _fewest_references() -> set[tuple[object, ...]]:
    """The counts for a new tensor and for its only view. They differ between releases of torch and Python."""
    with torch.inference_mode(False):
        made = torch.empty(1, device="cpu"), torch.empty(1, device="cpu")[:]
    return set(map(_references, made))

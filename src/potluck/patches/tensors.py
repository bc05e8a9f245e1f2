"""The patches of torchvision's conversion from bytes to floats and its normalisation, v1 and v2.

torchvision makes two or three passes over the tensor, and a kernel makes one. Before a kind of call first
gets a kernel, the library's own function is run on a small tensor, for its values and its strides.
"""

import functools
import inspect
import math
import sys
from array import array
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from potluck.context.fetch import Fetch, active_fetch, suspended
from potluck.context.originals import is_original
from potluck.context.plain_tensors import image_strides, is_plain, is_unobserved, memory_of
from potluck.patches import stand_ins
from potluck.transforms import kernels
from potluck.transforms.kernels import tensors

Function = Callable[..., Any]
# An image's channels, whether they are interleaved, its type, and whether it is a clip of several frames.
Form = tuple[int, bool, torch.dtype, bool]

_NUMBERS = {float, int, np.float32, np.float64}
_PROBE_FLOATS = (0.485, 0.61, 0.3, 0.229)
_PROBE_SIDES = (17, 19)  # Room for every level, and no whole number of vectors.


def install_v1(module: ModuleType) -> bool:
    return install_kernels(module, normalize=_normalize, convert_image_dtype=_convert)


def install_v2(module: ModuleType) -> bool:
    """`tv_tensors.Image` gets the kernels too, since v2 gives these functions a plain view of it."""
    return install_kernels(module, normalize_image=_normalize, to_dtype_image=_to_dtype)


def install_kernels(module: ModuleType, **fast_paths: Function) -> bool:
    if not all(is_original(vars(module)[name]) for name in fast_paths):
        return False
    for name, fast_path in fast_paths.items() if kernels.path else ():
        stand_ins.redirect(module, name, _handler(vars(module)[name], fast_path))
    return True


def _handler(function: Function, fast_path: Function) -> stand_ins.Handler:
    """`fast_path` takes the library's function and then its arguments, and returns None to leave the call."""
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    if names[1:] != tuple(inspect.signature(fast_path).parameters)[2:]:
        raise TypeError(f"{function.__name__} takes {names}")
    defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}

    def handle(fetch: Fetch, own: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = defaults | (stand_ins.bind(names, args, kwargs) or {})
        if len(given) < len(names) or (result := fast_path(own, *map(given.get, names))) is None:
            return own(*args, **kwargs)
        fetch.counters.fused += 1
        return result

    return handle


def array_to_tensor(pixels: object) -> torch.Tensor | None:
    """Return what v1's `to_tensor` makes of a NumPy array, or None to leave the call to torchvision."""
    if type(pixels) is not np.ndarray or pixels.dtype != np.uint8 or not pixels.flags.c_contiguous:
        return None
    if not (pixels.ndim in (2, 3) and _is_image(shape := np.atleast_3d(pixels).transpose(2, 0, 1).shape)):
        return None
    if pixels.strides[-1] != 1 or not (kernels.path and (fetch := active_fetch()) and is_unobserved()):
        return None
    if torch.get_default_dtype() is not torch.float32 or not _to_tensor_agrees(pixels.shape[2:]):
        return None
    torch.from_numpy(
        pixels
    )  # As in torchvision, this warns of a read-only array or refuses a negative stride.
    fetch.counters.fused += 1
    return _planes(pixels, shape)


def _planes(pixels: "np.ndarray[Any, Any]", shape: tuple[int, ...]) -> torch.Tensor:
    out = torch.empty_strided(shape, image_strides(shape, interleaved=pixels.shape[2:] == (1,)))
    tensors.unit_floats(pixels, memory_of(out), shape[0], True)
    return out


@functools.cache
@suspended()
def _to_tensor_agrees(channels: tuple[int, ...]) -> bool:
    own = sys.modules["torchvision.transforms.functional"].to_tensor
    probe = _probe(math.prod(channels), True, torch.uint8)
    pixels = probe.permute(1, 2, 0).numpy().reshape(*_PROBE_SIDES, *channels)
    return _same(own(pixels), _planes(pixels, probe.shape))


def _convert(own: Function, image: Any, dtype: Any) -> torch.Tensor | None:
    fits = dtype is torch.float32 and (form := _form(image, torch.uint8))
    return _scaled(image, dtype) if fits and _agrees(own, _scaled, form, dtype) else None


def _to_dtype(own: Function, image: Any, dtype: Any, scale: Any) -> torch.Tensor | None:
    fits = dtype is torch.float32 and scale is True and (form := _form(image, torch.uint8))
    return _scaled(image, dtype, scale) if fits and _agrees(own, _scaled, form, dtype, scale) else None


def _scaled(image: torch.Tensor, dtype: torch.dtype, multiply: bool = False) -> torch.Tensor:
    """v1 divides by 255, and v2 multiplies by the reciprocal. They differ on half of the levels."""
    tensors.unit_floats(
        memory_of(image), memory_of(out := torch.empty_like(image, dtype=dtype)), 1, not multiply
    )
    return out


def _normalize(own: Function, image: Any, mean: Any, std: Any, inplace: Any) -> torch.Tensor | None:
    if not (form := _form(image, torch.float32)) or type(inplace) is not bool:
        return None
    means, stds = _floats(mean, form[0]), _floats(std, form[0])
    if not (means and stds and all(stds)) or (inplace and image.is_inference()):
        return None
    if not _agrees(own, _normalized, form, _PROBE_FLOATS[: len(means)], _PROBE_FLOATS[-len(stds) :]):
        return None
    if inplace:
        torch.autograd.graph.increment_version(image)
    return _normalized(image, means, stds, inplace)


def _normalized(image: torch.Tensor, mean: Any, std: Any, inplace: bool = False) -> torch.Tensor:
    channels, out = image.shape[-3], image if inplace else torch.empty_like(image)
    mean, std = array("f", mean) * (channels // len(mean)), array("f", std) * (channels // len(std))
    tensors.normalize(memory_of(image), memory_of(out), channels, not image.is_contiguous(), mean, std)
    return out


def _floats(values: Any, channels: int) -> "array[float] | None":
    """Return one finite float32 for each channel, or one for all. None stands for any other argument."""
    kind = type(values)
    if (kind is torch.Tensor and is_plain(values)) or (kind is np.ndarray and values.flags.carray):
        values = values.tolist() if values.ndim == 1 else ()
    elif kind is not list and kind is not tuple:
        values = [values] if kind is float else ()
    if len(values) not in (1, channels) or not _NUMBERS.issuperset(map(type, values)):
        return None
    return floats if math.isfinite(sum(floats := array("f", values))) else None


def _form(image: Any, dtype: torch.dtype) -> Form | None:
    """Return the form of a contiguous or channels-last image or a channels-last clip. None for any other."""
    if type(image) is not torch.Tensor or not is_unobserved() or image.dtype is not dtype:
        return None
    if not (is_plain(image) and ((is_clip := _is_clip(shape := image.shape)) or _is_image(shape))):
        return None
    interleaved = (strides := image.stride())[0] == 1 or is_clip
    return (shape[-3], interleaved, dtype, is_clip) if strides == image_strides(shape, interleaved) else None


def _is_clip(shape: tuple[int, ...]) -> bool:
    """With several threads, torch would spread a clip's frames over them."""
    return len(shape) == 4 and min(shape[:2]) > 1 and _is_image(shape[1:]) and torch.get_num_threads() == 1


def _is_image(shape: tuple[int, ...]) -> bool:
    """Along a side of 1, torch's operators choose strides by rules that the probe would not show."""
    return len(shape) == 3 and 0 < shape[0] <= tensors.MAX_CHANNELS and shape[1] > 1 and shape[2] > 1


@functools.cache
def _agrees(own: Function, kernel: Function, form: Form, *arguments: object) -> bool:
    return _same(own(_probe(*form), *arguments), kernel(_probe(*form), *arguments))


def _probe(channels: int, interleaved: bool, dtype: torch.dtype, is_clip: bool = False) -> torch.Tensor:
    shape = (2, channels, *_PROBE_SIDES) if is_clip else (channels, *_PROBE_SIDES)
    image = torch.empty_strided(shape, image_strides(shape, interleaved), dtype=dtype)
    return image.copy_(torch.arange(image.numel()).view(shape) % 256)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.stride()) == (other.dtype, other.stride()) and one.equal(other)

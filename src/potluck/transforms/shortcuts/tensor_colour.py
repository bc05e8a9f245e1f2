"""v2's changes of colour for a uint8 tensor, recorded on a `TensorOps`. Their arithmetic is not Pillow's."""

import functools
import math
import sys

import numpy as np
import torch

from potluck.context import settings
from potluck.transforms.kernels import Shape, edits
from potluck.transforms.operations.table import POINT, Operation
from potluck.transforms.shortcuts.draws import as_float32
from potluck.transforms.shortcuts.tensor_ops import TensorOps

_LEVELS = np.arange(256, dtype=np.uint8)


@functools.cache
def torch_rounds_once() -> bool:
    """Whether torch rounds `a + weight * b` once: along rows of any length, and with one b for a pixel."""
    noise = np.random.RandomState(0).rand(2, 64, 64).astype(np.float32)
    for length, others in [*((n, n) for n in range(1, 64)), (2, 1), (3, 1)]:
        a, b = noise[0].copy()[:, :length], noise[1, :, :others]
        once = (a + b.astype(np.float64) * as_float32(0.587)).astype(np.float32)
        if not np.array_equal(torch.from_numpy(a).add_(torch.from_numpy(b), alpha=0.587).numpy(), once):
            return False
    return True


def fade_is_exact(factor: float, dull: float) -> bool:
    """Whether the kernel's fade equals torch's, which rounds twice at the end of a long row."""
    twice = _LEVELS * np.float32(factor) + np.float32(dull) * np.float32(1 - factor)
    edits.tensor_fade(once := _LEVELS.repeat(3), (1, 256, 3), factor, dull)
    return once[::3].tobytes() == twice.clip(0, 255).astype(np.uint8).tobytes()


def _change_contrast(pixels: memoryview, shape: Shape, factor: float, layout: str, summing: str) -> None:
    """Change the contrast. `summing` names what decides the order of a sum, so that the key covers it."""
    edits.tensor_greys(pixels, shape, greys := np.empty((1, *shape[:2]), np.float32))
    # The mean is torch's own, since the order of a large sum decides its last bits.
    mean = torch.from_numpy(greys).mean((-3, -2, -1), keepdim=True).item()
    if fade_is_exact(factor, mean):
        edits.tensor_fade(pixels, shape, factor, mean)
        return
    tensor = torch.frombuffer(pixels, dtype=torch.uint8).view(shape).permute(2, 0, 1)
    adjust = sys.modules["torchvision.transforms.v2.functional"].adjust_contrast
    tensor.copy_(adjust(tensor.contiguous() if layout == "planar" else tensor, factor))


_FADE = Operation("fade a tensor", kernel=edits.tensor_fade)
_CONTRAST = Operation("contrast of a tensor", kernel=_change_contrast)
_SATURATE = Operation("saturate a tensor", kernel=edits.tensor_saturate)
_HUE = Operation("hue of a tensor", kernel=edits.tensor_turn_hue)


@functools.lru_cache(maxsize=256)
def solarized(first: int) -> bytes:
    """Return the table of levels in which those from `first` on are inverted."""
    return bytes(level if level < first else 255 - level for level in range(256))


@functools.cache
def posterized(bits: int) -> bytes:
    return bytes(level & (256 - (256 >> bits)) for level in range(256))


def enhance(ops: TensorOps, aspect: str, factor: float) -> None:
    ops.fits &= torch_rounds_once()
    if aspect == "brightness":
        ops.change(_FADE, (factor, 0), "adjust_brightness", factor)
    elif aspect == "contrast":
        summing = f"{torch.get_num_threads()} {settings.for_steps()}"
        ops.change(_CONTRAST, (factor, ops.layout, summing), "adjust_contrast", factor)
    else:
        ops.change(_SATURATE, (factor,), "adjust_saturation", factor)


def turn_hue(ops: TensorOps, factor: float) -> None:
    ops.change(_HUE, (factor,), "adjust_hue", factor)
    ops.layout = "planar"


def make_grey(ops: TensorOps) -> None:
    ops.fits &= torch_rounds_once()
    ops.change(_SATURATE, (0,), "rgb_to_grayscale", 3)
    ops.is_copy, ops.layout = False, "planar"  # The library's result is a view that repeats one plane.


def solarize(ops: TensorOps, threshold: float) -> None:
    ops.fits &= 0 <= threshold <= 255
    ops.change(POINT, (solarized(math.ceil(as_float32(threshold))) * 3,), "solarize", threshold)


def posterize(ops: TensorOps, bits: int) -> None:
    if bits < 8:
        ops.change(POINT, (posterized(bits) * 3,), "posterize", bits)


def invert(ops: TensorOps) -> None:
    ops.change(POINT, (solarized(0) * 3,), "invert")

"""v2's changes of colour for a tensor of bytes, noted on a sketch. Their arithmetic is not Pillow's."""

import functools
import math
import sys

import numpy as np
import torch

from potluck.transforms import kernels
from potluck.transforms.kernels import Shape, edits
from potluck.transforms.rules.chances import as_float32
from potluck.transforms.views.tensor_ops import TensorOps

_LEVELS = np.arange(256, dtype=np.uint8)


@functools.cache
def _adds_as_kernels_do() -> bool:
    """Whether torch rounds `a + weight * b` once: along rows of any length, and with one b for a pixel."""
    noise = np.random.RandomState(0).rand(2, 64, 64).astype(np.float32)
    for length, others in [*((n, n) for n in range(1, 64)), (2, 1), (3, 1)]:
        a, b = noise[0].copy()[:, :length], noise[1, :, :others]
        once = (a + b.astype(np.float64) * as_float32(0.587)).astype(np.float32)
        if not np.array_equal(torch.from_numpy(a).add_(torch.from_numpy(b), alpha=0.587).numpy(), once):
            return False
    return True


def _fades_clearly(factor: float, dull: float) -> bool:
    """With one b for a long row, torch rounds twice at its end. Whether that changes no level."""
    twice = _LEVELS * np.float32(factor) + np.float32(dull) * np.float32(1 - factor)
    edits.tensor_fade(once := _LEVELS.repeat(3), (1, 256, 3), factor, dull)
    return once[::3].tobytes() == twice.clip(0, 255).astype(np.uint8).tobytes()


def _change_contrast(pixels: memoryview, shape: Shape, factor: float, layout: str) -> None:
    edits.tensor_greys(pixels, shape, greys := np.empty((1, *shape[:2]), np.float32))
    # The mean is torch's own, since the order of a large sum decides its last bits.
    mean = torch.from_numpy(greys).mean((-3, -2, -1), keepdim=True).item()
    if _fades_clearly(factor, mean):
        edits.tensor_fade(pixels, shape, factor, mean)
        return
    tensor = torch.frombuffer(pixels, dtype=torch.uint8).view(shape).permute(2, 0, 1)
    adjust = sys.modules["torchvision.transforms.v2.functional"].adjust_contrast
    tensor.copy_(adjust(tensor.contiguous() if layout == "planar" else tensor, factor))


def blend(sketch: TensorOps, towards: int, factor: float) -> None:
    sketch.fits &= _adds_as_kernels_do()
    layout = sketch.layout
    if towards == kernels.TOWARDS_BLACK:
        sketch.recolour(
            lambda data, shape: edits.tensor_fade(data, shape, factor, 0), "adjust_brightness", factor
        )
    elif towards == kernels.TOWARDS_MEAN_GREY:
        sketch.recolour(
            lambda data, shape: _change_contrast(data, shape, factor, layout), "adjust_contrast", factor
        )
    else:
        sketch.recolour(
            lambda data, shape: edits.tensor_saturate(data, shape, factor), "adjust_saturation", factor
        )


def turn_hue(sketch: TensorOps, factor: float) -> None:
    sketch.recolour(lambda data, shape: edits.tensor_turn_hue(data, shape, factor), "adjust_hue", factor)
    sketch.layout = "planar"


def make_grey(sketch: TensorOps) -> None:
    sketch.fits &= _adds_as_kernels_do()
    sketch.recolour(lambda data, shape: edits.tensor_saturate(data, shape, 0), "rgb_to_grayscale", 3)
    sketch.repeat_one_plane()


def solarize(sketch: TensorOps, threshold: float) -> None:
    sketch.fits &= 0 <= threshold <= 255
    first = math.ceil(as_float32(threshold))
    sketch.recolour(lambda data, shape: edits.fold(data, shape, first, 255), "solarize", threshold)


def posterize(sketch: TensorOps, bits: int) -> None:
    if bits < 8:
        sketch.recolour(
            lambda data, shape: edits.fold(data, shape, 256, 256 - (256 >> bits)), "posterize", bits
        )


def invert(sketch: TensorOps) -> None:
    sketch.recolour(lambda data, shape: edits.fold(data, shape, 0, 255), "invert")

"""v2's changes of colour for a uint8 tensor, recorded on a `TensorOps`. Their arithmetic is not Pillow's."""

import functools
import math
import sys

import numpy as np
import torch

from potluck.transforms import kernels
from potluck.transforms.kernels import Shape, edits
from potluck.transforms.rules.draws import as_float32
from potluck.transforms.views.tensor_ops import TensorOps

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


def _change_contrast(pixels: memoryview, shape: Shape, factor: float, layout: str) -> None:
    edits.tensor_greys(pixels, shape, greys := np.empty((1, *shape[:2]), np.float32))
    # The mean is torch's own, since the order of a large sum decides its last bits.
    mean = torch.from_numpy(greys).mean((-3, -2, -1), keepdim=True).item()
    if fade_is_exact(factor, mean):
        edits.tensor_fade(pixels, shape, factor, mean)
        return
    tensor = torch.frombuffer(pixels, dtype=torch.uint8).view(shape).permute(2, 0, 1)
    adjust = sys.modules["torchvision.transforms.v2.functional"].adjust_contrast
    tensor.copy_(adjust(tensor.contiguous() if layout == "planar" else tensor, factor))


def blend(ops: TensorOps, towards: int, factor: float) -> None:
    ops.fits &= torch_rounds_once()
    if towards == kernels.TOWARDS_BLACK:
        ops.recolour(lambda buf, shape: edits.tensor_fade(buf, shape, factor, 0), "adjust_brightness", factor)
    elif towards == kernels.TOWARDS_MEAN_GREY:
        kernel = functools.partial(_change_contrast, factor=factor, layout=ops.layout)
        ops.recolour(kernel, "adjust_contrast", factor)
    else:
        ops.recolour(functools.partial(edits.tensor_saturate, factor=factor), "adjust_saturation", factor)


def turn_hue(ops: TensorOps, factor: float) -> None:
    ops.recolour(lambda buf, shape: edits.tensor_turn_hue(buf, shape, factor), "adjust_hue", factor)
    ops.layout = "planar"


def make_grey(ops: TensorOps) -> None:
    ops.fits &= torch_rounds_once()
    ops.recolour(lambda buf, shape: edits.tensor_saturate(buf, shape, 0), "rgb_to_grayscale", 3)
    ops.is_copy, ops.layout = False, "planar"  # The library's result is a view that repeats one plane.


def solarize(ops: TensorOps, threshold: float) -> None:
    ops.fits &= 0 <= threshold <= 255
    first = math.ceil(as_float32(threshold))
    ops.recolour(lambda buf, shape: edits.fold(buf, shape, first, 255), "solarize", threshold)


def posterize(ops: TensorOps, bits: int) -> None:
    if bits < 8:
        ops.recolour(lambda buf, shape: edits.fold(buf, shape, 256, 256 - (256 >> bits)), "posterize", bits)


def invert(ops: TensorOps) -> None:
    ops.recolour(lambda buf, shape: edits.fold(buf, shape, 0, 255), "invert")

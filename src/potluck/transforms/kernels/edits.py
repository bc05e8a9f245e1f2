"""Kernels that change packed pixels in place, each equal to Pillow or torchvision bit for bit.

`pixels` is C-contiguous, writable and of exactly `shape`: height, width and 1 or 3 channels. Each function
releases the GIL, and raises `ValueError` when its arguments don't fit together.
"""

import contextlib

from potluck.transforms import kernels
from potluck.transforms.kernels import Buffer, Shape

with contextlib.suppress(ImportError):  # Then `kernels.unavailable` says so, and nothing here is called.
    import potluck.transforms.kernels._native as _native

MAX_BLUR_TAPS = 127


def spread(pixels: Buffer, shape: Shape, equalize: bool) -> None:
    """Apply `ImageOps.equalize`, or else `ImageOps.autocontrast`."""
    _native.spread(kernels.path, pixels, shape, equalize)


def tensor_greys(pixels: Buffer, shape: Shape, greys: Buffer) -> None:
    """Write v2's whole grey level of each RGB pixel as a float32. Changes no pixel."""
    _native.tensor_greys(kernels.path, pixels, shape, greys)


def tensor_fade(pixels: Buffer, shape: Shape, factor: float, dull: float) -> None:
    """Blend an RGB tensor with the level `dull`, as v2's brightness and contrast do."""
    _native.tensor_fade(kernels.path, pixels, shape, factor, dull)


def tensor_saturate(pixels: Buffer, shape: Shape, factor: float) -> None:
    """Apply v2's `adjust_saturation` to an RGB tensor."""
    _native.tensor_saturate(kernels.path, pixels, shape, factor)


def tensor_turn_hue(pixels: Buffer, shape: Shape, turn: float) -> None:
    """Apply v2's `adjust_hue` to an RGB tensor."""
    _native.tensor_turn_hue(kernels.path, pixels, shape, turn)


def blur(pixels: Buffer, shape: Shape, across: Buffer, down: Buffer) -> None:
    """Convolve the reflected image with the products of two odd rows of float32 weights, and round."""
    _native.blur(kernels.path, pixels, shape, across, down)


def sums_match(pixels: Buffer, shape: Shape, across: Buffer, down: Buffer, sums: Buffer) -> bool:
    """Whether the float32 `sums` are exactly those that `blur` would round. Changes nothing."""
    return _native.sums_match(kernels.path, pixels, shape, across, down, sums)

"""Kernels that move pixels into a new image, each equal to Pillow bit for bit.

`pixels` is C-contiguous and of exactly `shape`: height, width and 1 or 3 channels. It is left as it is, and
the result is a new, flat, writable view of bytes. A `size` is (height, width), and a `fill` has a byte for
each channel. Each function raises `ValueError` when its arguments don't fit together.
"""

import contextlib
from collections.abc import Sequence

from potluck.transforms import kernels
from potluck.transforms.kernels import Buffer, Shape, Size

with contextlib.suppress(ImportError):  # Then `kernels.unavailable` says so, and nothing here is called.
    import potluck.transforms.kernels._native as _native


def place(pixels: Buffer, shape: Shape, size: Size, left: int, top: int, fill: bytes) -> memoryview:
    """Paste the image onto a canvas of `fill`, from which it may stick out. Takes 1 to 4 channels."""
    return _native.place(pixels, shape, size, left, top, fill)


def can_warp(shape: Shape, size: Size, coefficients: Sequence[float], resample: int) -> bool:
    """Whether `warp` is exact: not with a horizon in view, nor for a `NEAREST` turn past pixel 32,000."""
    return _native.can_warp(shape, size, coefficients, resample)


def warp(
    pixels: Buffer, shape: Shape, size: Size, coefficients: Sequence[float], resample: int, fill: bytes
) -> memoryview:
    """Apply `Image.transform`, which is affine with six coefficients and perspective with eight."""
    return _native.warp(kernels.path, pixels, shape, size, coefficients, resample, fill)


def transpose(pixels: Buffer, shape: Shape, method: int) -> memoryview:
    """Apply `Image.transpose` with one of its methods 2 to 6. `kernels.render` does the two flips."""
    return _native.transpose(kernels.path, pixels, shape, method)


def reduce(pixels: Buffer, shape: Shape, factor: Sequence[int], box: Sequence[int]) -> memoryview:
    """Apply `Image.reduce`. As there, `factor` is (x, y) and `box` is (left, top, right, bottom)."""
    return _native.reduce(kernels.path, pixels, shape, factor, box)

"""Kernels for Pillow's colour operations and filters, each equal to Pillow bit for bit.

`pixels` is C-contiguous and of exactly `shape`: height, width and 1 or 3 channels. Functions that return
nothing change it in place. Each releases the GIL, and raises `ValueError` when its arguments don't fit.
"""

import contextlib
from collections.abc import Sequence

from potluck.transforms import kernels
from potluck.transforms.kernels import Buffer, Shape

with contextlib.suppress(ImportError):  # Then `kernels.unavailable` says so, and nothing here is called.
    import potluck.transforms.kernels._native as _native

TOWARDS_BLACK, TOWARDS_MEAN_GREY, TOWARDS_OWN_GREY = range(3)  # Brightness, contrast and saturation.
MAX_RADIUS = 127
# These three limit negative numbers too.
MAX_BLEND_FACTOR = 1000
MAX_PERCENT = 100_000
MAX_WEIGHT = 100_000
CONVERSIONS = {("L", "RGB"), ("L", "RGBA"), ("RGB", "L"), ("RGB", "RGBA"), ("RGBA", "L"), ("RGBA", "RGB")}
CONVERSIONS |= {("RGB", "HSV"), ("HSV", "RGB")}


def gaussian_blur(pixels: Buffer, shape: Shape, radius_x: float, radius_y: float) -> None:
    """Apply `ImageFilter.GaussianBlur`."""
    _native.gaussian_blur(kernels.path, pixels, shape, radius_x, radius_y)


def box_blur(pixels: Buffer, shape: Shape, radius_x: float, radius_y: float) -> None:
    """Apply `ImageFilter.BoxBlur`."""
    _native.box_blur(kernels.path, pixels, shape, radius_x, radius_y)


def unsharp_mask(pixels: Buffer, shape: Shape, radius: float, percent: int, threshold: int) -> None:
    """Apply `ImageFilter.UnsharpMask`."""
    _native.unsharp_mask(kernels.path, pixels, shape, radius, percent, threshold)


def filter_3x3(pixels: Buffer, shape: Shape, scale: float, offset: float, weights: Sequence[float]) -> None:
    """Apply `ImageFilter.Kernel`. `MAX_WEIGHT` limits the offset, and each weight divided by `scale`."""
    _native.filter_3x3(kernels.path, pixels, shape, scale, offset, weights)


def sharpen(pixels: Buffer, shape: Shape, factor: float) -> None:
    """Apply `ImageEnhance.Sharpness`."""
    _native.sharpen(kernels.path, pixels, shape, factor)


def enhance(pixels: Buffer, shape: Shape, towards: int, factor: float) -> None:
    """Apply `ImageEnhance.Brightness`, `Contrast` or `Color`."""
    _native.enhance(kernels.path, pixels, shape, towards, factor)


def fade(pixels: Buffer, shape: Shape, colour: bytes, factor: float) -> None:
    """Apply `blend` with an image of one colour, which has a byte for each channel."""
    _native.fade(kernels.path, pixels, shape, colour, factor)


def blend(pixels: Buffer, shape: Shape, other: Buffer, factor: float) -> None:
    """Apply `Image.blend(other, image, factor)`. A factor of 1 changes nothing."""
    _native.blend(kernels.path, pixels, shape, other, factor)


def turn_hue(pixels: Buffer, shape: Shape, turn: int) -> None:
    """Convert to HSV, add `turn` (0 to 255) to the hue, and convert back. Even 0 changes colours."""
    _native.turn_hue(kernels.path, pixels, shape, turn)


def make_grey(pixels: Buffer, shape: Shape) -> None:
    """Set every channel to what `convert("L")` gives."""
    _native.make_grey(kernels.path, pixels, shape)


def point(pixels: Buffer, shape: Shape, table: bytes) -> None:
    """Apply `Image.point`. The table has 256 levels for each channel in turn."""
    _native.point(kernels.path, pixels, shape, table)


def convert(pixels: Buffer, shape: Shape, mode: str, new_mode: str) -> memoryview:
    """Return new, writable pixels in `new_mode`, for a pair in `CONVERSIONS`. RGBA has 4 channels."""
    return _native.convert(kernels.path, pixels, shape, mode, new_mode)


def histogram(pixels: Buffer, shape: Shape) -> list[int]:
    """Return what `Image.histogram` does: 256 counts for each channel in turn."""
    return _native.histogram(kernels.path, pixels, shape)

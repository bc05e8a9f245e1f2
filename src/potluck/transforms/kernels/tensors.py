"""Kernels that make one pass over a tensor's memory, each equal to torch bit for bit.

`source` and `out` are C-contiguous and hold the same number of values, in 1 to `MAX_CHANNELS` channels. Each
function releases the GIL, and raises `ValueError` when its arguments don't fit together.
"""

import contextlib

from potluck.transforms import kernels
from potluck.transforms.kernels import Buffer

with contextlib.suppress(ImportError):  # Then `kernels.path` is empty, and nothing here is called.
    import potluck.transforms.kernels._native as _native

MAX_CHANNELS = 4


def unit_floats(source: Buffer, out: Buffer, channels: int, divide: bool) -> None:
    """Write interleaved bytes as planes of float32: divided by 255, or else multiplied by its reciprocal."""
    _native.unit_floats(kernels.path, source, out, channels, divide)


def normalize(
    source: Buffer, out: Buffer, channels: int, interleaved: bool, mean: Buffer, std: Buffer
) -> None:
    """Subtract each channel's float32 `mean` and divide by its `std`. `out` may be `source`."""
    _native.normalize(kernels.path, source, out, channels, interleaved, mean, std)


def copy_planes(source: Buffer, out: Buffer, channels: int, item_size: int, stream: bool) -> None:
    """Copy interleaved items of 1, 2, 4 or 8 bytes to planes. With `stream`, `out` stays out of the cache."""
    _native.copy_planes(kernels.path, source, out, channels, item_size, stream)

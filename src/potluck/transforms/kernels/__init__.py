"""C kernels that equal Pillow bit for bit. Start with `render`, which fuses crop, resize, flip and convert.

This package owns the C extension and the check that it equals the installed Pillow. It knows buffers and
sizes, and nothing of torch, steps or keys. `edits.py` has the kernels that work in place.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import PIL
from PIL import Image

if TYPE_CHECKING:
    import numpy as np
    import typing_extensions

# NumPy's stubs declare the buffer protocol only from Python 3.12.
Buffer: TypeAlias = "typing_extensions.Buffer | np.ndarray[Any, Any]"
Box = tuple[int, int, int, int]  # top, left, height, width
Shape = tuple[int, int, int]  # height, width, channels
BILINEAR = 2
BICUBIC = 3
LIKE_TORCH = 16  # Added to either, for the pixels of torch's antialiased resize of bytes.
TOWARDS_BLACK, TOWARDS_MEAN_GREY, TOWARDS_OWN_GREY = range(3)  # Brightness, contrast and saturation.
MAX_BLEND_FACTOR = 1000

try:
    import potluck.transforms.kernels._native as _native
except ImportError as error:
    _import_error: str | None = str(error)
    path = ""
else:
    _import_error = None
    path = _native.paths()[0]  # The code path that every kernel call takes.

# Pillow rounds to 8 bits between its two passes, so their order shows in the pixels. Given height, width,
# new height and new width, a rule says whether the vertical pass comes first.
_PassOrder = Callable[[int, int, int, int], bool]


def _when_height_shrinks_most(height: int, width: int, new_height: int, new_width: int) -> bool:
    """The pass order of Pillow 13. A width that grows counts as shrinking by a negative amount."""
    return height - new_height > max(0, 2 * (width - new_width))


def _when_very_tall(height: int, width: int, new_height: int, new_width: int) -> bool:
    """The pass order of Pillow 12.2 and 12.3."""
    return height > new_height and height > 100 * width


def _never(height: int, width: int, new_height: int, new_width: int) -> bool:
    """The pass order of earlier releases of Pillow."""
    return False


_PASS_ORDERS: tuple[_PassOrder, ...] = (_when_height_shrinks_most, _when_very_tall, _never)

# Height, width, new height, new width, on either side of each condition in the rules. Both axes change in
# all of them, and the two orders give different pixels.
_PROBES = (
    (30, 45, 20, 40),  # the height shrinks by twice as much as the width
    (31, 45, 20, 40),  # and by one pixel more
    (13, 20, 12, 37),  # the height shrinks and the width grows
    (12, 20, 13, 37),  # both grow
    (11, 90, 17, 13),  # only the width shrinks
    (70, 40, 9, 33),  # many vertical taps
    (300, 3, 40, 2),  # 100 times as tall as wide
    (301, 3, 40, 2),  # and one pixel more
    (301, 3, 300, 2),  # as tall, and barely shrinking
    (301, 3, 302, 2),  # as tall, and growing
)


def unavailable() -> str | None:
    """Return why the kernels can't be used, or None if they can.

    The first call finds the installed Pillow's pass order and checks the kernel against it. That takes a few
    milliseconds and touches no random generator.
    """
    if _import_error is not None:
        return (
            f"Potluck's C extension did not load ({_import_error}). It was probably installed without a "
            "compiler; install one and Python's headers, then reinstall Potluck."
        )
    if _pass_order() is None:
        return (
            f"Potluck's resize kernel gives different pixels from Pillow {PIL.__version__}, which is "
            "probably a fork or newer than this Potluck. Upgrade Potluck, or install Pillow 11 to 13."
        )
    return None


def can_resize(height: int, width: int, new_height: int, new_width: int) -> bool:
    """Whether `render` equals Pillow at these sizes: kernels are available, and sides are 1 to 2**20."""
    sides = (height, width, new_height, new_width)
    return _pass_order() is not None and min(sides) >= 1 and max(sides) <= _native.MAX_SIDE


def can_resize_like_torch(height: int, width: int, new_height: int, new_width: int, resample: int) -> bool:
    """Whether `render` equals torch's resize. Not if a weight is a tie, which builds round either way."""
    return (
        can_resize(height, width, new_height, new_width)
        and _native.rounds_clearly(height, new_height, resample)
        and _native.rounds_clearly(width, new_width, resample)
    )


def render(
    source: Buffer,
    shape: Shape,
    box: Box,
    size: tuple[int, int],
    resample: int,
    window: Box,
    flip_x: bool,
    flip_y: bool,
    out: Buffer,
    planar: bool,
    table: Buffer | None = None,
) -> None:
    """Crop `source` to `box`, resize that to `size`, crop that to `window`, flip it and write it to `out`.

    `source` is packed 8-bit pixels of `shape` (height, width, 1 or 3 channels), and `size` is (height,
    width). `resample` is `BILINEAR` or `BICUBIC`, even when `size` is the box's own and nothing is resized.
    `out` gets CHW when `planar` and otherwise HWC: uint8, or with a `table` of 256 float32 for each channel,
    the table's entry for each level. Every buffer is C-contiguous and of exactly the size it needs, and `out`
    overlaps neither of the others.

    Releases the GIL. Raises `ValueError` when the arguments don't fit together, and `RuntimeError` when
    kernels are unavailable.
    """
    order = _pass_order()
    if order is None:
        raise RuntimeError(unavailable())
    vertical_first = resample < LIKE_TORCH and order(box[2], box[3], size[0], size[1])
    _native.render(
        source, shape, box, size, resample, window, flip_x, flip_y, out, planar, table, vertical_first, path
    )


def blend(pixels: Buffer, channels: int, towards: int, factor: float) -> None:
    """Apply Pillow's `ImageEnhance` to packed pixels, in place. A factor of 1 changes nothing."""
    count = memoryview(pixels).nbytes // channels
    rows = next(n for n in range(1, count + 1) if count % n == 0 and count // n <= _native.MAX_SIDE)
    _native.enhance(path, pixels, (rows, count // rows, channels), towards, factor)


def paths() -> list[str]:
    """Return the code paths that this CPU can run, fastest first. The first is the one in use."""
    return _native.paths() if _import_error is None else []


@functools.cache
def _pass_order() -> _PassOrder | None:
    """Find the pass order under which the kernel equals the installed Pillow, if there is one."""
    if _import_error is not None:
        return None
    found = [
        (sizes, _matching_orders(sizes, channels, resample))
        for sizes in _PROBES
        for channels in (1, 3)
        for resample in (BILINEAR, BICUBIC)
    ]
    fitting = (rule for rule in _PASS_ORDERS if all(orders == [rule(*sizes)] for sizes, orders in found))
    return next(fitting, None)


def _matching_orders(sizes: tuple[int, int, int, int], channels: int, resample: int) -> list[bool]:
    """The values of `vertical_first` with which the kernel resizes noise exactly as Pillow does."""
    height, width, new_height, new_width = sizes
    noise = hashlib.shake_128(b"potluck").digest(height * width * channels)
    image = Image.frombytes("RGB" if channels == 3 else "L", (width, height), noise)
    expected = image.resize((new_width, new_height), resample).tobytes()
    out = bytearray(len(expected))
    shape, box, size = (height, width, channels), (0, 0, height, width), (new_height, new_width)

    def matches(order: bool) -> bool:
        window = (0, 0, *size)
        _native.render(noise, shape, box, size, resample, window, False, False, out, False, None, order, path)
        return out == expected

    return [order for order in (False, True) if matches(order)]

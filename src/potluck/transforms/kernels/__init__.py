"""C kernels that equal Pillow bit for bit. Start with `render`, which fuses crop, resize, flip and convert.

This package owns the C extension and the check that it equals the installed Pillow. It knows buffers and
sizes, and nothing of torch, steps or keys. `colour.py` and `geometry.py` have the kernels of Pillow's other
operations, and `edits.py` and `tensors.py` those of torchvision's.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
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
Size = tuple[int, int]  # height, width
Part = tuple[float, float, float, float]  # left, top, right, bottom
NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING, MKS2013, MKS2021 = range(8)  # Pillow's numbers.
LIKE_TORCH = 16  # Added to BILINEAR or BICUBIC, for the pixels of torch's antialiased resize of bytes.
MAX_SIDE = 1 << 20

try:
    import potluck.transforms.kernels._native as _native
except ImportError as error:
    _import_error: str | None = str(error)
    path = ""
else:
    _import_error = None
    path = _native.paths()[0]  # The code path that every kernel call takes.

# Height, width, new height, new width and part, on either side of each condition in Pillow 13's pass order.
_PROBES: tuple[tuple[int, int, int, int, Part | None], ...] = (
    (30, 45, 20, 40, None),  # the height shrinks by twice as much as the width
    (31, 45, 20, 40, None),  # and by one pixel more
    (13, 20, 12, 37, None),  # the height shrinks and the width grows
    (12, 20, 13, 37, None),  # both grow
    (11, 90, 17, 13, None),  # only the width shrinks
    (301, 3, 40, 2, None),  # very tall, with many vertical taps
    (40, 30, 21, 25, (2.3, 20.1, 29.7, 33.3)),  # the image shrinks where its part grows
    (20, 30, 9, 11, (3, 4, 14, 13)),  # the part is only a crop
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
    if _pass_order(BILINEAR) is None or _pass_order(BICUBIC) is None:
        return (
            f"Potluck's resize kernel gives different pixels from Pillow {PIL.__version__}, which is "
            "probably a fork or newer than this Potluck. Upgrade Potluck, or install Pillow 11 to 13."
        )
    return None


def can_resize(
    height: int,
    width: int,
    new_height: int,
    new_width: int,
    resample: int = BILINEAR,
    part: Part | None = None,
) -> bool:
    """Whether `render` equals Pillow: the filter passed its check, sides are 1 to 2**20, and `part` fits."""
    checked = _pass_order(resample) is not None
    return checked and _native.can_resize(height, width, new_height, new_width, resample, part)


def can_resize_like_torch(height: int, width: int, new_height: int, new_width: int, resample: int) -> bool:
    """Whether `render` equals torch's resize. Not if a weight is a tie, which builds round either way."""
    return (
        can_resize(height, width, new_height, new_width, resample)
        and _native.rounds_clearly(height, new_height, resample)
        and _native.rounds_clearly(width, new_width, resample)
    )


def render(
    source: Buffer,
    shape: Shape,
    box: Box,
    size: Size,
    resample: int,
    window: Box,
    flip_x: bool,
    flip_y: bool,
    out: Buffer,
    planar: bool,
    table: Buffer | None = None,
    part: Part | None = None,
) -> None:
    """Crop `source` to `box`, resize that to `size`, crop that to `window`, flip it and write it to `out`.

    `source` is packed 8-bit pixels of `shape` (height, width, 1 or 3 channels). The resize is that of
    Pillow's C, `image.im.resize`, and `part` is its `box` argument, measured within our `box`.
    `out` gets CHW when `planar` and otherwise HWC: uint8, or with a `table` of 256 float32 for each channel,
    the table's entry for each level. Every buffer is C-contiguous and of exactly the size it needs, and `out`
    overlaps neither of the others.

    Raises `ValueError` when the arguments don't fit together, and `RuntimeError` when kernels are
    unavailable. Releases the GIL, except for tiny images.
    """
    order = _pass_order(resample)
    if order is None:
        reason = unavailable()
        raise RuntimeError(reason) if reason else ValueError(f"No kernel equals Pillow's filter {resample}.")
    _native.render(
        source, shape, box, size, resample, window, flip_x, flip_y, out, planar, table, part, order, path
    )


def paths() -> list[str]:
    """Return the code paths that this CPU can run, fastest first. The first is the one in use."""
    return _native.paths() if _import_error is None else []


@functools.cache
def _pass_order(resample: int) -> bool | None:
    """Find whether Pillow may resize vertically first, or None if the kernel's filter differs either way.

    Pillow rounds to 8 bits between its two passes, so their order shows in the pixels. From version 13, its C
    starts with the vertical one when the height shrinks most.
    """
    if resample in (BILINEAR + LIKE_TORCH, BICUBIC + LIKE_TORCH):
        return _pass_order(resample - LIKE_TORCH)
    if _import_error is not None or resample > MKS2021 or resample not in list(Image.Resampling):
        return None
    return next((order for order in (True, False) if _equals_pillow(resample, order)), None)


def _equals_pillow(resample: int, order: bool) -> bool:
    """Whether the kernel resizes noise exactly as Pillow's C does."""
    for (height, width, new_height, new_width, part), mode in itertools.product(_PROBES, ("L", "RGB")):
        noise = hashlib.shake_128(b"potluck").digest(height * width * len(mode))
        image = Image.frombytes(mode, (width, height), noise)
        resized = image.im.resize((new_width, new_height), resample, part or (0, 0, width, height))
        expected = image._new(resized).tobytes()
        out, size = bytearray(len(expected)), (new_height, new_width)
        geometry = (height, width, len(mode)), (0, 0, height, width), size, resample, (0, 0, *size)
        _native.render(noise, *geometry, False, False, out, False, None, part, order, path)
        if out != expected:
            return False
    return True

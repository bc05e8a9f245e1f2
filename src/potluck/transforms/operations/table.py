"""The table of operations: for each, Pillow's own code and the kernel that gives the same pixels faster.

An operation's arguments are plain numbers and bytes, which `calls.py` has checked. Sizes are (width, height).
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ImageFilter

from potluck.transforms import kernels
from potluck.transforms.kernels import Shape, colour, edits, geometry
from potluck.transforms.operations.packing import (
    CHANNELS,
    PLAIN_MODES,
    Storage,
    filled,
    packed,
    pillow_blend,
    unpacked,
)

AFFINE, PERSPECTIVE = 0, 2  # As Pillow numbers them.
SMOOTH = ((3, 3), 13.0, 0.0, (1.0, 1.0, 1.0, 1.0, 5.0, 1.0, 1.0, 1.0, 1.0))  # What `Sharpness` blends with.

_NOISE_SIZE = (37, 29)


@dataclass(eq=False, repr=False)
class Operation:
    """One way of making an image from another."""

    name: str
    # Given Pillow's storage and the arguments. None if only a shortcut records it, whose own check covers it.
    by_pillow: Callable[..., Storage] | None = None
    # Given packed pixels, their shape and the arguments.
    kernel: Callable[..., memoryview | None] | None = None
    # Given a mode, returns the arguments with which the kernel is compared with Pillow before its first use.
    examples: Callable[[str], Sequence[tuple[Any, ...]]] = lambda mode: ()
    in_place: bool = True  # Whether the kernel changes its input. If not, it returns new pixels.
    modes: Sequence[str] = PLAIN_MODES  # Those that the kernel takes.
    takes: Callable[..., bool] = lambda shape, *arguments: True  # Whether it takes a shape and arguments.

    def has_kernel(self, mode: str, shape: Shape, arguments: tuple[Any, ...]) -> bool:
        is_usable = mode in self.modes and not kernels.unavailable() and self.matches_pillow
        return is_usable and self.takes(shape, *arguments)

    @functools.cached_property
    def matches_pillow(self) -> bool:
        if self.kernel is None:
            return False
        try:
            return all(self._agrees(mode, example) for mode in self.modes for example in self.examples(mode))
        except (AttributeError, TypeError, ValueError):  # This Pillow has other methods or arguments.
            return False

    def _agrees(self, mode: str, arguments: tuple[Any, ...]) -> bool:
        assert self.by_pillow is not None
        assert self.kernel is not None
        pixels = _noise(mode, b"first")
        expected = packed(self.by_pillow(unpacked(pixels, mode, _NOISE_SIZE), *arguments))
        result = self.kernel(pixels, (*reversed(_NOISE_SIZE), CHANNELS[mode]), *arguments)
        return bytes(result or pixels) == bytes(expected)


def _noise(mode: str, seed: bytes) -> memoryview:
    size = _NOISE_SIZE[0] * _NOISE_SIZE[1] * CHANNELS[mode]
    return memoryview(bytearray(hashlib.shake_128(seed).digest(size)))


def _colour(mode: str) -> bytes:
    return b"\x09\x50\xc8\x70"[: CHANNELS[mode]]


def _crop(pixels: memoryview, shape: Shape, left: int, top: int, width: int, height: int) -> memoryview:
    part = np.ndarray(shape, np.uint8, pixels)[top : top + height, left : left + width]
    return part.flatten().data


def _place_by_pillow(storage: Storage, size: tuple[int, int], left: int, top: int, fill: bytes) -> Storage:
    canvas = filled(storage.mode, size, fill)
    canvas.paste(storage, (left, top, left + storage.size[0], top + storage.size[1]))
    return canvas


def _warp_by_pillow(storage: Storage, size: tuple[int, int], matrix: Any, resample: int, fill: bytes) -> Any:
    canvas = filled(storage.mode, size, fill)
    canvas.transform((0, 0, *size), storage, AFFINE if len(matrix) == 6 else PERSPECTIVE, matrix, resample, 0)
    return canvas


def _warp_examples(mode: str) -> list[tuple[Any, ...]]:
    turn, scale = (0.9, -0.45, 6.1, 0.45, 0.9, -4.3), (1.3, 0.0, -2.7, 0.0, 0.7, 1.2)
    filters = [kernels.NEAREST, kernels.BILINEAR, kernels.BICUBIC][: 1 if mode == "P" else 3]
    matrices = (turn, scale, (*turn, 0.003, -0.002))
    return [((31, 33), matrix, resample, _colour(mode)) for matrix in matrices for resample in filters]


def _takes_filter(shape: Shape, size: tuple[int, int], scale: float, offset: float, weights: Any) -> bool:
    largest = max(abs(offset), *(abs(weight / scale) for weight in weights))
    return size == (3, 3) and min(shape[:2]) >= 3 and largest <= colour.MAX_WEIGHT


def _pad_by_copying(pixels: memoryview, shape: Shape, border: tuple[int, ...], mode: Any) -> memoryview:
    (height, width, channels), (left, top, right, bottom) = shape, border
    rows: Any = np.ndarray((height, width * channels), np.uint8, pixels)
    rows = rows.take(_copied_bytes(width, left, right, channels, mode), axis=1)
    return memoryview(rows.take(_copied_bytes(height, top, bottom, 1, mode), axis=0).reshape(-1))


@functools.lru_cache(maxsize=64)
def _copied_bytes(length: int, before: int, after: int, channels: int, mode: Any) -> Any:
    """Return, for each byte along a padded axis, the index of the byte that it copies."""
    places = np.arange(length * channels).reshape(length, channels)
    return np.pad(places, ((before, after), (0, 0)), mode).reshape(-1)


def _factors(mode: str) -> list[tuple[float]]:
    return [(0.3,), (1.7,), (-0.4,)]


# A canvas of one colour, which has no input.
FILL = Operation("new")

# In modes L, P and RGB these three are fused into one call of `kernels.render`, which has its own check.
CROP = Operation(
    "crop",
    lambda storage, left, top, width, height: storage.crop((left, top, left + width, top + height)),
    _crop,
    lambda mode: [(3, 2, 20, 9)],
    in_place=False,
    modes=tuple(CHANNELS),
)
RESIZE = Operation(
    "resize",
    lambda storage, size, resample, part: storage.resize(size, resample, part or (0, 0, *storage.size)),
)
FLIP = Operation("flip", lambda storage, method: storage.transpose(method))

PLACE = Operation(
    "paste",
    _place_by_pillow,
    lambda pixels, shape, size, *more: geometry.place(pixels, shape, size[::-1], *more),
    lambda mode: [((45, 20), 3, -4, _colour(mode))],
    in_place=False,
    modes=("L", "P", "RGB", "RGBA"),
)
TRANSPOSE = Operation(
    "transpose",
    lambda storage, method: storage.transpose(method),
    geometry.transpose,
    lambda mode: [(method,) for method in (2, 4, 5, 6)],
    in_place=False,
    modes=("L", "P", "RGB"),
)
REDUCE = Operation(
    "reduce",
    lambda storage, factor, box: storage.reduce(factor, box),
    geometry.reduce,
    lambda mode: [(factor, (1, 2, 36, 29)) for factor in ((2, 2), (3, 3), (1, 4), (5, 5), (7, 2))],
    in_place=False,
)
WARP = Operation(
    "transform",
    _warp_by_pillow,
    lambda pixels, shape, size, *more: geometry.warp(pixels, shape, size[::-1], *more),
    _warp_examples,
    in_place=False,
    modes=("L", "P", "RGB"),
    takes=lambda shape, size, matrix, resample, fill: geometry.can_warp(shape, size[::-1], matrix, resample),
)
CONVERT = Operation(
    "convert",
    lambda storage, mode, new_mode: storage.convert(new_mode),
    colour.convert,
    lambda mode: [pair for pair in colour.CONVERSIONS if pair[0] == mode],
    in_place=False,
    modes=("L", "RGB", "RGBA", "HSV"),
    takes=lambda shape, *modes: modes in colour.CONVERSIONS,
)
POINT = Operation(
    "point",
    lambda storage, table: storage.point(list(table), None),
    colour.point,
    lambda mode: [(bytes(_noise(mode, b"table")[: 256 * CHANNELS[mode]]),)],
)
GAUSSIAN_BLUR = Operation(
    "GaussianBlur",
    lambda storage, *radii: storage.gaussian_blur(radii),
    colour.gaussian_blur,
    lambda mode: [(0.3, 1.9), (7.5, 0.0)],
)
BOX_BLUR = Operation(
    "BoxBlur", lambda storage, *radii: storage.box_blur(radii), colour.box_blur, lambda mode: [(1.0, 2.6)]
)
UNSHARP_MASK = Operation(
    "UnsharpMask",
    lambda storage, *arguments: storage.unsharp_mask(*arguments),
    colour.unsharp_mask,
    lambda mode: [(2.0, 150, 3)],
)
FILTER = Operation(
    "filter",
    lambda storage, *arguments: storage.filter(*arguments),
    lambda pixels, shape, size, *more: colour.filter_3x3(pixels, shape, *more),
    lambda mode: [
        SMOOTH,
        ImageFilter.EMBOSS.filterargs,
        ((3, 3), 0.7, 3.3, tuple(np.arange(-0.3, 0.55, 0.1))),
    ],
    takes=_takes_filter,
)

# The four kinds of `Image.blend`: with another image, a colour, the image's own grey or a smoothed copy.
BLEND = Operation(
    "blend",
    lambda storage, other, factor: pillow_blend(unpacked(other, storage.mode, storage.size), storage, factor),
    colour.blend,
    lambda mode: [(_noise(mode, b"other"), factor) for (factor,) in _factors(mode)],
)
FADE = Operation(
    "fade",
    lambda storage, fill, factor: pillow_blend(filled(storage.mode, storage.size, fill), storage, factor),
    colour.fade,
    lambda mode: [(_colour(mode), factor) for (factor,) in _factors(mode)],
)
SATURATE = Operation(
    "saturate",
    lambda storage, factor: pillow_blend(storage.convert("L").convert("RGB"), storage, factor),
    lambda pixels, shape, factor: colour.enhance(pixels, shape, colour.TOWARDS_OWN_GREY, factor),
    _factors,
    modes=("RGB",),
)
SHARPEN = Operation(
    "sharpen",
    lambda storage, factor: pillow_blend(storage.filter(*SMOOTH), storage, factor),
    colour.sharpen,
    _factors,
)

# What the libraries do by reading the pixels, or through NumPy or torch. A shortcut needs no pixels for them.
CONTRAST = Operation(
    "contrast", kernel=lambda pixels, shape, by: colour.enhance(pixels, shape, colour.TOWARDS_MEAN_GREY, by)
)
HUE = Operation("hue", kernel=colour.turn_hue)
GREY = Operation("grey", kernel=colour.make_grey)
SPREAD = Operation("spread", kernel=edits.spread)
CONVOLVE = Operation("convolve", kernel=edits.blur)
PAD_BY_COPYING = Operation("pad", kernel=_pad_by_copying, in_place=False)

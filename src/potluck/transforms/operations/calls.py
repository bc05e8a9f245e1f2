"""Turning the calls that Pillow makes on an image's storage into operations.

Each function takes a recording and a call's own arguments, and returns the recording of the result. It raises
one of `REFUSALS` for any call that might fail or that it doesn't know, which Pillow then makes at once.
"""

import functools
import operator
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from potluck.transforms import kernels
from potluck.transforms.kernels import colour
from potluck.transforms.operations import table
from potluck.transforms.operations.packing import CHANNELS, PLAIN_MODES, filled, packed, pillow_fill
from potluck.transforms.operations.recording import Recording

REFUSALS = (TypeError, ValueError, OverflowError)
LONGEST = 1 << 15  # Of a result's side. Allocating more may fail, which has to happen at the call.
MOST_PIXELS = 1 << 27

_FILTERS = frozenset(map(int, Image.Resampling))
_WARP_FILTERS = (kernels.NEAREST, kernels.BILINEAR, kernels.BICUBIC)
_FLIPS, _HALF_TURN = (0, 1), 3  # As `Image.Transpose` numbers them.
_NUMBERS = (int, float, np.integer, np.floating)
_FARTHEST = 1 << 20


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _integers(values: Any) -> tuple[int, ...]:
    _require(type(values) in (tuple, list))
    return tuple(map(operator.index, values))


def _numbers(values: Iterable[Any], low: float, high: float) -> tuple[float, ...]:
    _require(type(values) in (tuple, list))
    _require(all([isinstance(value, _NUMBERS) and low <= value <= high for value in values]))  # noqa: C419
    return tuple(map(float, values))


def _size(size: Any) -> tuple[int, int]:
    width, height = _integers(size)
    _require(0 < width <= LONGEST and 0 < height <= LONGEST and width * height <= MOST_PIXELS)
    return width, height


def fill(mode: Any, size: Any, ink: Any = 0) -> Recording:
    _require(type(mode) is str and mode in CHANNELS)
    return Recording(mode, _size(size), table.FILL, (bytes(packed(pillow_fill(mode, (1, 1), ink))),))


def crop(image: Recording, box: Any) -> Recording:
    left, top, right, bottom = box
    _require(abs(left) < _FARTHEST > abs(top))
    width, height = _size((right - left, bottom - top))
    return image.cropped(operator.index(left), operator.index(top), width, height)


def resize(image: Recording, size: Any, resample: Any, box: Any) -> Recording:
    size, resample, (width, height) = _size(size), operator.index(resample), image.size
    _require(resample in _FILTERS and (image.mode != "P" or resample == kernels.NEAREST))
    part = None
    if not (type(box) is tuple and {*map(type, box)} == {int} and box == (0, 0, width, height)):
        left, top, right, bottom = part = tuple(np.array(_numbers(box, 0, _FARTHEST), np.float32).tolist())
        _require(left < right <= width and top < bottom <= height)
    return image.then(table.RESIZE, size, resample, part, size=size)


def reduce(image: Recording, factor: Any, box: Any) -> Recording:
    (across, down), (left, top, right, bottom) = factor, box = _size(factor), _integers(box)
    _require(image.mode != "P" and 0 <= left < right <= image.size[0] and 0 <= top < bottom <= image.size[1])
    return image.then(
        table.REDUCE, factor, box, size=(-((left - right) // across), -((top - bottom) // down))
    )


def transpose(image: Recording, method: Any) -> Recording:
    if (method := operator.index(method)) in _FLIPS:
        return image.then(table.FLIP, method)
    if method == _HALF_TURN:
        return transpose(transpose(image, 0), 1)
    _require(method in (2, 4, 5, 6))
    return image.then(table.TRANSPOSE, method, size=(image.size[1], image.size[0]))


def convert(image: Recording, mode: Any, dither: Any) -> Recording:
    _require(type(mode) is str and isinstance(dither, int) and 0 <= dither <= 3)
    if image.operation is table.FILL:
        return Recording(mode, image.size, table.FILL, (_converted(image.mode, mode, *image.arguments),))
    _converted(image.mode, mode, bytes(CHANNELS[image.mode]))
    return image.then(table.CONVERT, image.mode, mode, mode=mode)


@functools.lru_cache(maxsize=1024)
def _converted(mode: str, new_mode: str, pixel: bytes) -> bytes:
    """Convert one pixel. This raises for the modes between which Pillow has no direct conversion."""
    _require(new_mode in CHANNELS and "P" not in (mode, new_mode))
    return bytes(packed(filled(mode, (1, 1), pixel).convert(new_mode)))


def point(image: Recording, levels: Any, mode: Any) -> Recording:
    _require(mode is None and image.mode != "P" and type(levels) is list)
    _require(len(levels) == 256 * CHANNELS[image.mode])
    if not 0 <= min(levels) <= max(levels) <= 255:  # Pillow clips them.
        levels = np.clip(array("i", levels), 0, 255).tolist()
    return image.then(table.POINT, bytes(levels))


def _blur(operation: table.Operation, image: Recording, radii: Any) -> Recording:
    across, down = _numbers(radii, 0, colour.MAX_RADIUS)
    _require(image.mode in PLAIN_MODES)
    return image.then(operation, across, down)


def unsharp_mask(image: Recording, radius: Any, percent: Any, threshold: Any) -> Recording:
    strengths = _integers((percent, threshold))
    _require(image.mode in PLAIN_MODES and max(map(abs, strengths)) <= 100_000)
    return image.then(table.UNSHARP_MASK, *_numbers([radius], 0, colour.MAX_RADIUS), *strengths)


def convolve(image: Recording, size: Any, scale: Any, offset: Any, weights: Any) -> Recording:
    size, weights = _size(size), _numbers(weights, -1e6, 1e6)
    scale, offset = _numbers((scale, offset), -1e6, 1e6)
    _require(image.mode in PLAIN_MODES and size in ((3, 3), (5, 5)) and len(weights) == size[0] ** 2)
    _require(abs(scale) > 1e-6)
    return image.then(table.FILTER, size, scale, offset, weights)


def paste(canvas: Recording, image: Recording, box: Any) -> Recording:
    """Record pasting onto a canvas of one colour, which is how Pillow pads."""
    left, top, right, bottom = _integers(box)
    _require(canvas.operation is table.FILL and canvas.mode == image.mode)
    _require((right - left, bottom - top) == image.size and abs(left) < _FARTHEST > abs(top))
    return image.then(table.PLACE, canvas.size, left, top, *canvas.arguments, size=canvas.size)


def transform(canvas: Recording, image: Recording, box: Any, *how: Any) -> Recording:
    """Record warping an image onto the whole of a canvas of one colour."""
    method, matrix, resample, clears = how
    (method, resample), matrix = _integers((method, resample)), _numbers(matrix, -1e6, 1e6)
    _require(canvas.operation is table.FILL and canvas.mode == image.mode and type(clears) is bool)
    _require((method, len(matrix)) in ((table.AFFINE, 6), (table.PERSPECTIVE, 8)))
    _require(_integers(box) == (0, 0, *canvas.size) and resample in _WARP_FILTERS)
    ink = bytes(CHANNELS[image.mode]) if clears else canvas.arguments[0]
    return image.then(table.WARP, canvas.size, matrix, resample, ink, size=canvas.size)


def blend(other: Recording, image: Recording, factor: Any) -> Recording:
    """Record `Image.blend`. The duller image that `ImageEnhance` makes is recognised, and never computed."""
    (factor,) = _numbers([factor], -colour.MAX_BLEND_FACTOR, colour.MAX_BLEND_FACTOR)
    _require(image.mode in PLAIN_MODES and (other.mode, other.size) == (image.mode, image.size))
    grey = other.parent if other.operation is table.CONVERT else None
    if other.operation is table.FILL:
        return image.then(table.FADE, *other.arguments, factor)
    if grey and grey.operation is table.CONVERT and grey.mode == "L" and grey.parent is image:
        return image.then(table.SATURATE, factor)
    if other.operation is table.FILTER and other.parent is image and other.arguments == table.SMOOTH:
        return image.then(table.SHARPEN, factor)
    other.children += 1
    blended = image.then(table.BLEND, other, factor)
    blended.length = max(image.length, other.length) + 1
    if other.key() is None:
        blended.origin = None
    return blended


# The methods of the storage that return a new image, by their names there.
METHODS: dict[str, Callable[..., Recording]] = {
    "crop": crop,
    "resize": resize,
    "reduce": reduce,
    "transpose": transpose,
    "convert": convert,
    "point": point,
    "gaussian_blur": functools.partial(_blur, table.GAUSSIAN_BLUR),
    "box_blur": functools.partial(_blur, table.BOX_BLUR),
    "unsharp_mask": unsharp_mask,
    "filter": convolve,
}

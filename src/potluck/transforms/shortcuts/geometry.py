"""torchvision's crops, resizes and flips, as operations on a view.

Each function reads a step's current parameters, and returns its operation or the reason why it has none.
An operation may still refuse an image, with a reason, but only before it has drawn any random number.
"""

import functools
from collections.abc import Callable
from typing import Any

from potluck.transforms import kernels
from potluck.transforms.operations.calls import LONGEST
from potluck.transforms.shortcuts import draws, options
from potluck.transforms.shortcuts.padding import read_border, read_fill, read_padding
from potluck.transforms.shortcuts.view import View

ViewOp = Callable[[View], str | None]

FILTERS: dict[object, int] = {"bilinear": kernels.BILINEAR, "bicubic": kernels.BICUBIC}
_OTHER_FILTER = "only bilinear and bicubic with antialiasing have kernels"
OTHER_PADDING = "its padding has no kernel"
UNSUITED = "its size or fill doesn't suit the image"
OTHER_SIZE = "its size is not plain positive integers"


def _filter(step: Any) -> int | None:
    mode = step.interpolation
    if step.antialias is False:  # The library warns about it.
        return None
    if type(mode) is str:
        return FILTERS.get(mode) if options.is_v2(step) else None
    if type(mode) is int:
        return mode if mode in FILTERS.values() else None
    return FILTERS.get(mode._value_) if type(mode).__name__ == "InterpolationMode" else None


def resize(step: Any) -> ViewOp | str:
    size, limit = step.size, step.max_size
    if (resample := _filter(step)) is None:
        return _OTHER_FILTER
    if options.is_size(size) and limit is None:
        height, width = size
        return lambda view: view.resize(height, width, resample)
    side = size[0] if type(size) in (list, tuple) and len(size) == 1 else size
    if not options.is_length(side) or not (limit is None or (type(limit) is int and limit > side)):
        return OTHER_SIZE

    def op(view: View) -> str | None:
        short, long = side, int(side * max(view.height, view.width) / min(view.height, view.width))
        if limit is not None and long > limit:
            short, long = int(limit * short / long), limit
        if not short:
            return OTHER_SIZE
        height, width = (long, short) if view.width <= view.height else (short, long)
        view.resize(height, width, resample)
        return None

    return op


def random_resized_crop(step: Any) -> ViewOp | str:
    if (resample := _filter(step)) is None:
        return _OTHER_FILTER
    if not options.is_size(step.size):
        return OTHER_SIZE
    if not (options.is_range(step.scale) and options.is_range(step.ratio) and step.ratio[0] > 1e-6):
        return "its scale or ratio is not a plain range"
    (height, width), scale, ratio = step.size, tuple(step.scale), tuple(step.ratio)
    log_ratio = step._log_ratio.tolist() if options.is_v2(step) else draws.logarithms(*ratio)

    def op(view: View) -> None:
        view.crop(*draws.resized_crop_box(view.height, view.width, scale, ratio, log_ratio))
        view.resize(height, width, resample)

    return op


def center_crop(step: Any) -> ViewOp | str:
    if not options.is_size(step.size):
        return OTHER_SIZE
    height, width = step.size
    return OTHER_SIZE if max(step.size) > LONGEST else lambda view: _crop_centre(view, height, width)


def _crop_centre(view: View, height: int, width: int) -> None:
    if height > view.height or width > view.width:
        down, across = max(0, height - view.height), max(0, width - view.width)
        view.pad((across // 2, down // 2, (across + 1) // 2, (down + 1) // 2), (0,))
        if (view.height, view.width) == (height, width):
            return
    view.crop(round((view.height - height) / 2), round((view.width - width) / 2), height, width)


def pad(step: Any) -> ViewOp | str:
    border, fill = read_border(step.padding, parsed=False), read_fill(step, options.is_v2(step))
    if border is None or fill is None:
        return OTHER_PADDING
    (left, top, right, bottom), levels = border, 0 if isinstance(fill, str) else len(fill)

    def op(view: View) -> str | None:
        if max(top + view.height + bottom, left + view.width + right) > LONGEST or levels > view.channels:
            return UNSUITED
        view.pad(border, fill)
        return None

    return op


def random_crop(step: Any) -> ViewOp | str:
    if not options.is_size(step.size):
        return OTHER_SIZE
    (height, width), v2 = step.size, options.is_v2(step)
    if (padding := read_padding(step, v2)) is None:
        return OTHER_PADDING
    levels = 0 if isinstance(padding.fill, str) else len(padding.fill)

    def op(view: View) -> str | None:
        border = padding.border_for((view.height, view.width), height, width)
        left, top, right, bottom = border or (0, 0, 0, 0)
        below, beside = top + view.height + bottom - height, left + view.width + right - width
        if not (0 <= below <= LONGEST - height and 0 <= beside <= LONGEST - width) or levels > view.channels:
            return UNSUITED
        if border and not v2:  # v1 pads before it draws, which shows when the file is bad.
            view.load()
        # v1 draws for both axes even if one has no room, and v2 doesn't.
        if (below and beside) if v2 else (below or beside):
            down, across = draws.two_up_to(below, beside)
        else:
            down, across = below and draws.up_to(below), beside and draws.up_to(beside)
        if border:
            view.pad(border, padding.fill)
        if below or beside or not v2:
            view.crop(down, across, height, width)
        return None

    return op


def _flip(horizontally: bool, step: Any) -> ViewOp | str:
    if not options.is_probability(probability := step.p):
        return options.OTHER_PROBABILITY
    return lambda view: view.flip(horizontally) if draws.happens(probability) else None


horizontal_flip, vertical_flip = functools.partial(_flip, True), functools.partial(_flip, False)

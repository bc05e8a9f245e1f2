"""torchvision's crops, resizes and flips, as operations on a view.

Each function reads the step's parameters as they are now. It either carries the step out and returns None,
or says why not, before it has drawn any random number. Boxes are drawn by the step's own code.
"""

from typing import Any

import torch

from potluck.steps import kernels
from potluck.steps.view import View

_FILTERS: dict[object, int] = {"bilinear": kernels.BILINEAR, "bicubic": kernels.BICUBIC}
_OTHER_FILTER = "only bilinear and bicubic with antialiasing have kernels"
_OTHER_SIZE = "its size is not plain positive integers"
_PADS = "it pads the image"


def _filter(step: Any, names_allowed: bool) -> int | None:
    mode = step.interpolation
    if step.antialias is False:  # The library warns about it.
        return None
    if type(mode) is str:
        return _FILTERS.get(mode) if names_allowed else None
    if type(mode) is int:
        return mode if mode in _FILTERS.values() else None
    return _FILTERS.get(mode.value) if type(mode).__name__ == "InterpolationMode" else None


def _is_v2(step: Any) -> bool:
    return hasattr(type(step), "make_params")


def _lengths(size: object, *counts: int) -> bool:
    return (
        isinstance(size, list | tuple)
        and len(size) in counts
        and all(type(side) is int and side > 0 for side in size)
    )


def resize(step: Any, view: View) -> str | None:
    size, limit = [step.size] if type(step.size) is int else step.size, step.max_size
    if (resample := _filter(step, _is_v2(step))) is None:
        return _OTHER_FILTER
    if _lengths(size, 2) and limit is None:
        view.resize(size[0], size[1], resample)
        return None
    if not _lengths(size, 1) or not (limit is None or (type(limit) is int and limit > size[0])):
        return _OTHER_SIZE
    short, long = size[0], int(size[0] * max(view.height, view.width) / min(view.height, view.width))
    if limit is not None and long > limit:
        short, long = int(limit * short / long), limit
    if not short:
        return _OTHER_SIZE
    height, width = (long, short) if view.width <= view.height else (short, long)
    view.resize(height, width, resample)
    return None


def random_resized_crop(step: Any, view: View) -> str | None:
    if (resample := _filter(step, _is_v2(step))) is None:
        return _OTHER_FILTER
    if not _lengths(step.size, 2):
        return _OTHER_SIZE
    if _is_v2(step):
        view.crop(**step.make_params([view.stand_in()]))
    else:
        view.crop(*step.get_params(view.stand_in(), step.scale, step.ratio))
    view.resize(step.size[0], step.size[1], resample)
    return None


def center_crop(step: Any, view: View) -> str | None:
    if not _lengths(step.size, 2):
        return _OTHER_SIZE
    height, width = step.size
    if height > view.height or width > view.width:
        return _PADS
    view.crop(round((view.height - height) / 2), round((view.width - width) / 2), height, width)
    return None


def random_crop(step: Any, view: View) -> str | None:
    if not _lengths(step.size, 2):
        return _OTHER_SIZE
    height, width = step.size
    if step.padding is not None or height > view.height or width > view.width:
        return _PADS
    if not _is_v2(step):
        view.crop(*step.get_params(view.stand_in(), step.size))
    elif (drawn := step.make_params([view.stand_in()]))["needs_crop"]:
        view.crop(drawn["top"], drawn["left"], height, width)
    return None


def _flip(step: Any, view: View, horizontally: bool) -> str | None:
    if not isinstance(step.p, int | float) or not 0 <= step.p <= 1:
        return "its probability is not a number from 0 to 1"
    if torch.rand(1) < step.p:
        view.flip(horizontally=horizontally)
    return None


def horizontal_flip(step: Any, view: View) -> str | None:
    return _flip(step, view, horizontally=True)


def vertical_flip(step: Any, view: View) -> str | None:
    return _flip(step, view, horizontally=False)

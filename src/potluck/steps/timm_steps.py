"""timm's random crop, as an operation on a view. timm is never imported: its step is here if it is in use."""

from typing import Any

from PIL import Image

from potluck.steps import chances, kernels
from potluck.steps.geometry import Move, is_range
from potluck.steps.view import View

_FILTERS = {"bilinear": kernels.BILINEAR, "bicubic": kernels.BICUBIC}


def _filter(mode: Any) -> int | None:
    return _FILTERS.get(mode._value_) if type(mode).__name__ == "InterpolationMode" else None


def random_resized_crop(step: Any) -> Move | str:
    several = type(step.interpolation) in (list, tuple)
    modes = step.interpolation if several else [step.interpolation]
    filters = [number for mode in modes if (number := _filter(mode))]
    if not filters or len(filters) < len(modes):
        return "only bilinear and bicubic have kernels"
    size, scale, ratio = step.size, step.scale, step.ratio
    if not (type(size) is tuple and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        return "its size is not plain positive integers"
    if not (is_range(scale) and is_range(ratio) and ratio[0] > 1e-6):
        return "its scale or ratio is not a plain range"

    def move(view: View) -> None:
        outline = Image.Image()  # The step's own draws ask only for the size.
        outline._size = (view.width, view.height)
        box = step.get_params(outline, scale, ratio)
        resample = chances.python_random(step).choice(filters) if several else filters[0]
        view.crop(*box)
        view.resize(size[0], size[1], resample)

    return move

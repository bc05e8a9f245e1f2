"""torchvision's `ColorJitter`, as operations on a view. See `geometry` for what a move is."""

from typing import Any

import torch
from PIL import ImageEnhance

from potluck.steps import draws, kernels
from potluck.steps.geometry import Move, is_range
from potluck.steps.originals import Watch
from potluck.steps.view import View

_ADJUSTMENTS = {
    "brightness": kernels.TOWARDS_BLACK,
    "contrast": kernels.TOWARDS_MEAN_GREY,
    "saturation": kernels.TOWARDS_OWN_GREY,
}


def _classes() -> list[type]:
    return [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]


_CLASSES = [cls for cls in _classes() if cls.__module__ == ImageEnhance.__name__]
_ENHANCERS = [Watch(cls, ("__init__", "enhance")) for cls in _CLASSES]


def color_jitter(step: Any) -> Move | str:
    if step.hue is not None:
        return "a change of hue has no kernel"
    if not all(watch.intact() for watch in _ENHANCERS) or _classes() != _CLASSES:
        return "Pillow's ImageEnhance has been patched"
    ranges = {number: getattr(step, name) for number, name in enumerate(_ADJUSTMENTS)}
    ranges = {number: bounds for number, bounds in ranges.items() if bounds is not None}
    if not all(is_range(bounds) and bounds[1] <= kernels.MAX_BLEND_FACTOR for bounds in ranges.values()):
        return "its ranges are not plain numbers"
    ranges, towards = (
        {number: tuple(bounds) for number, bounds in ranges.items()},
        list(_ADJUSTMENTS.values()),
    )

    def move(view: View) -> str | None:
        if view.has_transparency:
            return "the image has a transparent colour"
        order = torch.randperm(len(_ADJUSTMENTS) + 1).tolist()  # The hue has its turn even when it is off.
        factors = {number: draws.between(*bounds) for number, bounds in ranges.items()}
        for number in order:
            if number in factors:
                view.blend(towards[number], factors[number])
        return None

    return move

"""torchvision's `ColorJitter`, as operations on a view. See `geometry` for what a move is."""

from typing import Any

import torch

from potluck.steps import draws, kernels
from potluck.steps.geometry import Move, is_range
from potluck.steps.view import View

_ADJUSTMENTS = {
    "brightness": kernels.TOWARDS_BLACK,
    "contrast": kernels.TOWARDS_MEAN_GREY,
    "saturation": kernels.TOWARDS_OWN_GREY,
}


def color_jitter(step: Any) -> Move | str:
    if step.hue is not None:
        return "a change of hue has no kernel"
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

"""timm's crops and resizes, as operations on a view. `geometry.py` explains the functions.

timm is never imported: its steps are here if it is in use. Their own code makes the draws.
"""

from collections.abc import Callable
from typing import Any

from PIL import Image

from potluck.context.originals import LIBRARIES, Bypassed
from potluck.transforms.rules import draws, geometry
from potluck.transforms.rules.geometry import ViewOp
from potluck.transforms.rules.options import is_probability, is_range, is_size
from potluck.transforms.views.padding import Fill, read_fill
from potluck.transforms.views.view import View

MODULE = "timm.data.transforms"

_OTHER_FILTER = "only bilinear and bicubic have kernels"
_BYPASSED = Bypassed({(MODULE, None): ("center_crop_or_pad", "crop_or_pad")}, LIBRARIES | {"timm"})


def _filter_choice(step: Any) -> Callable[[], int] | None:
    """Return a function that gives the step's filter, and draws it if the step has several."""
    several = type(step.interpolation) in (list, tuple)
    modes = step.interpolation if several else [step.interpolation]
    names = [mode._value_ if type(mode).__name__ == "InterpolationMode" else None for mode in modes]
    if not names or not all(name in geometry.FILTERS for name in names):
        return None
    filters = [geometry.FILTERS[name] for name in names]
    return lambda: draws.python_random(step).choice(filters) if several else filters[0]


def _empty_image(view: View) -> Image.Image:
    """Make an image with no pixels for timm's `get_params`, which reads only the size and the mode."""
    image = Image.Image()
    image._mode, image._size = view.mode, (view.width, view.height)
    return image


def random_resized_crop(step: Any) -> ViewOp | str:
    if (resample := _filter_choice(step)) is None:
        return _OTHER_FILTER
    size, scale, ratio = step.size, step.scale, step.ratio
    if not is_size(size):
        return geometry.OTHER_SIZE
    if not (is_range(scale) and is_range(ratio) and ratio[0] > 1e-6):
        return "its scale or ratio is not a plain range"

    def op(view: View) -> None:
        box, chosen = step.get_params(_empty_image(view), scale, ratio), resample()
        view.crop(*box)
        view.resize(size[0], size[1], chosen)

    return op


def resize_keep_ratio(step: Any) -> ViewOp | str:
    if (resample := _filter_choice(step)) is None:
        return _OTHER_FILTER
    if not is_size(step.size):
        return geometry.OTHER_SIZE
    scaling = (step.random_scale_prob, step.random_scale_range, step.random_scale_area)
    stretching = (step.random_aspect_prob, step.random_aspect_range)
    shares = all(map(is_probability, (step.longest, scaling[0], stretching[0])))
    if not (shares and is_range(scaling[1]) and is_range(stretching[1]) and type(scaling[2]) is bool):
        return "its parameters are not plain numbers in range"

    def op(view: View) -> None:
        height, width = step.get_params(_empty_image(view), step.size, step.longest, *scaling, *stretching)
        view.resize(height, width, resample())

    return op


def _crop_or_pad(step: Any, crop: Callable[[View, int, int, Fill], None]) -> ViewOp | str:
    if not _BYPASSED.intact():
        return "timm's crops have been patched"
    if not is_size(step.size) or max(step.size) > geometry.LONGEST:
        return geometry.OTHER_SIZE
    if (fill := read_fill(step, v2=False)) is None:
        return geometry.OTHER_PADDING
    (height, width), levels = step.size, 0 if isinstance(fill, str) else len(fill)

    def op(view: View) -> str | None:
        if levels > view.channels:
            return geometry.UNSUITED
        crop(view, height, width, fill)
        return None

    return op


def center_crop_or_pad(step: Any) -> ViewOp | str:
    return _crop_or_pad(step, geometry.crop_centre)


def random_crop_or_pad(step: Any) -> ViewOp | str:
    def crop(view: View, height: int, width: int, fill: Fill) -> None:
        top, left = step.get_params(_empty_image(view), (height, width))
        beyond = (-left, -top, left + width - view.width, top + height - view.height)
        if max(beyond) > 0:
            before, above, after, below = (max(side, 0) for side in beyond)
            view.pad((before, above, after, below), fill)
        view.crop(max(top, 0), max(left, 0), height, width)

    return _crop_or_pad(step, crop)

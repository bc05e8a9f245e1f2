"""torchvision's changes of colour and tone, as operations on a view. `geometry.py` explains the functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import ImageEnhance, ImageFilter

from potluck.context.originals import Bypassed, PatchDetector
from potluck.transforms.kernels.colour import MAX_BLEND_FACTOR
from potluck.transforms.operations import table
from potluck.transforms.shortcuts import draws, options, tensor_colour
from potluck.transforms.shortcuts.geometry import ViewOp
from potluck.transforms.shortcuts.tensor_ops import TensorOps
from potluck.transforms.shortcuts.view import View

PATCHED = "the colour functions of torchvision or Pillow have been patched"
TRANSPARENT = "the image has a transparent colour"
_OTHER_MODE = "it changes the image's mode"

_ADJUSTMENTS = ("brightness", "contrast", "saturation")
_TONES = ("solarize", "posterize", "invert", "autocontrast", "equalize")
_FUNCTIONS = (*_TONES, "adjust_hue", "adjust_sharpness", "rgb_to_grayscale", "to_grayscale")
_BYPASSED = Bypassed(
    {
        ("torchvision.transforms.functional", None): _FUNCTIONS,
        ("torchvision.transforms._functional_pil", None): _FUNCTIONS,
        ("torchvision.transforms.v2.functional", None): _FUNCTIONS,
        ("PIL.ImageOps", None): _TONES,
        ("PIL.Image", None): ("merge", "fromarray", "new"),
        ("PIL.Image", "Image"): ("convert", "split", "point", "histogram", "filter"),
    }
)


def _classes() -> list[type]:
    return [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness]


_CLASSES = [cls for cls in _classes() if cls.__module__ == ImageEnhance.__name__]
_ENHANCERS = [PatchDetector(cls, ("__init__", "enhance")) for cls in _CLASSES]


def is_intact() -> bool:
    return (
        all(watch.intact() for watch in _ENHANCERS)
        and _classes() == _CLASSES
        and _BYPASSED.intact()
        and getattr(ImageFilter.SMOOTH, "filterargs", None) == table.SMOOTH
    )


def enhance(view: View, aspect: str, factor: float) -> None:
    """Record an `ImageEnhance` class. The result has the `info` of the duller image in the blend."""
    if aspect == "brightness":
        view.apply(table.FADE, bytes(view.channels), factor)
    elif aspect == "contrast":
        view.apply(table.CONTRAST, factor)
    elif aspect == "sharpness" or view.channels == 3:
        view.apply(table.SHARPEN if aspect == "sharpness" else table.SATURATE, factor)
    else:
        view.copy()
    view.keeps_info &= aspect in ("saturation", "sharpness")


def turn_hue(view: View, factor: float) -> None:
    if view.channels == 3:
        view.apply(table.HUE, int(factor * 255) % 256)
        view.keeps_info = False


def make_grey(view: View) -> None:
    view.apply(table.GREY)
    view.keeps_info &= view.channels == 1


def solarize(view: View, threshold: float) -> None:
    view.apply(table.POINT, tensor_colour.solarized(math.ceil(threshold)) * view.channels)


def posterize(view: View, bits: int) -> None:
    view.apply(table.POINT, tensor_colour.posterized(bits) * view.channels)


def invert(view: View) -> None:
    solarize(view, 0)


def autocontrast(view: View) -> None:
    view.apply(table.SPREAD, False)


def equalize(view: View) -> None:
    view.apply(table.SPREAD, True)


def _either(on_image: Callable[..., None], on_tensor: Callable[..., None]) -> Callable[..., None]:
    return lambda view, *more: (on_tensor if type(view) is TensorOps else on_image)(view, *more)


_enhance = _either(enhance, tensor_colour.enhance)
_turn_hue = _either(turn_hue, tensor_colour.turn_hue)
_make_grey = _either(make_grey, tensor_colour.make_grey)
_solarize = _either(solarize, tensor_colour.solarize)
_posterize = _either(posterize, tensor_colour.posterize)
_invert = _either(invert, tensor_colour.invert)


def color_jitter(step: Any) -> ViewOp | str:
    if not is_intact():
        return PATCHED
    ranges = {number: getattr(step, name) for number, name in enumerate(_ADJUSTMENTS)}
    ranges = {number: bounds for number, bounds in ranges.items() if bounds is not None}
    if not all(options.is_range(pair) and pair[1] <= MAX_BLEND_FACTOR for pair in ranges.values()):
        return "its ranges are not plain numbers"
    if (hue := step.hue) is not None:
        if not (options.are_numbers(hue) and len(hue) == 2 and -0.5 <= hue[0] <= hue[1] <= 0.5):
            return "its ranges are not plain numbers"
        ranges[len(_ADJUSTMENTS)] = hue
    ranges = {number: tuple(bounds) for number, bounds in ranges.items()}

    def op(view: View) -> str | None:
        if view.has_transparency:
            return TRANSPARENT
        order = torch.randperm(len(_ADJUSTMENTS) + 1).tolist()  # Adjustments that are off are shuffled too.
        factors = {number: draws.between(*bounds) for number, bounds in ranges.items()}
        for number in filter(factors.__contains__, order):
            if number < len(_ADJUSTMENTS):
                _enhance(view, _ADJUSTMENTS[number], factors[number])
            else:
                _turn_hue(view, factors[number])
        return None

    return op


def grayscale(step: Any) -> ViewOp | str:
    """Only three channels need a shortcut. The library makes them through NumPy, which would lose the key."""
    if type(step.num_output_channels) is not int or step.num_output_channels != 3:
        return _OTHER_MODE

    def op(view: View) -> str | None:
        if view.has_transparency or view.channels != 3:
            return TRANSPARENT if view.has_transparency else _OTHER_MODE
        make_grey(view)
        return None

    return op if is_intact() else PATCHED


def _sometimes(step: Any, operation: Callable[[View], None], by_item: bool = True) -> ViewOp | str:
    """Apply `operation` with the step's probability. `by_item` is whether v1 compares `rand(1).item()`."""
    if not options.is_probability(p := step.p):
        return options.OTHER_PROBABILITY
    if not is_intact():
        return PATCHED
    happens = draws.happens_by_item if by_item and not options.is_v2(step) else draws.happens

    def op(view: View) -> str | None:
        if view.has_transparency:
            return TRANSPARENT
        if happens(p):
            operation(view)
        return None

    return op


random_grayscale = functools.partial(_sometimes, operation=_make_grey, by_item=False)
random_invert = functools.partial(_sometimes, operation=_invert)
random_autocontrast = functools.partial(_sometimes, operation=autocontrast)
random_equalize = functools.partial(_sometimes, operation=equalize)


def random_solarize(step: Any) -> ViewOp | str:
    if not options.is_number(threshold := step.threshold, -1e6, 1e6):
        return "its threshold is not a plain number"
    return _sometimes(step, lambda view: _solarize(view, threshold))


def random_posterize(step: Any) -> ViewOp | str:
    if type(bits := step.bits) is not int or not 1 <= bits <= 8:
        return "its number of bits is not from 1 to 8"
    return _sometimes(step, lambda view: _posterize(view, bits))


def random_adjust_sharpness(step: Any) -> ViewOp | str:
    if not options.is_number(factor := step.sharpness_factor, 0, MAX_BLEND_FACTOR):
        return "its factor is not a plain number"
    return _sometimes(step, lambda view: enhance(view, "sharpness", float(factor)))

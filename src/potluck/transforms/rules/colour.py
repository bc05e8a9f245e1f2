"""torchvision's changes of colour and tone, as operations on a view. `geometry.py` explains the functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import ImageEnhance, ImageFilter

from potluck.context.originals import Bypassed, PatchDetector
from potluck.transforms import kernels
from potluck.transforms.kernels import Shape, edits
from potluck.transforms.rules import draws, options, tensor_colour
from potluck.transforms.rules.geometry import ViewOp
from potluck.transforms.views.tensor_ops import TensorOps
from potluck.transforms.views.view import View

PATCHED = "the colour functions of torchvision or Pillow have been patched"
TRANSPARENT = "the image has a transparent colour"

_ADJUSTMENTS = {
    "brightness": kernels.TOWARDS_BLACK,
    "contrast": kernels.TOWARDS_MEAN_GREY,
    "saturation": kernels.TOWARDS_OWN_GREY,
}
_TONES = ("solarize", "posterize", "invert", "autocontrast", "equalize")
_FUNCTIONS = (*_TONES, "adjust_hue", "adjust_sharpness", "rgb_to_grayscale", "to_grayscale")
_BYPASSED = Bypassed(
    {
        ("torchvision.transforms.functional", None): _FUNCTIONS,
        ("torchvision.transforms._functional_pil", None): _FUNCTIONS,
        ("torchvision.transforms.v2.functional", None): _FUNCTIONS,
        ("PIL.ImageOps", None): _TONES,
        ("PIL.Image", None): ("merge", "fromarray"),
        ("PIL.Image", "Image"): ("convert", "split", "point", "histogram", "filter"),
    }
)
_SMOOTH = ((3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1))


def _classes() -> list[type]:
    return [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, ImageEnhance.Sharpness]


_CLASSES = [cls for cls in _classes() if cls.__module__ == ImageEnhance.__name__]
_ENHANCERS = [PatchDetector(cls, ("__init__", "enhance")) for cls in _CLASSES]


def is_intact() -> bool:
    return (
        all(watch.intact() for watch in _ENHANCERS)
        and _classes() == _CLASSES
        and _BYPASSED.intact()
        and getattr(ImageFilter.SMOOTH, "filterargs", None) == _SMOOTH
    )


def in_place_args(view: View) -> tuple[memoryview, Shape]:
    """Return the pixels and the shape that an in-place kernel takes first."""
    return view.materialise(), (view.height, view.width, view.channels)


def turn_hue(view: View, factor: float) -> None:
    if view.channels == 3:
        edits.turn_hue(*in_place_args(view), int(factor * 255) % 256)
        view.keeps_info = False


def make_grey(view: View) -> None:
    edits.make_grey(*in_place_args(view))
    view.keeps_info &= view.channels == 1


def solarize(view: View, threshold: float) -> None:
    edits.fold(*in_place_args(view), min(max(math.ceil(threshold), 0), 256), 255)


def posterize(view: View, bits: int) -> None:
    edits.fold(*in_place_args(view), 256, 256 - (256 >> bits))


def invert(view: View) -> None:
    solarize(view, 0)


def autocontrast(view: View) -> None:
    edits.spread(*in_place_args(view), equalize=False)


def equalize(view: View) -> None:
    edits.spread(*in_place_args(view), equalize=True)


def sharpen(view: View, factor: float) -> None:
    edits.sharpen(*in_place_args(view), factor)


def _either(on_image: Callable[..., None], on_tensor: Callable[..., None]) -> Callable[..., None]:
    return lambda view, *more: (on_tensor if type(view) is TensorOps else on_image)(view, *more)


_blend = _either(View.blend, tensor_colour.blend)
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
    if not all(options.is_range(pair) and pair[1] <= kernels.MAX_BLEND_FACTOR for pair in ranges.values()):
        return "its ranges are not plain numbers"
    if (hue := step.hue) is not None:
        if not (options.are_numbers(hue) and len(hue) == 2 and -0.5 <= hue[0] <= hue[1] <= 0.5):
            return "its ranges are not plain numbers"
        ranges[len(_ADJUSTMENTS)] = hue
    ranges, towards = {number: tuple(bounds) for number, bounds in ranges.items()}, [*_ADJUSTMENTS.values()]

    def op(view: View) -> str | None:
        if view.has_transparency:
            return TRANSPARENT
        order = torch.randperm(len(towards) + 1).tolist()  # Adjustments that are off are shuffled too.
        factors = {number: draws.between(*bounds) for number, bounds in ranges.items()}
        for number in filter(factors.__contains__, order):
            if number < len(towards):
                _blend(view, towards[number], factors[number])
            else:
                _turn_hue(view, factors[number])
        return None

    return op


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
    if not options.is_number(factor := step.sharpness_factor, 0, kernels.MAX_BLEND_FACTOR):
        return "its factor is not a plain number"
    return _sometimes(step, lambda view: sharpen(view, factor))

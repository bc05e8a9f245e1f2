"""The operations from which `RandAugment` and the other automatic policies choose, on a view."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from potluck.context.originals import Bypassed
from potluck.transforms import kernels
from potluck.transforms.kernels.colour import MAX_BLEND_FACTOR
from potluck.transforms.operations.table import WARP
from potluck.transforms.shortcuts import colour
from potluck.transforms.shortcuts.options import is_v2
from potluck.transforms.shortcuts.padding import read_colour
from potluck.transforms.shortcuts.view import View

Matrix = tuple[float, float, float, float, float, float]

FILTERS = {"nearest": kernels.NEAREST, "bilinear": kernels.BILINEAR, "bicubic": kernels.BICUBIC}

_V1_MODULE = "torchvision.transforms.autoaugment"
_WARPS = ("affine", "rotate", "_get_inverse_affine_matrix", "_parse_fill")
_BYPASSED = Bypassed(
    {
        (_V1_MODULE, None): ("_apply_op",),
        ("torchvision.transforms.functional", None): _WARPS,
        ("torchvision.transforms._functional_pil", None): _WARPS,
        ("torchvision.transforms.v2.functional", None): _WARPS,
        ("PIL.Image", "Image"): ("transform", "rotate"),
    }
)


def _slant(magnitude: float) -> float:
    """Return a shear's angle. The library's detour through degrees shows in the last bit."""
    return math.radians(math.degrees(math.atan(magnitude)))


def _rotation(degrees: float, height: int, width: int) -> Matrix:
    angle = -math.radians(degrees % 360.0)
    cos, sin, x, y = round(math.cos(angle), 15), round(math.sin(angle), 15), width / 2, height / 2
    return (cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y)


_MATRICES: dict[str, Callable[[float, int, int], Matrix]] = {
    "ShearX": lambda m, *_: (1, math.tan(_slant(m)), 0, 0, 1, 0),
    "ShearY": lambda m, *_: (1, 0, 0, math.sin(_slant(m)) / math.cos(_slant(m)), 1, 0),
    "TranslateX": lambda m, *_: (1, 0, -int(m), 0, 1, 0),
    "TranslateY": lambda m, *_: (1, 0, 0, 0, 1, -int(m)),
    "Rotate": _rotation,
}
_ENHANCEMENTS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_PLAIN: dict[str, Callable[[View], None]] = {
    "Identity": lambda view: None,
    "AutoContrast": colour.autocontrast,
    "Equalize": colour.equalize,
    "Invert": colour.invert,
}


class AugmentOps(NamedTuple):
    """The operations of an automatic policy, with one step's filter and fill."""

    step: Any
    v2: bool
    resample: int
    fill: tuple[int, ...]  # One level, or three.

    def apply(self, view: View, name: str, magnitude: float) -> None:
        if not self.by_kernel(view, name, magnitude):
            view.through_pillow(lambda image: self.by_library(image, name, magnitude))

    def by_library(self, image: Image.Image, name: str, magnitude: float) -> Any:
        step = self.step
        apply = step._apply_image_or_video_transform if self.v2 else sys.modules[_V1_MODULE]._apply_op
        return apply(image, name, magnitude, step.interpolation, step._fill if self.v2 else step.fill)

    def by_kernel(self, view: View, name: str, magnitude: float) -> bool:
        """Apply an operation with a kernel, or return False, having done nothing."""
        if name in _PLAIN:
            _PLAIN[name](view)
        elif not math.isfinite(magnitude):
            return False
        elif name in _MATRICES:
            return self._warp(view, _MATRICES[name](magnitude, view.height, view.width))
        elif name in _ENHANCEMENTS and 0 <= 1.0 + magnitude <= MAX_BLEND_FACTOR:
            colour.enhance(view, _ENHANCEMENTS[name], 1.0 + magnitude)
        elif name == "Posterize" and 1 <= int(magnitude) <= 8:
            colour.posterize(view, int(magnitude))
        elif name == "Solarize":
            colour.solarize(view, 255.0 * magnitude if self.v2 else magnitude)
        else:
            return False
        return True

    def _warp(self, view: View, matrix: Matrix) -> bool:
        # Where the samples fall on whole pixels, every filter gives the nearest one.
        whole = matrix[0] == matrix[4] == 1 and matrix[1] == matrix[3] == matrix[2] % 1 == matrix[5] % 1 == 0
        resample = kernels.NEAREST if whole else self.resample
        if len(self.fill) > view.channels or max(map(abs, matrix)) > 1e6:
            return False
        fill = bytes((self.fill * 3)[: view.channels])
        view.apply(WARP, (view.width, view.height), tuple(map(float, matrix)), resample, fill)
        return True


def read(step: Any) -> AugmentOps | str:
    if not (colour.is_intact() and _BYPASSED.intact()):
        return colour.PATCHED
    v2, mode = is_v2(step), step.interpolation
    name = mode._value_ if type(mode).__name__ == "InterpolationMode" else mode if v2 else None
    if type(name) is not str or name not in FILTERS:
        return "only nearest, bilinear and bicubic have kernels"
    if v2 and (type(step._fill) is not dict or list(step._fill) != ["others"]):
        return "its fill depends on the type of its input"
    fill = step._fill["others"] if v2 else step.fill
    if (levels := read_colour(0 if fill is None else fill)) is None:
        return "its fill is not a plain colour"
    return AugmentOps(step, v2, FILTERS[name], levels)

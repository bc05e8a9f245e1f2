"""Operations on a uint8 tensor, as in v2's recipes that start with `ToImage`.

An operation needs only sizes to make its draws, so it is recorded. If the kernel can give the same pixels and
strides, the record is replayed on a view, whose resize then rounds as torch's does. If not, the library runs.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from potluck.context.originals import Bypassed
from potluck.transforms import kernels
from potluck.transforms.kernels import Shape
from potluck.transforms.views.view import View

_FUNCTIONAL = "torchvision.transforms.v2.functional"
_FILTERS = {kernels.BILINEAR: "bilinear", kernels.BICUBIC: "bicubic"}
_KERNELS = ("resize", "crop", "center_crop", "resized_crop", "horizontal_flip", "vertical_flip")
_TONES = ("_blend", "_rgb_to_grayscale_image", "_rgb_to_hsv", "_hsv_to_rgb", "invert_image", "to_dtype_image")
_BYPASSED = Bypassed(
    {
        (f"{_FUNCTIONAL}._geometry", None): ("interpolate", *(f"{name}_image" for name in _KERNELS)),
        (f"{_FUNCTIONAL}._color", None): _TONES,
    }
)


def supports(step: Any) -> bool:
    """Whether a v2 step's options have a kernel on a tensor. On a tensor, `antialias=None` is off."""
    unpadded = getattr(step, "padding", None) is None and not getattr(step, "pad_if_needed", False)
    return unpadded and getattr(step, "antialias", True) is True and _BYPASSED.intact()


def is_packed_rgb(value: Any) -> bool:
    """Whether the value is a tensor laid out as `decode_image` and `pil_to_tensor` lay out an RGB image."""
    plain = type(value) is torch.Tensor or type(value) is sys.modules["torchvision.tv_tensors"].Image
    if not (plain and value.dtype is torch.uint8 and value.is_cpu and value.layout is torch.strided):
        return False
    if value.is_nested or value.ndim != 3 or value.is_neg() or vars(value):
        return False
    channels, height, width = value.shape
    packed = channels == 3 and value.stride() == (1, 3 * width, 3)
    return packed and min(height, width) > 1 and kernels.can_resize(height, width, height, width)


def maker_of(tensor: torch.Tensor) -> Any:
    """Return torchvision's function that makes a tensor of this class from an image."""
    functional = sys.modules[_FUNCTIONAL]
    return functional.pil_to_tensor if type(tensor) is torch.Tensor else functional.to_image


class NeedsPadding(Exception):
    """An operation would pad the tensor, which has no kernel."""


class TensorOps:
    """A stand-in for a `View` that records operations, and tracks the strides that the library would give."""

    channels, has_transparency = 3, False

    def __init__(self, height: int, width: int, layout: str) -> None:
        self.height, self.width, self.layout = height, width, layout
        self._has_gaps = False  # Between its rows.
        self.fits = True  # Whether the kernel matches every operation.
        self.is_copy = False  # Whether the library's result would be a new, dense tensor.
        self.calls: list[Callable[[Any], Any]] = []  # The same operations, as calls of the library.
        self._ops: list[Callable[[View], None]] = []

    def apply_to(self, view: View) -> None:
        for op in self._ops:
            op(view)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        inside = 0 <= top <= self.height - height and 0 <= left <= self.width - width
        self.fits &= inside and height * width <= (Image.MAX_IMAGE_PIXELS or height * width)
        self.is_copy, self._has_gaps = False, self._has_gaps or width < self.width
        self._record(lambda view: view.crop(top, left, height, width), "crop", top, left, height, width)
        self._set_size(height, width)

    def resize(self, height: int, width: int, resample: int) -> None:
        if self.fits:
            self.fits = kernels.can_resize_like_torch(self.height, self.width, height, width, resample)
        if (height, width) != (self.height, self.width):
            # torch keeps the channels of a pixel together only if it finds them packed.
            self.is_copy, self.layout = True, "planar" if self._has_gaps else self.layout
            self._has_gaps = False
        mode = sys.modules["torchvision.transforms"].InterpolationMode(_FILTERS[resample])
        like_torch = resample + kernels.LIKE_TORCH
        self._record(lambda view: view.resize(height, width, like_torch), "resize", [height, width], mode)
        self._set_size(height, width)

    def flip(self, horizontally: bool) -> None:
        self.is_copy, self._has_gaps = True, False
        function = "horizontal_flip" if horizontally else "vertical_flip"
        self._record(lambda view: view.flip(horizontally), function)

    def recolour(
        self, kernel: Callable[[memoryview, Shape], None], function: str, *arguments: object
    ) -> None:
        """Record a colour change. `kernel` does in place what the library's `function` does to a copy."""
        self.is_copy, self._has_gaps, shape = True, False, (self.height, self.width, 3)
        self._record(lambda view: kernel(view.materialise(), shape), function, *arguments)

    def pad(self, *_: object) -> None:
        """Refuse to pad. Only `CenterCrop` asks, and before it has recorded anything."""
        raise NeedsPadding

    def _record(self, op: Callable[[View], None], function: str, *arguments: object) -> None:
        self._ops.append(op)
        self.calls.append(lambda tensor: getattr(sys.modules[_FUNCTIONAL], function)(tensor, *arguments))

    def _set_size(self, height: int, width: int) -> None:
        self.height, self.width = height, width
        self.fits &= min(height, width) > 1

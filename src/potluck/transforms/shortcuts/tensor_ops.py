"""Operations on a uint8 tensor, as in v2's recipes that start with `ToImage`.

They are recorded like an image's, with a resize that rounds as torch's does. If the kernels can't give the
same pixels and strides after all, the library makes the same calls instead.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from potluck.context.originals import Bypassed
from potluck.transforms import kernels
from potluck.transforms.operations.recording import Recording
from potluck.transforms.operations.table import FLIP, RESIZE, Operation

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
    """A stand-in for a `View` that also tracks the strides that the library would give."""

    channels, has_transparency = 3, False

    def __init__(self, recording: Recording, layout: str) -> None:
        self.recording, self.layout, (self.width, self.height) = recording, layout, recording.size
        self._has_gaps = False  # Between its rows.
        self.fits = True  # Whether the kernels match every operation. If not, `recording` means nothing.
        self.is_copy = False  # Whether the library's result would be a new, dense tensor.
        self.calls: list[Callable[[Any], Any]] = []  # The same operations, as calls of the library.

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.fits &= 0 <= top <= self.height - height and 0 <= left <= self.width - width
        self.is_copy, self._has_gaps = False, self._has_gaps or width < self.width
        self._note(self.recording.cropped(left, top, width, height), "crop", top, left, height, width)

    def resize(self, height: int, width: int, resample: int) -> None:
        if self.fits:
            self.fits = kernels.can_resize_like_torch(self.height, self.width, height, width, resample)
        resized, size = self.recording, (width, height)
        if size != resized.size:
            # torch keeps the channels of a pixel together only if it finds them packed.
            self.is_copy, self.layout = True, "planar" if self._has_gaps else self.layout
            self._has_gaps = False
            resized = resized.then(RESIZE, size, resample + kernels.LIKE_TORCH, None, size=size)
        mode = sys.modules["torchvision.transforms"].InterpolationMode(_FILTERS[resample])
        self._note(resized, "resize", [height, width], mode)

    def flip(self, horizontally: bool) -> None:
        function = "horizontal_flip" if horizontally else "vertical_flip"
        self.change(FLIP, (0 if horizontally else 1,), function)

    def change(self, operation: Operation, arguments: tuple[Any, ...], function: str, *given: object) -> None:
        """Record an operation that does what the library's `function` does to a copy, with `given`."""
        self.is_copy, self._has_gaps = True, False
        self._note(self.recording.then(operation, *arguments), function, *given)

    def pad(self, *_: object) -> None:
        """Refuse to pad. Only `CenterCrop` asks, and before it has recorded anything."""
        raise NeedsPadding

    def _note(self, recording: Recording, function: str, *arguments: object) -> None:
        self.recording, (self.width, self.height) = recording, recording.size
        self.fits &= min(recording.size) > 1
        self.calls.append(lambda tensor: getattr(sys.modules[_FUNCTIONAL], function)(tensor, *arguments))

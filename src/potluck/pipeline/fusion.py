"""Fusing crops, a resize and flips into one call of a kernel, and finding the region that they read."""

import math

import numpy as np

from potluck.transforms import kernels
from potluck.transforms.kernels import Box
from potluck.transforms.operations.packing import CHANNELS
from potluck.transforms.operations.recording import Recording
from potluck.transforms.operations.table import CROP, FLIP, RESIZE

FUSED = (CROP, RESIZE, FLIP)
FUSED_MODES = ("L", "P", "RGB")

# How far a filter reaches to each side, in pixels, where nothing shrinks.
_REACH = {kernels.BILINEAR: 1.0, kernels.BICUBIC: 2.0}
_WIDEST_REACH = 5.0


class Fusion:
    """Pending operations on an image: a crop to a box, a resize, a crop to a window and flips, in order."""

    is_empty = fits = True  # `fits` turns False when an operation is out of that order, or has no kernel.
    box: Box | None = None  # Until there is a resize.
    _resample = kernels.BILINEAR
    _part: kernels.Part | None = None  # Of the box, if the resize takes only that.
    _top = _left = 0
    _flip_x = _flip_y = False

    def __init__(self, mode: str, size: tuple[int, int]) -> None:
        self.width, self.height = size
        self.channels = CHANNELS[mode]
        self._shape, self._size = (self.height, self.width, self.channels), (self.height, self.width)

    def add(self, recording: Recording) -> bool:
        """Add the recording's last operation, or return False if it doesn't fit."""
        operation, arguments = recording.operation, recording.arguments
        if operation is CROP:
            self.crop(arguments[1], arguments[0], arguments[3], arguments[2])
        elif operation is FLIP:
            self.flip(arguments[0] == 0)
        elif operation is RESIZE:
            self.resize(arguments[0][1], arguments[0][0], arguments[1], arguments[2])
        else:
            return False
        return self.fits

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._top += self.height - height - top if self._flip_y else top
        self._left += self.width - width - left if self._flip_x else left
        self.height, self.width, self.is_empty = height, width, False

    def flip(self, horizontally: bool) -> None:
        self._flip_x ^= horizontally
        self._flip_y ^= not horizontally
        self.is_empty = False

    def resize(self, height: int, width: int, resample: int, part: kernels.Part | None = None) -> None:
        is_first = not (self.box or self._flip_x or self._flip_y)
        if not (is_first and kernels.can_resize(self.height, self.width, height, width, resample, part)):
            self.fits = False
            return
        self.box = (self._top, self._left, self.height, self.width)
        self._size, self._resample, self._part = (height, width), resample, part
        self._top, self._left, self.height, self.width, self.is_empty = 0, 0, height, width, False

    def region(self) -> Box:
        """Return the part of the image on which the result depends."""
        if self.box is None:
            return self._top, self._left, self.height, self.width
        if self._part is None and (self.height, self.width) == self._size:
            return self.box
        top, left, height, width = self.box
        x, y, right, bottom = self._part or (0, 0, width, height)
        reach = _REACH.get(self._resample, _WIDEST_REACH)
        down, rows = _inputs(self._top, self.height, y, (bottom - y) / self._size[0], reach, height)
        across, columns = _inputs(self._left, self.width, x, (right - x) / self._size[1], reach, width)
        return top + down, left + across, rows, columns

    def render(
        self,
        pixels: memoryview,
        out: memoryview | None,
        planar: bool = False,
        table: memoryview | None = None,
    ) -> memoryview:
        """Write the result to `out`, as `kernels.render` does, or else to new memory. Return that."""
        shape, window = self._shape, (self._top, self._left, self.height, self.width)
        if out is None:
            out = np.empty(self.height * self.width * shape[2], np.uint8).data
        box, size, resample = self.box or (0, 0, shape[0], shape[1]), self._size, self._resample
        kernels.render(
            pixels,
            shape,
            box,
            size,
            resample,
            window,
            self._flip_x,
            self._flip_y,
            out,
            planar,
            table,
            self._part,
        )
        return out


def _inputs(
    start: int, count: int, offset: float, scale: float, reach: float, length: int
) -> tuple[int, int]:
    """Return the first input, and the number of inputs, that some outputs of a resize read on one axis."""
    margin = reach * max(scale, 1) + 1
    first = min(max(0, math.floor(offset + start * scale - margin)), length - 1)
    return first, min(length, math.ceil(offset + (start + count) * scale + margin)) - first

"""An image with crops, a resize and flips that have yet to run, so that one kernel does them all."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from potluck.transforms import kernels
from potluck.transforms.kernels import Box
from potluck.transforms.views.padding import Border, Fill, padded

CHANNELS = {"L": 1, "RGB": 3}
_MOST_AT_ONCE = 1 << 28  # Pixels. Pillow's encoder counts bytes in 32 bits.
_new_encoder = vars(Image)["core"].raw_encoder
_WIDEST_FILTER = 3  # In pixels to each side, where nothing shrinks. It is that of Lanczos.

# Decodes on demand. Only the packed pixels inside the box need be right, so a small box costs less.
LazyPixels = Callable[[Box], memoryview]
Pixels = memoryview | LazyPixels

# Loads an image as the library would. If its pixels are not in a Pillow object yet, returns them, packed.
LoadPixels = Callable[[Image.Image], Pixels | None]
# Makes an image of this size, in the mode and with the `info` of another, without copying the packed pixels.
WrapPixels = Callable[[Image.Image, tuple[int, int], memoryview], Image.Image]


def packed(image: Image.Image) -> memoryview:
    """Return `tobytes()` of a loaded RGB or grey image, in a third of the time."""
    if (size := image.size)[0] * size[1] > _MOST_AT_ONCE:
        return memoryview(image.tobytes())
    return packed_storage(image.im, image.mode, size)


def packed_storage(storage: Any, mode: str, size: tuple[int, int]) -> memoryview:
    encoder = _new_encoder(mode, mode)
    encoder.setimage(storage, (0, 0, *size))
    return memoryview(encoder.encode(size[0] * size[1] * len(mode))[2])


class View:
    """An image with pending operations: a crop to `box`, a resize, a crop to `window` and flips, in order.

    An operation that doesn't fit that order, or that the kernel can't match, is made on a real image instead.
    """

    refusals: tuple[tuple[str, str], ...] = ()  # What `fall_back_to` has left to the library, and why.

    def __init__(self, image: Image.Image, load: LoadPixels) -> None:
        self._load = load
        self.mode = image.mode
        self.channels = CHANNELS[image.mode]
        self.kernel_ran = False
        self._first = image
        self._start_from(image)

    @staticmethod
    def over(mode: str, size: tuple[int, int], pixels: Pixels, load: LoadPixels) -> "View":
        """Make a view of packed pixels, as if they were an image with no `info`."""
        stand_in = Image.Image()
        stand_in._mode, stand_in._size = mode, size
        view = View(stand_in, load)
        view._pixels, view._decoded = pixels, True
        return view

    def _start_from(self, image: Image.Image) -> None:
        self._image = image
        self._pixels: Pixels | None = None
        self._decoded = self._owns_pixels = False
        self.keeps_info = True
        width, height = image.size
        self._reset(height, width)

    def _reset(self, height: int, width: int) -> None:
        self.height, self.width = self._shape = self._size = (height, width)
        self._box: Box = (0, 0, height, width)
        self._resample = kernels.BILINEAR
        self._top = self._left = 0
        self._flip_x = self._flip_y = False

    @property
    def has_transparency(self) -> bool:
        return "transparency" in self._image.info

    @property
    def is_by_kernels(self) -> bool:
        """Whether the result is a new image that kernels alone make, so `keeps_info` tells its `info`."""
        return self._image is self._first and (self._owns_pixels or self._has_pending())

    def decode_now(self) -> None:
        """Decode now, where the library would, so that a bad file raises before any later random draw."""
        if not self._decoded:
            self._pixels = self._load(self._image)
            self._decoded = True

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        inside = 0 <= top < top + height <= self.height and 0 <= left < left + width <= self.width
        if not inside or height * width > (Image.MAX_IMAGE_PIXELS or height * width):
            self._start_from(self.to_image().crop((left, top, left + width, top + height)))
            return
        self.decode_now()
        self._top += self.height - height - top if self._flip_y else top
        self._left += self.width - width - left if self._flip_x else left
        self.height, self.width = height, width

    def resize(self, height: int, width: int, resample: int) -> None:
        if (height, width) == (self.height, self.width):
            return
        if not (self.height and self.width and kernels.can_resize(self.height, self.width, height, width)):
            self._start_from(self.to_image().resize((width, height), resample))
            return
        if self._is_resized() or self._flip_x or self._flip_y:
            self.materialise()
        self.decode_now()
        self._box = self._window()
        self._size, self._resample = (height, width), resample
        self._top = self._left = 0
        self.height, self.width = height, width

    def pad(self, border: Border, fill: Fill) -> None:
        if self.has_transparency and not isinstance(fill, str):  # Some releases of Pillow keep it in `info`.
            self._start_from(ImageOps.expand(self.to_image(), border, fill * (self.channels // len(fill))))
            return
        self.decode_now()
        left, top, right, bottom = border
        if callable(pixels := self._pixels) or self._has_pending():
            pixels = self.materialise()
        elif pixels is None:
            pixels = packed(self._image)
        self._pixels = padded(pixels, (self.height, self.width, self.channels), border, fill)
        self._owns_pixels, self.keeps_info = True, False
        self._reset(top + self.height + bottom, left + self.width + right)

    def set_crop(self, top: int, left: int, flip_x: bool, flip_y: bool) -> None:
        """Set the crop's position, and the flips that follow it."""
        self._top, self._left, self._flip_x, self._flip_y = top, left, flip_x, flip_y

    def flip(self, horizontally: bool) -> None:
        self.decode_now()
        self._flip_x ^= horizontally
        self._flip_y ^= not horizontally

    def blend(self, towards: int, factor: float) -> None:
        kernels.blend(self.materialise(), self.channels, towards, factor)
        # Pillow's result takes the `info` of the duller image, which only this kind makes from the original.
        self.keeps_info &= towards == kernels.TOWARDS_OWN_GREY

    def fall_back_to(self, library: Callable[[Image.Image], Image.Image], what: str, why: str) -> None:
        """Run the library's code for an operation that has drawn already. It must keep the image's mode."""
        self.refusals += ((what, why),)
        self._start_from(library(self.to_image()))

    def render(self, out: memoryview, planar: bool, table: memoryview | None = None) -> None:
        self.decode_now()
        box, window = self._box, self._window()
        if isinstance(self._pixels, memoryview):
            pixels, shape = self._pixels, self._shape
        elif self._pixels is not None:
            pixels, shape = self._pixels(self._needed()), self._shape
        else:
            pixels, shape = packed(self._cut(box)), box[2:]
            box = (0, 0, *shape)
        source, flips = (*shape, self.channels), (self._flip_x, self._flip_y)
        kernels.render(pixels, source, box, self._size, self._resample, window, *flips, out, planar, table)
        self.kernel_ran = True

    def to_image(self, wrap: WrapPixels | None = None) -> Image.Image:
        """Return the result as an image: the original object if nothing was done, as the library would."""
        if not self._decoded:
            return self._image
        if self._pixels is None and not self._is_resized():
            return self._cut_and_flip()
        pixels, size = self.materialise(), (self.width, self.height)
        if wrap is not None:
            image = wrap(self._image, size, pixels)
        else:
            image = self._image._new(Image.new(self.mode, size, None).im)
            image.frombytes(pixels)
        if not self.keeps_info:
            image.info = {}
        return image

    def materialise(self) -> memoryview:
        """Run the pending operations, and return packed pixels that this view owns and continues from."""
        if not isinstance(self._pixels, memoryview) or not self._owns_pixels or self._has_pending():
            out = np.empty(self.height * self.width * self.channels, np.uint8).data
            self.render(out, planar=False)
            self._pixels, self._owns_pixels = out, True
            self._reset(self.height, self.width)
        return self._pixels

    def _has_pending(self) -> bool:
        whole = self._shape == self._size == self._box[2:] == (self.height, self.width)
        return self._flip_x or self._flip_y or not whole

    def _is_resized(self) -> bool:
        return self._size != self._box[2:]

    def _window(self) -> Box:
        return (self._top, self._left, self.height, self.width)

    def _needed(self) -> Box:
        """Return the part of the image on which the result depends."""
        top, height = _input_range(self._top, self.height, self._size[0], self._box[2])
        left, width = _input_range(self._left, self.width, self._size[1], self._box[3])
        return (self._box[0] + top, self._box[1] + left, height, width)

    def _cut(self, box: Box) -> Image.Image:
        top, left, height, width = box
        whole = (width, height) == self._image.size
        return self._image if whole else self._image.crop((left, top, left + width, top + height))

    def _cut_and_flip(self) -> Image.Image:
        """Crop and flip with Pillow, which without a resize costs less than packing and unpacking."""
        image = self._cut(self._window())
        if self._flip_x:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self._flip_y:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.copy() if image is self._image else image


def _input_range(start: int, length: int, outputs: int, inputs: int) -> tuple[int, int]:
    """Return the first input, and the number of inputs, that some outputs of a resize read on one axis."""
    if outputs == inputs:
        return start, length
    scale = inputs / outputs
    support = _WIDEST_FILTER * max(scale, 1)
    first = max(0, math.floor(start * scale - support))
    return first, min(inputs, math.ceil((start + length) * scale + support)) - first

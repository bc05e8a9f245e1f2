"""The image that consecutive shortcuts work on, with no Pillow object made between them."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from PIL import Image, ImageOps

from potluck.transforms.kernels import Box
from potluck.transforms.operations import table
from potluck.transforms.operations.calls import LONGEST, MOST_PIXELS
from potluck.transforms.operations.packing import CHANNELS
from potluck.transforms.operations.recording import Recording
from potluck.transforms.shortcuts.padding import Border, Fill

TALLEST = 100  # Times the width. Some releases of Pillow resize a taller image in two calls.


class Images(Protocol):
    """What a view needs from the fetch. `pipeline/images.py` describes each method."""

    def recorded(self, image: Any) -> Recording | None: ...

    def recording_of(self, image: Image.Image, box: Box | None = None) -> Recording: ...

    def image_of(self, recording: Recording, like: Image.Image | None) -> Image.Image: ...

    def write(
        self, recording: Recording, out: memoryview, planar: bool, table: memoryview | None
    ) -> None: ...


class View:
    """A grey or RGB image, and the operations that shortcuts have recorded on it."""

    recording: Recording | None = None  # Until the image is loaded.
    keeps_info = True
    _is_changed = False

    def __init__(self, image: Image.Image, images: Images) -> None:
        self._image, self.images = image, images
        self.mode, (self.width, self.height) = image._mode, image._size
        self.channels = CHANNELS[self.mode]

    @property
    def has_transparency(self) -> bool:
        return self.keeps_info and "transparency" in self._image.info

    def load(self) -> Recording:
        """Load the image now, where the library would, so that a bad file raises before any later draw."""
        if self.recording is None:
            self.recording = self.images.recording_of(self._image)
        return self.recording

    def recorded(self) -> Recording | None:
        """Return the recording so far, unless the image would have to be loaded or copied for that."""
        return self.recording or self.images.recorded(self._image)

    def copy(self) -> None:
        self.load()
        self._is_changed = True

    def apply(self, operation: table.Operation, *arguments: Any, size: tuple[int, int] | None = None) -> None:
        self.recording = (self.recording or self.load()).then(operation, *arguments, size=size)
        self.width, self.height = self.recording.size
        self._is_changed = True

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        inside = 0 <= top < top + height <= self.height and 0 <= left < left + width <= self.width
        if not inside or height * width > (Image.MAX_IMAGE_PIXELS or height * width):
            self.through_pillow(lambda image: image.crop((left, top, left + width, top + height)))
            return
        if self.recording is None:
            self.recording = self.images.recording_of(self._image, (top, left, height, width))
        else:
            self.recording = self.recording.cropped(left, top, width, height)
        self.width, self.height, self._is_changed = width, height, True

    def resize(self, height: int, width: int, resample: int) -> None:
        if height == self.height and width == self.width:
            return
        if 0 < self.height <= TALLEST * self.width and _is_ordinary(width, height):
            self.apply(table.RESIZE, (width, height), resample, None, size=(width, height))
        else:
            self.through_pillow(lambda image: image.resize((width, height), resample))

    def pad(self, border: Border, fill: Fill) -> None:
        left, top, right, bottom = border
        size = (left + self.width + right, top + self.height + bottom)
        if self.has_transparency and not isinstance(fill, str):  # Some releases of Pillow keep it in `info`.
            ink = fill * (self.channels // len(fill))
            self.through_pillow(lambda image: ImageOps.expand(image, border, ink))
            return
        self.apply(*padding_operation(border, fill, size, self.channels), size=size)
        self.keeps_info = False

    def flip(self, horizontally: bool) -> None:
        self.apply(table.FLIP, 0 if horizontally else 1)

    def through_pillow(self, call: Callable[[Image.Image], Image.Image]) -> None:
        """Run the library's code for an operation that has drawn already. It must keep the image's mode."""
        self._image = call(self.to_image())
        self.recording, self.keeps_info, self._is_changed = None, True, False
        self.width, self.height = self._image.size

    def to_image(self) -> Image.Image:
        """Return the result as an image: the original object if nothing was done, as the library would."""
        if not self._is_changed:
            return self._image
        return self.images.image_of(self.load(), self._image if self.keeps_info else None)


@functools.lru_cache(maxsize=64)
def padding_operation(border: Border, fill: Fill, size: tuple[int, int], channels: int) -> tuple[Any, ...]:
    """Return the operation that pads an image to this size, followed by its arguments."""
    if isinstance(fill, str):
        return table.PAD_BY_COPYING, border, fill
    return table.PLACE, size, border[0], border[1], bytes(fill * (channels // len(fill)))


def blank_image(mode: str, size: tuple[int, int]) -> Image.Image:
    """Return an image that has no pixels, for a view that is given its recording."""
    image = Image.Image()
    image._mode, image._size = mode, size
    return image


def _is_ordinary(width: int, height: int) -> bool:
    return width <= LONGEST >= height and width * height <= MOST_PIXELS

"""Postponing a decode until its pixels are needed: a pooled node may make it needless, or a crop smaller.

Only a decode that can't fail is postponed, so no error is moved: one of bytes that have decoded cleanly
before, or of a sound baseline JPEG.
"""

import copy
import io
from collections.abc import Callable
from typing import Any

from PIL import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch, current
from potluck.decode.deferred import Overwritten
from potluck.decode.formats import FORMATS
from potluck.decode.jpeg import choice
from potluck.decode.record import DecodeRecord
from potluck.transforms.kernels import Box

_SETTINGS = ("_mode", "_size", "decoderconfig", "decodermaxblock", "tile")


class PostponedDecode:
    """A decode that can run later, with the settings of now. `read` returns None if the bytes are lost."""

    def __init__(self, read: Callable[[], bytes | None], image: Any) -> None:
        self._read, self._class = read, type(image)
        self._name = image.filename or getattr(image.fp, "name", None) or "An image file"
        # A JPEG's header is not parsed again, since that may warn. A PNG's reader is bound to its file.
        self._parses = self._class is not JpegImageFile
        self._state = {} if self._parses else vars(image) | {"info": dict(image.info), "fp": None}
        self._state |= {name: copy.copy(getattr(image, name)) for name in _SETTINGS}
        self._truncated = ImageFile.LOAD_TRUNCATED_IMAGES

    def run(self) -> memoryview:
        if (content := self._read()) is None:
            raise Overwritten(f"{self._name} was overwritten between being loaded and being used.")
        fetch, current.fetch = current.fetch, None
        truncated, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, self._truncated
        try:
            file = io.BytesIO(content)
            image = self._class(file) if self._parses else object.__new__(self._class)
            vars(image).update(self._state, fp=file, filename="")
            return FORMATS[self._class].decode(image, content) or memoryview(image.tobytes())
        finally:
            current.fetch = fetch
            if truncated != self._truncated:
                ImageFile.LOAD_TRUNCATED_IMAGES = truncated


def run_postponed(later: PostponedDecode, record: DecodeRecord, fetch: Fetch) -> memoryview:
    """Run a postponed decode because its pixels are needed, and take back the hit that it counted as."""
    pixels = later.run()
    if current.fetch is fetch:
        fetch.counters.decoded += 1
        record.count_hit(-1)
        record.offer(lambda: pixels)
    return pixels


class PartialDecode:
    """A postponed decode of a JPEG that covers only a crop, for as long as nobody needs the rest."""

    def __init__(self, image: Any, content: bytes, history: DecodeHistory) -> None:
        self._content, self._mode, self._size = content, image.mode, image.size
        self._decode: Callable[[], memoryview] = PostponedDecode(lambda: content, image).run
        self._history = history
        self._whole: memoryview | None = None
        self._has_given_a_part = False

    @staticmethod
    def of(image: Any, content: bytes, history: DecodeHistory) -> "PartialDecode | None":
        """Postpone the decode of an unloaded image, or return None if it must be decoded now."""
        may_wait = history.decodes_partly and choice.is_sound(image, content)
        return PartialDecode(image, content, history) if may_wait else None

    def part(self, box: Box) -> memoryview:
        """Return a buffer of the whole image's size, in which only the box is sure to be decoded."""
        if self._whole is None and not self._has_given_a_part:
            pixels = choice.decode_part(self._content, self._mode, self._size, box)
            if pixels is not None:
                self._has_given_a_part = True
                return pixels
        return self.whole()

    def whole(self) -> memoryview:
        if self._whole is None:
            self._history.decodes_partly &= not self._has_given_a_part
            self._whole = self._decode()
        return self._whole

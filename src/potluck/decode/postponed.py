"""Postponing a decode until its pixels are needed: a pooled node may make it needless, or a crop smaller.

Only a decode that can't fail is postponed, so no error is moved: one of bytes that have decoded cleanly
before, or of a sound baseline JPEG.
"""

import io
from collections.abc import Callable
from typing import Any

from PIL import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from potluck.context.fetch import suspended
from potluck.decode.formats import FORMATS
from potluck.decode.jpeg import choice
from potluck.decode.record import DecodeRecord
from potluck.transforms.kernels import Box

_SETTINGS = ("_mode", "_size", "decoderconfig", "decodermaxblock")


class PostponedDecode:
    """A decode that can run later, with the settings of now."""

    def __init__(
        self, read: Callable[[], bytes], mode: str, size: tuple[int, int], image: Any, is_sound: bool | None
    ) -> None:
        """`image` is the unloaded file, or None for a JPEG that wasn't parsed; then `is_sound` may be too."""
        self._read, self._mode, self._size, self._is_sound = read, mode, size, is_sound
        self._class = JpegImageFile if image is None else type(image)
        # A JPEG's header is not parsed twice, since that may warn. A PNG's reader is bound to its file.
        self._parses = image is None or self._class is not JpegImageFile
        self._state = {} if self._parses else vars(image) | {"info": dict(image.info), "fp": None}
        if image is not None:
            self._state |= {name: getattr(image, name) for name in _SETTINGS} | {"tile": list(image.tile)}
        self._truncated = ImageFile.LOAD_TRUNCATED_IMAGES

    def part(self, box: Box | None, record: DecodeRecord | None) -> memoryview | None:
        """Decode a box into a buffer of the whole size. Return None unless Potluck's own decoder can.

        With a record, the pool's index of the file is used, or else one is made and published.
        """
        content = self._read()
        if self._is_sound is None:
            self._is_sound = choice.has_sound_bytes(content, self._mode, self._size)
        if not self._is_sound:
            return None
        if record is None or (index := record.find_index()) is None:
            return choice.decode_part(content, self._mode, self._size, box)
        if (result := choice.decode_indexed(content, self._mode, self._size, box, index)) is None:
            return None
        if not index:
            record.publish_index(bytes(result[1]))
        return result[0]

    def whole(self, record: DecodeRecord | None) -> memoryview:
        if (pixels := self.part(None, record)) is not None:
            return pixels
        truncated, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, self._truncated
        try:
            file = io.BytesIO(content := self._read())
            image = self._class(file) if self._parses else object.__new__(self._class)
            vars(image).update(self._state, fp=file, filename="")
            with suspended():
                return FORMATS[self._class].decode(image, content) or memoryview(image.tobytes())
        finally:
            if truncated != self._truncated:
                ImageFile.LOAD_TRUNCATED_IMAGES = truncated

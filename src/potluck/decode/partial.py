"""Decoding only the part of a JPEG file that a crop keeps, where nobody else wants the rest.

That puts the decode off until the crop has been drawn, so it is only for files that can't fail to decode.
"""

from collections.abc import Callable
from typing import Any

from potluck.context.decode_history import DecodeHistory
from potluck.decode.jpeg import choice
from potluck.decode.reuse import LaterDecode
from potluck.transforms.kernels import Box


class Undecoded:
    def __init__(self, image: Any, content: bytes, history: DecodeHistory) -> None:
        self._content, self._mode, self._size = content, image.mode, image.size
        self._decode: Callable[[], memoryview] = LaterDecode(lambda: content, image).run
        self._history = history
        self._whole: memoryview | None = None
        self._has_given_a_part = False

    @staticmethod
    def of(image: Any, content: bytes, history: DecodeHistory) -> "Undecoded | None":
        """For an image that has not been loaded. None if it is to be decoded now."""
        if history.decodes_partly and choice.is_sound(image, content):
            return Undecoded(image, content, history)
        return None

    def part(self, box: Box) -> memoryview:
        """As many pixels as the image has, of which only those in the box are sure to be right."""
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

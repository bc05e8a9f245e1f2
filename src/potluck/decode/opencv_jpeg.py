"""Potluck's JPEG decoder in place of OpenCV's.

OpenCV's flags and EXIF parser are not imitated. Its results on small sample files tell which layout a call
has, and how it turns a file with given EXIF data.
"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from potluck.decode import jpeg
from potluck.decode.jpeg import choice

_MOST_PIXELS = 1 << 30  # OpenCV's default limit.
_TURNS = list(itertools.product((False, True), (None, 0, 1, -1)))  # Whether to transpose; the code of a flip.


class OpenCvJpeg:
    """The replacement for one of OpenCV's functions with one set of flags. `library` calls that on bytes."""

    def __init__(self, cv2: Any, library: Callable[[bytes], Any]) -> None:
        self._cv2, self._library = cv2, library

    def decode(self, content: bytes) -> Any:
        """Return what OpenCV would for the file, or None if OpenCV must be called."""
        if not (header := jpeg.read_header(content)) or not (layout := self._layouts.get(header[2])):
            return None
        turn = self._turn_for(exif) if (exif := header[3]) else _TURNS[0]
        if turn is None or (pixels := _decode(content, layout)) is None:
            return None
        return self._turned(pixels, *turn)

    @cached_property
    def _layouts(self) -> dict[int, str]:
        """For files of 1 and of 3 channels, the layout in which both decoders agree; or nothing."""
        found = {}
        for channels in (1, 3):
            files = [content for content, mode, _ in choice.samples() if len(mode) == channels]
            expected = [self._library(content) for content in files]
            for layout in ("L", "RGB", "BGR"):
                if all(map(_is_same, (_decode(content, layout) for content in files), expected)):
                    found[channels] = layout
        return found if len(found) == 2 else {}

    def _turn_for(self, exif: bytes) -> tuple[bool, int | None] | None:
        """Return how OpenCV turns a sample file that has these APP1 segments."""
        content, mode, _ = choice.samples()[-1]
        upright = _decode(content, self._layouts[len(mode)])
        turned = self._library(content[:2] + exif + content[2:])
        return next((turn for turn in _TURNS if _is_same(self._turned(upright, *turn), turned)), None)

    def _turned(self, pixels: Any, transposes: bool, flip: int | None) -> Any:
        pixels = self._cv2.transpose(pixels) if transposes else pixels
        return pixels if flip is None else self._cv2.flip(pixels, flip)


def _decode(content: bytes, layout: str) -> Any:
    if not (header := jpeg.read_header(content)) or header[0] * header[1] > _MOST_PIXELS:
        return None
    width, height, channels, _ = header
    pixels = np.empty((height, width) if layout == "L" else (height, width, 3), np.uint8)
    return pixels if jpeg.decode(content, width, height, channels, pixels, layout=layout) else None


def _is_same(ours: Any, theirs: Any) -> bool:
    return ours is not None and np.array_equal(ours, theirs) and ours.dtype == theirs.dtype

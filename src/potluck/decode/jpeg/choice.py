"""Choosing a faster decoder than Pillow's for a JPEG file. Potluck's own is tried, then simplejpeg."""

import functools
import hashlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from potluck.context.fetch import suspended
from potluck.decode import jpeg
from potluck.transforms.kernels import Box, Buffer

_COLOUR_SPACES = {"RGB": "RGB", "L": "GRAY"}
_LUMA_SAMPLINGS = {(1, 1): "4:4:4", (2, 1): "4:2:2", (2, 2): "4:2:0"}
_SAMPLE_SIZE = (35, 19)  # More than one MCU each way, ending in a part of one.

# Given a file, its mode and its size, fills the buffer with its pixels or returns False.
_Decoder = Callable[[bytes, str, tuple[int, int], NDArray[np.uint8]], bool]


def decode(image: Any, content: bytes) -> memoryview | None:
    """Return the packed pixels that Pillow would give, or None if Pillow must decode the file."""
    if not _is_ordinary(image):
        return None
    out = _room_for(image.mode, image.size)  # Also a bound on what the file can allocate.
    for decoder in (by_potluck, by_simplejpeg):
        if agrees_with_pillow(decoder) and decoder(content, image.mode, image.size, out):
            return out.data
    return None


def is_sound(image: Any, content: bytes) -> bool:
    """Whether Pillow is sure to decode it without error, and `decode_part` may be tried."""
    return (
        type(image) is JpegImagePlugin.JpegImageFile
        and _is_ordinary(image)
        and has_sound_bytes(content, image.mode, image.size)
    )


def has_sound_bytes(content: bytes, mode: str, size: tuple[int, int]) -> bool:
    return agrees_with_pillow(by_potluck) and jpeg.is_sound(content, *size, len(mode))


def decode_part(content: bytes, mode: str, size: tuple[int, int], box: Box | None) -> memoryview | None:
    """Decode a box of a sound file into a buffer of the whole image's size. Return None if it is damaged."""
    out = _room_for(mode, size)
    return out.data if jpeg.decode(content, *size, len(mode), out, box) else None


def decode_indexed(
    content: bytes, mode: str, size: tuple[int, int], box: Box | None, index: Buffer = b""
) -> tuple[memoryview, Buffer] | None:
    """Like `decode_part`, but also return the file's index, with which later decodes are faster.

    That is `index` itself if it fits the file, or else a new one, which is empty if the file can't have one.
    """
    out = _room_for(mode, size)
    usable = agrees_with_pillow(by_potluck)
    found = jpeg.decode_indexed(content, *size, len(mode), out, box, index) if usable else None
    return None if found is None else (out.data, found)


def may_warn(content: bytes) -> bool:
    """Return whether opening the file may warn: Pillow parses EXIF unless JFIF gives the dots per inch."""
    has_dpi = (content[2:4], content[6:11], content[13:14]) == (b"\xff\xe0", b"JFIF\0", b"\1")
    return not (has_dpi and content[4:6] >= b"\0\x10") and b"Exif\0\0" in content


def check_decoders() -> None:
    if not agrees_with_pillow(by_potluck):
        agrees_with_pillow(by_simplejpeg)


def _is_ordinary(image: Any) -> bool:
    """Return False for progressive scans and rare subsampling, on which builds of libjpeg-turbo differ."""
    samplings = [tuple(layer[1:3]) for layer in image.layer]
    return bool(
        image.mode in _COLOUR_SPACES
        and len(samplings) == len(image.mode)
        and samplings[0] in _LUMA_SAMPLINGS
        and all(chroma == (1, 1) for chroma in samplings[1:])
        and "progressive" not in image.info
        and not image.decoderconfig
        and image.tile[0] == ("jpeg", (0, 0, *image.size), 0, (image.mode, ""))
    )


def _room_for(mode: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.empty(size[0] * size[1] * len(mode), np.uint8)


def by_potluck(content: bytes, mode: str, size: tuple[int, int], out: NDArray[np.uint8]) -> bool:
    return jpeg.decode(content, *size, len(mode), out)


def by_simplejpeg(content: bytes, mode: str, size: tuple[int, int], out: NDArray[np.uint8]) -> bool:
    try:
        pixels = simplejpeg.decode_jpeg(
            content, _COLOUR_SPACES[mode], fastdct=False, fastupsample=False, buffer=out, strict=True
        )
    except (ValueError, RuntimeError, KeyError):  # Damage of any kind is for Pillow to judge.
        return False
    return bool(pixels.shape == (size[1], size[0], len(mode)))


@functools.cache
def agrees_with_pillow(decoder: _Decoder) -> bool:
    """Check a decoder on sample files, since Pillow may be built on a JPEG library whose pixels differ."""
    try:
        files = samples()
    except OSError:  # This Pillow has no JPEG support, and will say so itself.
        return False
    for content, mode, expected in files:
        out = _room_for(mode, _SAMPLE_SIZE)
        if not decoder(content, mode, _SAMPLE_SIZE, out) or out.tobytes() != expected:
            return False
    return True


@functools.cache
def samples() -> list[tuple[bytes, str, bytes]]:
    """Return a file of each ordinary kind, with its mode and Pillow's pixels."""
    kinds = [("RGB", name) for name in _LUMA_SAMPLINGS.values()] + [("L", "4:4:4")]
    with suspended():
        return [_sample(mode, subsampling) for mode, subsampling in kinds]


def _sample(mode: str, subsampling: str) -> tuple[bytes, str, bytes]:
    noise = hashlib.shake_128(b"potluck").digest(_SAMPLE_SIZE[0] * _SAMPLE_SIZE[1] * len(mode))
    file = io.BytesIO()
    Image.frombytes(mode, _SAMPLE_SIZE, noise).save(file, "JPEG", quality=90, subsampling=subsampling)
    content = file.getvalue()
    return content, mode, JpegImagePlugin.JpegImageFile(io.BytesIO(content)).tobytes()

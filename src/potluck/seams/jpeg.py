"""JPEG files: when libjpeg-turbo may decode them directly, which spares Pillow's padding and copies."""

import functools
import io
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image, JpegImagePlugin

from potluck.seams.fetch import current

_COLOUR_SPACES = {"RGB": "RGB", "L": "GRAY"}
_LUMA_SAMPLINGS = {(1, 1): "4:4:4", (2, 1): "4:2:2", (2, 2): "4:2:0"}


def decode(image: Any, content: bytes) -> memoryview | None:
    """The pixels that Pillow would give, packed; or None, and Pillow decodes."""
    if not (_is_ordinary(image) and _agrees_with_pillow()):
        return None
    return _decode_strictly(content, image.mode, image.size)


def _is_ordinary(image: Any) -> bool:
    """Two builds of libjpeg-turbo may differ on progressive scans and on rare kinds of subsampling."""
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


def _decode_strictly(content: bytes, mode: str, size: tuple[int, int]) -> memoryview | None:
    out = np.empty(size[0] * size[1] * len(mode), np.uint8)  # Also a bound on what the file can allocate.
    try:
        pixels = simplejpeg.decode_jpeg(
            content, _COLOUR_SPACES[mode], fastdct=False, fastupsample=False, buffer=out, strict=True
        )
    except (ValueError, RuntimeError, KeyError):  # Damage of any kind is for Pillow to judge.
        return None
    return out.data if pixels.shape == (size[1], size[0], len(mode)) else None


@functools.cache
def _agrees_with_pillow() -> bool:
    """Pillow may be built on another JPEG library, whose pixels differ."""
    noise = Image.fromarray(np.random.RandomState(0).randint(256, size=(19, 35, 3), dtype=np.uint8))
    samples = [(noise, name) for name in _LUMA_SAMPLINGS.values()] + [(noise.convert("L"), "4:4:4")]
    fetch, current.fetch = current.fetch, None
    try:
        return all(_same_pixels(image, subsampling) for image, subsampling in samples)
    finally:
        current.fetch = fetch


def _same_pixels(image: Image.Image, subsampling: str) -> bool:
    file = io.BytesIO()
    try:
        image.save(file, "JPEG", quality=90, subsampling=subsampling)
        expected = JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue())).tobytes()
    except OSError:  # This Pillow has no JPEG support, and will say so itself.
        return False
    pixels = _decode_strictly(file.getvalue(), image.mode, image.size)
    return pixels is not None and pixels.tobytes() == expected

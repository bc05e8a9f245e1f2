"""Potluck's JPEG decoder in place of torchvision's, which takes twice as long."""

import functools
from typing import Any

import torch

from potluck.cache import arrays
from potluck.decode import jpeg as baseline
from potluck.decode.jpeg import choice

_PLAIN_FLAGS = ((0, False), (3, False))  # The modes UNCHANGED and RGB, with no turn by EXIF.


def decode(operator: Any, flags: tuple[Any, ...], content: bytes) -> torch.Tensor | None:
    """Return what torchvision's operator would for a colour JPEG, or None if the operator must be called."""
    if flags in _PLAIN_FLAGS and content.startswith(b"\xff\xd8") and _agrees(operator, flags):
        return _decode(content)
    return None


def _decode(content: bytes) -> torch.Tensor | None:
    if (header := baseline.read_header(content)) is None or header[2] != 3:
        return None
    width, height = header[:2]
    pixels = torch.empty((height, width, 3), dtype=torch.uint8, device="cpu")
    accepted = baseline.decode(content, width, height, 3, arrays.bytes_of(pixels))
    return pixels.permute(2, 0, 1) if accepted else None


@functools.cache
def _agrees(operator: Any, flags: tuple[Any, ...]) -> bool:
    """Return whether both decoders give the same pixels and layout. torchvision's libjpeg may differ."""

    def described(tensor: torch.Tensor | None) -> bytes | None:
        parts = None if tensor is None else arrays.pack_tensor(tensor)
        return b"".join(parts) if parts else None

    try:
        return all(
            (ours := described(_decode(content)))
            and ours == described(operator(torch.frombuffer(bytearray(content), dtype=torch.uint8), *flags))
            for content, mode, _ in choice.samples()
            if mode == "RGB"
        )
    except (OSError, RuntimeError):  # Pillow or the operator knows no JPEG.
        return False

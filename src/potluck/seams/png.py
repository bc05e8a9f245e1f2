"""PNG files: text and EXIF may follow the pixels, so Pillow still reads that part of a pooled file."""

import struct
from typing import Any

_SIGNATURE = 8
_CHUNK_HEAD = struct.Struct(">I4s")
_CHECKSUM = 4
_ANIMATION = {b"acTL", b"fcTL", b"fdAT", b"DDAT"}


def is_whole(content: bytes) -> bool:
    """Whether the file is a still image whose chunks all fit, so that skipping its pixels changes nothing."""
    position = _SIGNATURE
    while position + _CHUNK_HEAD.size <= len(content):
        length, kind = _CHUNK_HEAD.unpack_from(content, position)
        if kind == b"IEND" or kind in _ANIMATION or not kind.isalpha():
            return bool(kind == b"IEND")
        position += _CHUNK_HEAD.size + length + _CHECKSUM
    return False


def read_trailer(image: Any) -> None:
    """Do all that Pillow's loading does, but for decoding: the palette, and the chunks after the pixels."""
    image.load_prepare()
    image.fp.seek(image.tile[0][2])
    image.tile, image.readonly = [], 0
    image.load_end()

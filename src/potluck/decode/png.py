"""PNG files: text and EXIF may follow the pixels, so Pillow still reads that part of a pooled file."""

import struct
from collections.abc import Iterator
from typing import Any

_SIGNATURE = 8
_CHUNK_HEAD = struct.Struct(">I4s")
_CHECKSUM = 4
_ANIMATION = {b"acTL", b"fcTL", b"fdAT", b"DDAT"}


def _chunks(content: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, start and end."""
    position = _SIGNATURE
    while position + _CHUNK_HEAD.size <= len(content):
        length, kind = _CHUNK_HEAD.unpack_from(content, position)
        start, position = position, position + _CHUNK_HEAD.size + length + _CHECKSUM
        yield kind, start, position


def is_whole(content: bytes) -> bool:
    """Whether the file is a still image whose chunks all fit, so that skipping its pixels changes nothing."""
    for kind, _, _ in _chunks(content):
        if kind == b"IEND" or kind in _ANIMATION or not kind.isalpha():
            return kind == b"IEND"
    return False


def summarise(content: bytes) -> bytes:
    """Return where the first chunk of pixels ends, and all that follows the run of such chunks."""
    ends = []
    for kind, _, end in _chunks(content):
        if kind == b"IDAT":
            ends.append(end)
        elif ends:
            break
    return ends[0].to_bytes(8, "big") + content[ends[-1] :] if ends else bytes(8) + content


def expand(summary: bytes) -> bytes:
    return bytes(int.from_bytes(summary[:8], "big")) + summary[8:]


def read_trailer(image: Any) -> None:
    """Do all that Pillow's loading does, but for decoding: the palette, and the chunks after the pixels."""
    image.load_prepare()
    image.fp.seek(image.tile[0][2])
    image.tile, image.readonly = [], 0
    image.load_end()

"""Which files are worth the pool, and safe in it. Sizes decide and no clock does, so all jobs agree.

The limits are where a decode takes about twice as long as finding its result; see `benchmarks/decoders.py`.
"""

import os
import struct

from potluck.context.interruptions import raise_if_users
from potluck.decode import png

HEAD = 32  # How many of a file's first bytes a refusal is based on.
CHEAP = "decoding such a small file costs less than the pool"

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
SMALLEST_JPEG, SMALLEST_WEBP = 4 << 10, 2 << 10
FEWEST_PNG_PIXELS = 64 * 64  # A mask is a small file and a long decode, so its length says nothing.


def is_webp(head: bytes) -> bool:
    return head[:4] == b"RIFF" and head[8:12] == b"WEBP"


def image_refusal(head: bytes, size: int) -> str | None:
    """Return why an image file with these first bytes and this size is not pooled, or None if it is."""
    if head.startswith(_JPEG):
        return CHEAP if size < SMALLEST_JPEG else None
    if head.startswith(_PNG) and len(head) == HEAD:
        width, height = struct.unpack_from(">II", head, 16)
        return CHEAP if width * height < FEWEST_PNG_PIXELS else None
    if is_webp(head):
        return CHEAP if size < SMALLEST_WEBP else None
    return "only JPEG, PNG and WebP images are shared"


def is_whole_image(content: bytes) -> bool:
    """Return whether a JPEG, PNG or WebP is complete. Libraries must warn of a truncated one each time."""
    if content.startswith(_JPEG):  # Its last scan must end.
        return (end := content.rfind(b"\xff\xd9")) > 0 and _has_scan_ending_at(content, end)
    if content.startswith(_PNG):
        return png.is_whole(content)
    return int.from_bytes(content[4:8], "little") + 8 <= len(content)


def _has_scan_ending_at(content: bytes, end: int) -> bool:
    """Return whether a scan starts before `end`. The end marker could be that of a thumbnail in a header."""
    position = 2
    while position + 4 <= end and content[position] == 0xFF:
        if (marker := content[position + 1]) == 0xDA:
            return True
        position += 1 if marker == 0xFF else 2 + int.from_bytes(content[position + 2 : position + 4], "big")
    return False


def audio_refusal(head: bytes, size: int) -> str | None:
    mpeg = head.startswith(b"ID3") or (len(head) > 1 and head[0] == 0xFF and head[1] >= 0xE0)
    if mpeg or head.startswith((b"fLaC", b"OggS")):
        return None
    return "only FLAC, Ogg and MP3 are shared; reading plain samples costs no more than the pool"


def video_refusal(head: bytes, size: int) -> str | None:
    """Other containers have no index, so a seek lands anywhere, or they may name further files."""
    is_avi = head[:4] == b"RIFF" and head[8:12] == b"AVI "
    if is_avi or head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
        return None
    return "only MP4, MOV, Matroska, WebM and AVI are shared"


def audio_stream_refusal(head: bytes, size: int) -> str | None:
    """FFmpeg takes long to open a file, so even WAV gains."""
    is_wav = head[:4] == b"RIFF" and head[8:12] == b"WAVE"
    if is_wav or not (audio_refusal(head, size) and video_refusal(head, size)):
        return None
    return "only FLAC, Ogg, MP3, WAV and the containers of video are shared"


def is_compressed_tiff(fd: int) -> bool:
    """Return whether a file is a TIFF or a BigTIFF whose first image is compressed."""
    try:
        head = os.pread(fd, 16, 0)
        order = {b"II": "<", b"MM": ">"}[head[:2]]
        layouts = {42: ("4xI", "H", "H6xH2x"), 43: ("8xQ", "Q", "H10xH6x")}
        start, count, entry = (order + part for part in layouts[struct.unpack_from(order + "H", head, 2)[0]])
        position = struct.unpack_from(start, head)[0] + struct.calcsize(count)
        # The tags are sorted, and few can come before the one for compression.
        tags = struct.iter_unpack(entry, os.pread(fd, 8 * struct.calcsize(entry), position))
        return next((value for tag, value in tags if tag == 259), 1) not in (0, 1)
    except (KeyError, OSError, OverflowError, struct.error) as error:
        raise_if_users(error)
        return False

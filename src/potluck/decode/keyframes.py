"""Whether a video's frames are the same after a seek as on the way from earlier frames.

That holds if every seek lands in time, and on a packet from which the codec's standard lets a decoder start.
A container's keyframe may be less than that, as with H.264's open GOPs and intra refresh.

FFmpeg must also complain of any damage through which an earlier picture shows. For HEVC, MJPEG and ProRes it
doesn't, nor for pictures that are coded as two fields.
"""

import re
from typing import Any

from potluck.decode.streams import OPERATORS

_HEAD = 16 << 10  # Of a packet: room for the headers before its picture.
# How a keyframe begins. The group has the headers that stay in force.
_BEGINNINGS = {
    "av1": rb"(?:\x12\x00)?\x0a()",
    "mpeg4": rb"((?:(?!\0\0\x01\xb6).)*?)(?:\0\0\x01\xb3...)?\0\0\x01\xb6[\0-\x3f]",
    "vp8": rb"...\x9d\x01\x2a()",
    "vp9": rb".\x49\x83\x42()",
}
_SLICES, _IDR, _PARAMETER_SETS = range(1, 6), 5, (7, 8)  # Types of H.264's NAL units.
_EXTRADATA, _FIELD_ORDER = 2, 17  # Among a stream's codec parameters.
_PACKED_B_FRAMES = re.compile(rb"DivX\d+(b|Build)\d+p")
_OLD_X264 = re.compile(rb"x264 - core (\d\d|1[0-4]\d|150) ")  # Its 4:4:4 needs the first packet's notice.


def are_independent(demuxer: Any, number: int, metadata: Any, seeks: dict[float, int]) -> bool:
    """Try each seek that the library may make. `seeks` gives their times in seconds, and in ticks."""
    parameters, headers = OPERATORS._blocks_demuxer_get_codec_parameters(demuxer, number), set()
    if _bytes(parameters[_FIELD_ORDER]) not in (b"", b"unknown", b"progressive"):
        return False
    for seconds, ticks in seeks.items():
        OPERATORS._blocks_demuxer_seek(demuxer, seconds, number)
        packet = OPERATORS._blocks_demuxer_next_packet(demuxer)[0]
        data, start, *_ = OPERATORS._blocks_packet_get_fields(packet)
        headers.add(found := _headers_of(metadata.codec, head := _bytes(data[:_HEAD])))
        if start is None or start > ticks or found is None or len(headers) > 1:
            return False
        is_old = "444" in str(metadata.pixel_format) and _OLD_X264.search(head)
        if is_old or _PACKED_B_FRAMES.search(_bytes(parameters[_EXTRADATA]) + found):
            return False
    return True


def _headers_of(codec: str, packet: bytes) -> bytes | None:
    """Return the headers that a keyframe brings, or None if the packet is none or the codec is not shared."""
    if codec != "h264":
        match = re.match(_BEGINNINGS[codec], packet, re.DOTALL) if codec in _BEGINNINGS else None
        return match[1] if match else None
    headers, start = b"", 4  # Each NAL unit follows four bytes that give its length.
    while start < len(packet) and (length := int.from_bytes(packet[start - 4 : start], "big")) > 1:
        if (kind := packet[start] & 31) in _SLICES:
            return headers if kind == _IDR else None
        headers += packet[start : start + length] if kind in _PARAMETER_SETS else b""
        start += length + 4
    return None


def _bytes(tensor: Any) -> bytes:
    return b"" if tensor is None else bytes(tensor.numpy())

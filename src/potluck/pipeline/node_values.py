"""How a node's value is named and laid out in the pool.

A value starts with: its channels if it is packed pixels, or else 0; whether such an image has its input's
`info`; its size; the length of the generator's state, which follows; and, if it may hold other images, a hash
of the input's `info`, since those have copies of it.
"""

import ctypes
import struct
from typing import NamedTuple

import torch
import xxhash

from potluck.pipeline.prefix import CachePoint
from potluck.transforms.views.view import CHANNELS

_HEAD = struct.Struct("<B?III8s")
_MODES = {0: "", **{channels: mode for mode, channels in CHANNELS.items()}}
_NO_DRAWS = bytes(16)


class NodeValue(NamedTuple):
    """A node's value as read from the pool."""

    mode: str  # Empty unless the body is packed pixels.
    inherits: bool
    size: tuple[int, int]
    info: bytes
    state: memoryview
    body: memoryview

    def restore_generator(self) -> None:
        """Put torch's generator in the state in which the skipped steps would have left it."""
        if self.state:
            torch.set_rng_state(torch.frombuffer(bytearray(self.state), dtype=torch.uint8))


def generator_digest() -> bytes:
    return xxhash.xxh3_128_digest(_generator_state())


def key_of(point: CachePoint, draws: bytes, origin: bytes) -> bytes:
    """Return a node's key. `origin` is the key of the file's decode, plus the names in the image's `info`."""
    return xxhash.xxh3_128_digest(point.digest + (draws if point.random else _NO_DRAWS) + origin)


def head_of_pixels(point: CachePoint, mode: str, size: tuple[int, int], inherits: bool) -> bytes:
    state = _generator_state() if point.random else b""
    return _HEAD.pack(CHANNELS[mode], inherits, *size, len(state), b"") + state


def head_of_value(point: CachePoint, info: bytes) -> bytes:
    state = _generator_state() if point.random else b""
    return _HEAD.pack(0, False, 0, 0, len(state), info) + state


def read(data: memoryview) -> NodeValue:
    channels, inherits, width, height, state_size, info = _HEAD.unpack_from(data)
    body = _HEAD.size + state_size
    state, info = data[_HEAD.size : body], info if any(info) else b""
    return NodeValue(_MODES[channels], inherits, (width, height), info, state, data[body:])


def _generator_state() -> bytes:
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)  # Several times quicker than through NumPy.

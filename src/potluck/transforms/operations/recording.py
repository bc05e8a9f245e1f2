"""A recording: an image's pixels, described as a source and the operations that have been done to it."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import xxhash

from potluck.context.places import Place
from potluck.transforms.kernels import Box, Shape
from potluck.transforms.operations.packing import CHANNELS
from potluck.transforms.operations.table import CROP, FILL, PLACE, Operation


class Source(Protocol):
    """The pixels of a file, which may have yet to be decoded."""

    def read(self, box: Box | None, for_step: bool = False) -> memoryview:
        """Return read-only pixels of the whole size, of which only the box need be right.

        `for_step` says that they go to make a step's result that the pool is to hold instead.
        """


class Origin(Protocol):
    """What is known about the file that a recording started from. Unlike its source, it holds no pixels."""

    key: bytes | None  # None where there is no pool.
    layout: object  # Its mode and size.
    is_timed: bool
    is_sampled: bool  # Whether its keys go to the server, which learns from them what recurs.

    def note_pooled_step(self, was_found: bool) -> None: ...


class Recording:
    """One image's pixels: an operation on those of its `parent`, or else a source.

    What a recording stands for never changes, so any number of images can share it.
    """

    source: Source | None = None
    pixels: memoryview | None = None  # Read-only, once they have been computed and kept.

    # Where the pool and the profiler come in. See `pipeline/tracking.py`.
    node: bytes | None = None  # The node under which the pool may hold it.
    is_published = False  # Whether it is to be put there.
    is_at_place = False  # Whether it is the result at its `place`, and not of later operations.
    timed_as: Place | None = None

    # Hints of whether it will be needed again.
    children = 0
    holder: Callable[[], Any] = staticmethod(lambda: None)  # A weak reference to the last image's storage.
    was_run = False

    _digest: bytes | None = None

    def __init__(
        self,
        mode: str,
        size: tuple[int, int],
        operation: Operation | None = None,
        arguments: tuple[Any, ...] = (),
        parent: "Recording | None" = None,
    ) -> None:
        self.mode, self.size = mode, size
        self.operation, self.arguments, self.parent = operation, arguments, parent
        self.origin: Origin | None = None if parent is None else parent.origin
        self.place: Place | None = None if parent is None else parent.place  # None unless it is tracked.
        self.length: int = 0 if parent is None else parent.length + 1

    @staticmethod
    def of_pixels(mode: str, size: tuple[int, int], pixels: memoryview) -> "Recording":
        """Start a recording, with no key, from pixels that nobody will change."""
        recording = Recording(mode, size)
        recording.pixels = pixels
        return recording

    @property
    def shape(self) -> Shape:
        return self.size[1], self.size[0], CHANNELS[self.mode]

    @property
    def nbytes(self) -> int:
        return self.size[0] * self.size[1] * CHANNELS.get(self.mode, 1)

    def then(
        self, operation: Operation, *arguments: Any, size: tuple[int, int] | None = None, mode: str = ""
    ) -> "Recording":
        """Return this recording with one more operation, whose result has this size and mode."""
        self.children += 1
        return Recording(mode or self.mode, size or self.size, operation, arguments, self)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Recording":
        """Return a crop. What lies outside the image is black."""
        size = (width, height)
        if not (0 <= left <= self.size[0] - width and 0 <= top <= self.size[1] - height):
            return self.then(PLACE, size, -left, -top, bytes(CHANNELS[self.mode]), size=size)
        if size == self.size:
            return self
        if self.operation is FILL:
            return Recording(self.mode, size, FILL, self.arguments)
        if self.operation is PLACE and (parent := self.parent) and self.node is None and not self.children:
            self.children += 1
            _, x, y, fill = self.arguments  # The first crop of a canvas is a smaller canvas.
            crop = Recording(self.mode, size, PLACE, (size, x - left, y - top, fill), parent)
            crop.place = self.place
            return crop
        return self.then(CROP, left, top, width, height, size=size)

    def key(self) -> bytes | None:
        """Return the hash of the file's key and all the operations, or None if there is no such key."""
        if self.origin is None or self.origin.key is None:
            return None
        return xxhash.xxh3_128_digest(self.origin.key + self.digest())

    def digest(self) -> bytes:
        """Return the hash of the source's mode and size and all the operations. It needs a `key`."""
        unhashed, recording = [], self
        while recording._digest is None and recording.parent is not None:
            unhashed.append(recording)
            recording = recording.parent
        digest = recording._digest or _encode((recording.mode, recording.size))
        for recording in reversed(unhashed):
            assert recording.operation is not None
            described = _encode((recording.operation.name, recording.arguments))
            digest = recording._digest = xxhash.xxh3_128_digest(digest + described)
        return digest

    def keep(self, pixels: memoryview) -> None:
        """Hold on to the computed pixels, and let go of all that they were made from."""
        if self.origin is not None and self.origin.key is not None:
            self._digest = self.digest()
        self.pixels, self.parent, self.length = pixels, None, 0
        if self.operation is not None and any(type(argument) is Recording for argument in self.arguments):
            self.arguments = ()


_encode = msgspec.msgpack.Encoder(enc_hook=Recording.key).encode  # A blend has a recording as an argument.

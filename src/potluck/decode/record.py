"""One file's entries in the pool: its decode, and the notes that save later readers some work.

A *file note* gives the key of a file's decode, so that the file need not be read or parsed. A *clean note*
says that bytes with this key have decoded without error. Either one lets a decode be postponed until its
pixels are needed, which they aren't if a later node is in the pool.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from potluck.cache.front import Lookup, derived_key, read_value
from potluck.context.counters import Counters
from potluck.context.store import Held, Store
from potluck.protocol.chains import DECODE

NOTE_ROOM = 4 << 10


class Header(msgspec.Struct, array_like=True):
    """What a folder source needs from the header of an RGB JPEG that Pillow opens without a warning."""

    size: tuple[int, int]
    info_names: bytes


def info_names(image: Any) -> bytes:
    return repr(list(image.info)).encode(errors="replace")


def plain_header(image: Any) -> Header | None:
    """Return a freshly opened image's header, or None if it has EXIF or frames, whose parsing can warn."""
    quiet = image.format == "JPEG" and image._exif is None and "mp" not in image.info
    return Header(image.size, info_names(image)) if quiet and image.mode == "RGB" else None


def settings_digest(settings: str) -> bytes:
    return derived_key(b"", settings)


class FileNote(msgspec.Struct, array_like=True):
    """What the pool remembers about a file, under the file's identity."""

    key: bytes  # Of its decode.
    settings: bytes  # The hash of that decode's settings.
    summary: bytes  # What its format needs of the file besides the pixels.
    header: Header | None

    @staticmethod
    def of(held: Held) -> "FileNote":
        return _FILE_NOTES.decode(held.data)


_FILE_NOTES = msgspec.msgpack.Decoder(FileNote)


class DecodeRecord(Lookup):
    """The lookup of one image's decoded pixels, with the notes that are still to be published about them.

    Where the server's plan *withholds* decodes, the pixels stay out of the pool and the claim is kept, in the
    expectation that a later node will be published instead. Other threads may call only `needed`.
    """

    def __init__(
        self, store: Store, counters: Counters, key: bytes, nbytes: int, cost_s: float, noted: bool
    ) -> None:
        """Start the lookup. `noted` says that the key came from a file note, so no clean note is needed."""
        room = NOTE_ROOM + (0 if store.plan.withhold_decodes else nbytes)
        super().__init__(store, counters, key, DECODE, room, cost_s)
        self._nbytes = nbytes
        self._clean_note = None if noted else derived_key(key, "decodes cleanly")  # Until the pool has it.
        self.file_note: tuple[bytes, FileNote] | None = None  # With its key, until it is published.
        self._withheld = False
        self._publisher: int | None = threading.get_ident()  # The thread that may publish withheld pixels.

    def is_known_clean(self) -> bool:
        """Whether the pool says that these bytes have decoded without error."""
        if self._clean_note and read_value(self.store, self._clean_note):
            self._clean_note = None
        return self._clean_note is None

    def wants_pixels(self) -> bool:
        """Whether all of the pixels would be published as soon as they were decoded."""
        return not self.store.plan.withhold_decodes and self._fits()

    def offer(self, pixels: Callable[[], memoryview], may_withhold: bool = True) -> None:
        """Publish the decoded pixels, unless the plan withholds them or there is no room."""
        self._withheld = may_withhold and self.store.plan.withhold_decodes
        if not self._withheld:
            if self._fits():
                self.publish(pixels())
                self.publish_file_note()
            self.unclaim()

    def needed(self, pixels: Callable[[], memoryview]) -> None:
        """Publish withheld pixels after all, because something other than a later node uses them."""
        if self._withheld and threading.get_ident() == self._publisher:
            self.offer(pixels, may_withhold=False)

    @contextlib.contextmanager
    def making_node(self) -> Iterator[None]:
        """Keep withheld pixels out of the pool while steps use them to make a later node."""
        publisher, self._publisher = self._publisher, None
        try:
            yield
        finally:
            self._publisher = publisher

    def node_is_pooled(self) -> None:
        """Publish the notes, which tell those who wait for the decode that they can do without it."""
        if self._clean_note:  # Even beside a file note, which is lost when the file's identity changes.
            self.store.publish(self._clean_note, b"\1")
            self._clean_note = None
        self.publish_file_note()
        self.unclaim()

    def drop(self) -> None:
        """Give up withheld pixels for good, so that `finish` ends the claim."""
        self._withheld = False

    def publish_file_note(self) -> None:
        if self.file_note is not None:
            self.store.publish(self.file_note[0], msgspec.msgpack.encode(self.file_note[1]))
            self.file_note = None

    def finish(self) -> None:
        if not self._withheld:
            self.unclaim()

    def _fits(self) -> bool:
        return self.store.would_take(self.key, self._nbytes + NOTE_ROOM)

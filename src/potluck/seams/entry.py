"""One file's place in the pool: its decode, and the notes that spare later readers some work.

A *file note* gives the key of a file's decode, so that the file need not be read or parsed. A *clean note*
says that bytes with this key have decoded without error. Either one lets a decode be put off until its pixels
are needed, which they aren't if a later node is in the pool.
"""

import threading
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash

from potluck.steps.store import Held, Store, copied

NOTE_ROOM = 4 << 10


def clean_note(key: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key + b"decodes cleanly")


class Header(msgspec.Struct, array_like=True):
    """Of an RGB JPEG that Pillow opens without a warning."""

    size: tuple[int, int]
    info_names: bytes


def info_names(image: Any) -> bytes:
    return repr(list(image.info)).encode(errors="replace")


def plain_header(image: Any) -> Header | None:
    """For an image that no user code has seen. Parsing EXIF or an index of frames is what can warn."""
    quiet = image.format == "JPEG" and image._exif is None and "mp" not in image.info
    return Header(image.size, info_names(image)) if quiet and image.mode == "RGB" else None


def recipe_digest(recipe: str) -> bytes:
    return xxhash.xxh3_128_digest(recipe.encode())


class FileNote(msgspec.Struct, array_like=True):
    key: bytes
    recipe: bytes
    summary: bytes  # What its format needs of the file besides the pixels.
    header: Header | None

    @staticmethod
    def find(store: Store, name: bytes) -> "FileNote | None":
        return FileNote.of(store.find(name))

    @staticmethod
    def of(held: Held | None) -> "FileNote | None":
        return _FILE_NOTES.decode(copied(held)) if held else None


_FILE_NOTES = msgspec.msgpack.Decoder(FileNote)


class Entry:
    """Only for the thread that loaded the file, but for `needed`."""

    def __init__(self, store: Store, key: bytes, vouched: bool = False) -> None:
        self._store = store
        self._thread = threading.get_ident()
        self.key = key
        self.file_note: tuple[bytes, FileNote] | None = None  # With its name, until it is published.
        self.vouched = vouched  # Whether the pool has a note of either kind.
        self.withheld = False  # Decoded and not published, in the expectation that a later node will be.
        self.covered = False  # A chain that publishes such a node is running.

    def has_room(self, size: int) -> bool:
        return self._store.would_take(self.key, size + NOTE_ROOM)

    def publish(self, size: int, pixels: Callable[[], memoryview]) -> None:
        self.withheld = False
        if self.has_room(size):
            self._store.publish(self.key, pixels())
            self.publish_file_note()
        self.unclaim()

    def needed(self, size: int, pixels: Callable[[], memoryview]) -> None:
        """Something uses the decoded pixels themselves, so no later node makes them needless."""
        if self.withheld and not self.covered and threading.get_ident() == self._thread:
            self.publish(size, pixels)

    def publish_file_note(self) -> None:
        if self.file_note is not None:
            self._store.publish(self.file_note[0], msgspec.msgpack.encode(self.file_note[1]))
            self.file_note, self.vouched = None, True

    def vouch(self) -> None:
        """A later node is in the pool, so tell those who wait for the decode that they can do without."""
        if not self.vouched:  # Even beside a file note, which is lost when the file's identity changes.
            self._store.publish(clean_note(self.key), b"\1")
            self.vouched = True
        self.publish_file_note()
        self.unclaim()

    def unclaim(self) -> None:
        self._store.unclaim(self.key)

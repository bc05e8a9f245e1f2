"""One file's place in the pool: its decode, and the notes that spare later readers some work.

A *file note* gives the key of a settled file's decode, so that the file need not be read. A *clean note* says
that bytes with this key have decoded without error. Either one lets a decode be put off until its pixels are
needed, which they aren't if a later node is in the pool.
"""

import threading
from collections.abc import Callable

import xxhash

from potluck.steps.store import Store

NOTE_ROOM = 4 << 10


def clean_note(key: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key + b"decodes cleanly")


def read_note(store: Store, name: bytes) -> bytes | None:
    if (held := store.find(name)) is None:
        return None
    try:
        return bytes(held.data)
    finally:
        held.release()


class Entry:
    """Only for the thread that loaded the file, but for `needed`."""

    def __init__(self, store: Store, key: bytes) -> None:
        self._store = store
        self._thread = threading.get_ident()
        self.key = key
        self.file_note: tuple[bytes, bytes] | None = None  # Its name and content, until it is published.
        self.vouched = False  # Whether the pool has a note of either kind.
        self.withheld = False  # Decoded and not published, in the expectation that a later node will be.
        self.covered = False  # A chain that publishes such a node is running.

    def publish(self, size: int, pixels: Callable[[], memoryview]) -> None:
        self.withheld = False
        if self._store.would_take(self.key, size + NOTE_ROOM):
            self._store.publish(self.key, pixels())
            self.publish_file_note()
        self.unclaim()

    def needed(self, pixels: memoryview) -> None:
        """Something uses the decoded pixels themselves, so no later node makes them needless."""
        if self.withheld and not self.covered and threading.get_ident() == self._thread:
            self.publish(pixels.nbytes, lambda: pixels)

    def publish_file_note(self) -> None:
        if self.file_note is not None:
            self._store.publish(*self.file_note)
            self.file_note, self.vouched = None, True

    def vouch(self) -> None:
        """A later node is in the pool, so tell those who wait for the decode that they can do without."""
        self.publish_file_note()
        if not self.vouched:
            self._store.publish(clean_note(self.key), b"\1")
            self.vouched = True
        self.unclaim()

    def unclaim(self) -> None:
        self._store.unclaim(self.key)

"""One file's entries in the pool: its decode, and the notes that save later readers some work.

A *file note* gives the key of a file's decode, so that the file need not be read or parsed. A *clean note*
says that bytes with this key have decoded without error. Either one lets a decode be postponed until its
pixels are needed, which they aren't if a later node is in the pool. Either may also hold the *index* of a
JPEG's scan, with which a decode jumps straight to its crop.
"""

from typing import Any

import msgspec

from potluck.cache.front import Lookup, derived_key
from potluck.context.fetch import Fetch
from potluck.context.store import Held, Store
from potluck.protocol.chains import DECODE
from potluck.transforms.operations.packing import pillow_new

NOTE_ROOM = 4 << 10
_LONGEST_INFO = 4 << 10  # Room for the usual colour profiles.
_WORTH_AN_INDEX = 128 << 10  # Bytes of pixels. A smaller image's notes are kept no longer than its decode.


def settings_digest(settings: str) -> bytes:
    return derived_key(b"", settings)


class Header(msgspec.Struct, array_like=True):
    """All that an RGB JPEG's header gives to a copy of its image."""

    size: tuple[int, int]
    info: dict[str, int | bytes | tuple[int | float, ...]] | None  # None if it has anything else, or is long.

    @staticmethod
    def of(image: Any) -> "Header | None":
        """Return None for another mode, or if the file has EXIF or frames, whose parsing can warn."""
        if image.mode != "RGB" or image._exif is not None or "mp" in image.info:
            return None
        info = image._new(pillow_new("RGB", (1, 1))).info
        is_short = sum(len(value) for value in info.values() if type(value) is bytes) <= _LONGEST_INFO
        return Header(image.size, info if is_short and all(map(_is_plain, info.values())) else None)


def _is_plain(value: Any) -> bool:
    return {*map(type, value)} <= {int, float} if type(value) is tuple else type(value) in (int, bytes)


class FileNote(msgspec.Struct, array_like=True):
    """What the pool remembers about a file, under the file's identity."""

    key: bytes  # Of its decode.
    settings: bytes  # The hash of that decode's settings.
    summary: bytes  # What its format needs of the file besides the pixels.
    header: Header | None = None
    index: bytes = b""

    @staticmethod
    def of(held: Held) -> "FileNote":
        return _FILE_NOTES.decode(held.data)

    @staticmethod
    def read(store: Store, name: bytes) -> "FileNote | None":
        return None if (value := store.read(name)) is None else _FILE_NOTES.decode(value)


_FILE_NOTES = msgspec.msgpack.Decoder(FileNote)


class DecodeRecord:
    """One load of a file: its key, how it is counted and measured, and the notes still to be published."""

    file_note: tuple[bytes, FileNote] | None = None  # With its key, until it is published.
    layout: object = None
    is_known_clean = False  # Whether the pool already says that these bytes decode without error.
    index = b""
    _has_clean_note = False
    _was_decoded = _was_reused = False

    def __init__(self, fetch: Fetch, key: bytes | None, nbytes: int, cost_s: float) -> None:
        self.fetch, self.key, self._nbytes, self._cost_s = fetch, key, nbytes, cost_s
        profiler = fetch.profiler
        self.is_timed = profiler.start_run()
        self.is_sampled = key is not None and profiler.samples(key)
        profiler.decode.note_size(nbytes)
        profiler.changed |= self.is_timed
        if key is not None:
            fetch.report_decode(key)

    @property
    def is_tracked(self) -> bool:
        """Whether the image must be followed through its steps, to time them or to share their results."""
        return bool(self.is_timed or self.is_sampled or (self.fetch.store and self.fetch.store.plan.look_up))

    def lookup(self) -> Lookup:
        assert self.fetch.store is not None
        assert self.key is not None
        room = self._nbytes + NOTE_ROOM
        return Lookup(self.fetch.store, self.fetch.counters, self.key, None, room, self._cost_s)

    def count(self, decoded: bool) -> None:
        """Count the file once: as decoded if it ever is, and otherwise as reused."""
        counters, reused = self.fetch.counters, not (decoded or self._was_decoded)
        counters.decoded += decoded and not self._was_decoded
        if change := reused - self._was_reused:
            counters.reused += change
            counters.hits[DECODE] += change
        self._was_decoded, self._was_reused = not reused, reused

    def finds_clean_note(self) -> bool:
        assert self.fetch.store is not None
        if (note := self.fetch.store.read(self._clean_key())) is not None:
            self.is_known_clean, self._has_clean_note, self.index = True, True, note
        return self.is_known_clean

    def find_index(self) -> bytes | None:
        """Return the index. It is empty if a new one is wanted, and None if none could be kept."""
        store = self.fetch.store
        if store is None or self.key is None or self._nbytes < _WORTH_AN_INDEX:
            return None
        if not (self.index or self.file_note or self._has_clean_note):
            self.finds_clean_note()
        if self.index or self._has_clean_note:
            return self.index or None
        return b"" if store.would_take(self._clean_key(), NOTE_ROOM, is_note=True) else None

    def publish_index(self, index: bytes) -> None:
        self.index = index
        self.publish_notes(with_clean_note=self.file_note is None)

    def publish_notes(self, with_clean_note: bool = False) -> None:
        store = self.fetch.store
        assert store is not None
        outlasts = self._nbytes >= _WORTH_AN_INDEX
        if with_clean_note:  # Even beside a file note, which is lost when the file's identity changes.
            store.publish(self._clean_key(), self.index, is_note=outlasts)
            self._has_clean_note = True
        if self.file_note is not None:
            (name, note), self.file_note = self.file_note, None
            note.index = self.index
            store.publish(name, msgspec.msgpack.encode(note), is_note=outlasts)

    def note_pooled_step(self, was_found: bool) -> None:
        if was_found:
            self.count(decoded=False)
        self.publish_notes()

    def _clean_key(self) -> bytes:
        assert self.key is not None
        return derived_key(self.key, "decodes cleanly")

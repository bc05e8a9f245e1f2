"""Loading one Pillow image with as little work as the pool allows."""

import functools
import io
import time
from collections.abc import Callable
from typing import Any

import xxhash
from PIL import Image

from potluck.cache import front
from potluck.cache.files import File
from potluck.cache.front import Lookup, derived_key
from potluck.context.fetch import Fetch, active_fetch
from potluck.context.file_names import is_plain_file, name_of
from potluck.context.store import Held, Store
from potluck.decode import formats
from potluck.decode.deferred import Decoded, DeferredDecodes
from potluck.decode.formats import Format
from potluck.decode.postponed import PartialDecode, PostponedDecode, run_postponed
from potluck.decode.record import NOTE_ROOM, DecodeRecord, FileNote, Header, plain_header, settings_digest
from potluck.transforms.views.view import CHANNELS, Pixels

_METADATA_ALLOWANCE = 4 << 20  # A file that is far longer than its pixels is not read whole to be hashed.
_UNREADABLE = "the file is unreadable, or mostly not an image"

pillow_load: Any = None  # Pillow's original `load`. Its patch sets this, and until then nothing is deferred.


def packed_pixels(image: Image.Image) -> Pixels | None:
    """Load the image, and return its pixels if they are still deferred."""
    if source := deferred_source(image):
        return source.part or source.data
    image.load()
    return None


def deferred_source(image: Any) -> Decoded | None:
    """Return the image's deferred pixels, if it has any. An unloaded JPEG or PNG is loaded first."""
    if (fetch := active_fetch()) is None or pillow_load is None:
        return None
    if type(image) in formats.FORMATS:
        load(image, fetch)
    return fetch.layers[DeferredDecodes].source_of(image)


def load(image: Any, fetch: Fetch) -> str | None:
    """Load the image through the pool, unless it is loaded. Return the reason if Pillow must load it."""
    if getattr(image, "_im", True) is not None or not image.tile:
        return None
    fetch.last_file = name_of(getattr(image, "filename", None) or getattr(image, "fp", None))
    if isinstance(form := formats.format_of(image), str):
        return form
    return _Loading(image, form, fetch).run()


def _key_of(content: bytes, settings: str) -> bytes:
    return derived_key(xxhash.xxh3_128_digest(content), settings)


class _Loading:
    """One call of an image's `load`."""

    def __init__(self, image: Any, form: Format, fetch: Fetch) -> None:
        self._image, self._form, self._fetch = image, form, fetch
        self._deferred = fetch.layers[DeferredDecodes]
        self._size = formats.packed_size(image)
        self._longest = 2 * self._size + _METADATA_ALLOWANCE

    def run(self) -> str | None:
        self._deferred.release_unused()
        if (store := self._fetch.store) is None:
            if (content := self._read(None)) is not None:
                self._decode(content, None)
            return _UNREADABLE if content is None else None
        settings, (file, name) = formats.decode_settings(self._image, self._form), self._identify()
        note = front.get(Lookup(store, self._fetch.counters, name, None), FileNote.of) if name else None
        if file and note and self._load_from_note(store, file, note, settings):
            return None
        if (content := self._read(file)) is None:
            return _UNREADABLE
        key = derived_key(file.digest(), settings) if file else _key_of(content, settings)
        record, poolable = self._record(store, key, noted=False), self._form.may_pool(content)
        # There is one note for a file, even if this job decodes it in another way.
        if name and not note and poolable and len(summary := self._form.summarise(content)) < NOTE_ROOM // 2:
            header = self._header(content, settings) if self._fetch.skips_headers else None
            record.file_note = (name, FileNote(key, settings_digest(settings), summary, header))
        use = functools.partial(self._use, record, content)

        def postpone() -> bool:
            return self._may_postpone(record) and self._postpone(record, content, lambda: content)

        def decode() -> None:
            if not postpone():  # Whoever held the claim may have published a later node instead.
                self._decode(content, record if poolable else None)

        if not (bool(store.plan.look_up) and (front.get(record, use, keep_pin=True) or postpone())):
            front.get_or_compute(record, use, decode, keep_pin=True)
        return None

    def _record(self, store: Store, key: bytes, noted: bool) -> DecodeRecord:
        self._fetch.report_decode(key)
        cost_s = self._size * self._form.seconds_per_byte
        return DecodeRecord(store, self._fetch.counters, key, self._size, cost_s, noted)

    def _identify(self) -> tuple[File | None, bytes | None]:
        """Return the image's file, if it is a plain one, and its note's key, if a note would save work."""
        opened = self._image.fp  # Any other kind of file may give bytes that are not its descriptor's.
        try:
            if not is_plain_file(opened) or (file := File(opened.fileno())).size > self._longest:
                return None, None
            opened.seek(0, io.SEEK_END)  # Where reading it would leave it.
            if not (file.proof or self._fetch.skips_headers):
                return file, None
            return file, derived_key(file.identity(), formats.note_purpose(self._form))
        except (OSError, ValueError):
            return None, None

    def _header(self, content: bytes, settings: str) -> Header | None:
        """Parse the header of the bytes that were hashed. The file may have changed since it was opened."""
        image = plain_header(self._image) and formats.open_jpeg(content)  # So this gives no warning.
        same = image and formats.decode_settings(image, self._form) == settings
        return plain_header(image) if same else None

    def _load_from_note(self, store: Store, file: File, note: FileNote, settings: str) -> bool:
        """Load the image from its file's note, without reading the file. False if that can't be done."""
        if note.settings != settings_digest(settings):
            return False
        record, summary = self._record(store, note.key, noted=True), self._form.expand(note.summary)
        if front.get(record, functools.partial(self._use, record, summary), keep_pin=True):
            return True
        try:
            read = file.later_reader() if self._may_postpone(record) else None
        except OSError:
            return False
        return read is not None and self._postpone(
            record, summary, lambda: now if _key_of(now := read(), settings) == note.key else None
        )

    def _may_postpone(self, record: DecodeRecord) -> bool:
        return bool(record.store.plan.look_up) and self._image.mode in CHANNELS and record.is_known_clean()

    def _postpone(self, record: DecodeRecord, content: bytes, read: Callable[[], bytes | None]) -> bool:
        record.count_hit()
        later = functools.partial(run_postponed, PostponedDecode(read, self._image), record, self._fetch)
        return self._reuse(record, content, Decoded(self._image.mode, self._image.size, later, record=record))

    def _use(self, record: DecodeRecord, content: bytes, held: Held) -> bool:
        decoded = Decoded(self._image.mode, self._image.size, held.data, held, record)
        return self._reuse(record, content, decoded)

    def _reuse(self, record: DecodeRecord, content: bytes, decoded: Decoded) -> bool:
        self._fetch.profiler.note_decode(None, self._size)
        self._give(decoded, content)
        record.publish_file_note()
        return True

    def _give(self, decoded: Decoded, content: bytes) -> None:
        self._deferred.add(decoded)
        decoded.give_to(self._image)
        formats.finish_loading(self._image, self._form, content)

    def _decode(self, content: bytes, record: DecodeRecord | None) -> None:
        image, profiler = self._image, self._fetch.profiler
        began = time.thread_time() if profiler.times_decode() else None
        if decoded := self._without_pillow(content, record, whole=began is not None):
            self._give(decoded, content)
        else:
            with formats.reading(image, content):
                pillow_load(image)
        self._fetch.counters.decoded += 1
        profiler.note_decode(None if began is None else time.thread_time() - began, self._size)
        if record is not None:
            self._offer(record, decoded)

    def _without_pillow(self, content: bytes, record: DecodeRecord | None, whole: bool) -> Decoded | None:
        image, wanted = self._image, record and record.wants_pixels()
        if not (whole or wanted) and (later := PartialDecode.of(image, content, self._fetch.history)):
            return Decoded(image.mode, image.size, later.whole, record=record, part=later.part)
        pixels = self._form.decode(image, content)
        return None if pixels is None else Decoded(image.mode, image.size, pixels, record=record)

    def _offer(self, record: DecodeRecord, decoded: Decoded | None) -> None:
        image = self._image
        keyed = image.mode in CHANNELS and not image.palette
        if decoded is None and keyed:  # Pillow has decoded it. Deferring it again is what gives it its key.
            decoded = Decoded.of_loaded(image, record)
            self._deferred.add(decoded)
        record.offer(lambda: decoded.data if decoded else memoryview(image.tobytes()), may_withhold=keyed)

    def _read(self, file: File | None) -> bytes | None:
        """Return all of the image's file, or None if it is too long or can't be read."""
        opened = self._image.fp
        try:
            if file is not None:
                return file.read()
            length = opened.seek(0, io.SEEK_END) or opened.tell()  # Some, such as `mmap`, return nothing.
            if length > self._longest:
                return None
            opened.seek(0)
            content = opened.read()
        except Exception:  # Any kind of file can fail in any way. Pillow will meet the fault and raise it.
            return None
        return content if type(content) is bytes and len(content) == length else None

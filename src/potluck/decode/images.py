"""Loading one Pillow image with as little work as the pool allows."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from potluck.cache.files import File
from potluck.cache.front import derived_key
from potluck.context.fetch import Fetch
from potluck.context.file_names import is_plain_file
from potluck.decode import formats
from potluck.decode.formats import Format
from potluck.decode.jpeg import choice
from potluck.decode.postponed import PostponedDecode
from potluck.decode.record import NOTE_ROOM, DecodeRecord, FileNote, Header, settings_digest
from potluck.decode.source import FileSource, Pins
from potluck.transforms.operations.packing import Pixels

_METADATA_ALLOWANCE = 4 << 20  # A file that is far longer than its pixels is not read whole to be hashed.


@dataclass(eq=False, repr=False)
class Loading:
    """One call of an unloaded image's `load`, which finds its source and leaves the image as it is."""

    _image: Any
    _form: Format
    _fetch: Fetch
    _pins: Pins
    _pillow_load: Callable[[Any], object]

    content: bytes = b""  # As much of the file as `formats.finish_loading` needs.

    def __post_init__(self) -> None:
        self._size = formats.packed_size(self._image)
        self._longest = 2 * self._size + _METADATA_ALLOWANCE

    def run(self) -> FileSource | None:
        """Return the source, or None if the file can't be read. If Pillow must decode it, it does so now."""
        image, form, store = self._image, self._form, self._fetch.store
        if store is None:
            return self._from_content(self._new_source(None)) if self._read(None) else None
        settings, (file, name) = formats.decode_settings(image, form), self._identify()
        note = FileNote.read(store, name) if name else None
        if note and note.settings == settings_digest(settings):
            source = self._new_source(note.key)
            source.record.is_known_clean, source.record.index = True, note.index
            if source.find():
                self.content = form.expand(note.summary)
                return source
            # The file is read now, even if a pooled node may spare the decode: the dataset may overwrite it.
            return self._from_content(source) if self._read(file) else None
        if not self._read(file):
            return None
        if not form.may_pool(self.content):
            return self._from_content(self._new_source(None))
        key = derived_key(file.digest() if file else xxhash.xxh3_128_digest(self.content), settings)
        source = self._new_source(key)
        # There is one note for a file, even if this job decodes it in another way.
        if name and not note and len(summary := form.summarise(self.content)) < NOTE_ROOM // 2:
            source.record.file_note = (
                name,
                FileNote(key, settings_digest(settings), summary, self._header(settings)),
            )
        return source if source.find() else self._from_content(source)

    def _new_source(self, key: bytes | None) -> FileSource:
        cost_s = self._size * self._form.seconds_per_byte
        return FileSource(DecodeRecord(self._fetch, key, self._size, cost_s), self._pins)

    def _from_content(self, source: FileSource) -> FileSource:
        image, content, store, record = self._image, self.content, self._fetch.store, source.record
        is_sound = choice.is_sound(image, content)

        def postpone() -> bool:
            may_be_spared = store and record.key and store.plan.look_up
            if is_sound or (may_be_spared and (record.is_known_clean or record.finds_clean_note())):
                source.later = PostponedDecode(lambda: content, image.mode, image.size, image, is_sound)
            return source.later is not None

        if not postpone():
            source.find_or_decode(self._decode, postpone)
        return source

    def _decode(self) -> Pixels:
        if (pixels := self._form.decode(self._image, self.content)) is not None:
            return pixels
        with formats.reading(self._image, self.content):
            self._pillow_load(self._image)
        return self._image.im

    def _identify(self) -> tuple[File | None, bytes | None]:
        """Return the image's file, if it is a plain one, and its note's key, if a note would save work."""
        opened = self._image.fp  # Any other kind of file may give bytes that are not its descriptor's.
        try:
            if not is_plain_file(opened) or (file := File(opened.fileno())).size > self._longest:
                return None, None
            opened.seek(0, io.SEEK_END)  # Where reading it would leave it.
            if not file.proof:
                return file, None
            return file, derived_key(file.identity(), formats.note_purpose(self._form))
        except (OSError, ValueError):
            return None, None

    def _header(self, settings: str) -> Header | None:
        """Parse a JPEG again if `pipeline/folder_source.py` can't make its note. It may have been changed."""
        is_odd = self._image.format == "JPEG" and not choice.is_sound(self._image, self.content)
        if not is_odd or choice.may_warn(self.content) or b"MPF\0" in self.content:  # Either may warn.
            return None
        image = formats.open_jpeg(self.content)
        return Header.of(image) if image and formats.decode_settings(image, self._form) == settings else None

    def _read(self, file: File | None) -> bool:
        """Read all of the image's file into `content`. Return False if it is too long or can't be read."""
        opened = self._image.fp
        try:
            if file is not None:
                self.content = file.read()
                return True
            length = opened.seek(0, io.SEEK_END) or opened.tell()  # Some, such as `mmap`, return nothing.
            if length > self._longest:
                return False
            opened.seek(0)
            self.content = opened.read()
        except Exception:  # Any kind of file can fail in any way. Pillow will meet the fault and raise it.
            return False
        return type(self.content) is bytes and len(self.content) == length

"""Doing what torchvision's `pil_loader` does for a JPEG, without Pillow's parser if the pool knows the file.

Anything unusual is left to the library's own code.
"""

import builtins
import contextlib
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

import torch
import xxhash
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.ahead.opens import open_whole
from potluck.cache import front
from potluck.cache.files import File
from potluck.cache.front import Lookup, derived_key
from potluck.context.fetch import LayerState, current
from potluck.context.file_names import name_of
from potluck.context.interruptions import raise_if_users
from potluck.context.originals import PatchDetector, is_original
from potluck.context.store import Store
from potluck.decode import formats
from potluck.decode.jpeg import choice
from potluck.decode.postponed import PostponedDecode
from potluck.decode.record import NOTE_ROOM, DecodeRecord, FileNote, Header, settings_digest
from potluck.decode.source import FileSource
from potluck.pipeline import folder_group
from potluck.pipeline.chains.presets import as_compose
from potluck.pipeline.chains.running import run_chain
from potluck.pipeline.folder_group import FolderFile, FolderGroup
from potluck.pipeline.images import LazyImages
from potluck.pipeline.state import PipelineState
from potluck.pipeline.subsets import within

_JPEG = formats.FORMATS[JpegImageFile]
_PARSER = PatchDetector(JpegImageFile, ("_open", "load", "load_prepare", "load_read", "load_end"))
_LONGEST_FILE = 32 << 20
_SECONDS_PER_BYTE = 1e-8  # Of a file, roughly, for its decode.
_OTHER_FORMATS = (".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff")  # Not worth opening here.

# Makes a sample of a file's source, or declines with None before it has drawn anything.
_Use = Callable[[FileSource, Header], Any]


class FolderSource(LayerState):
    """Opens the JPEG files of one fetch for `pil_loader`, and makes the samples of sealed folders."""

    def __init__(self) -> None:
        assert current.fetch is not None
        self._fetch, self._images = current.fetch, current.fetch.layers[LazyImages]
        self._store = self._fetch.store if _opens_jpeg_plainly() and LazyImages.pillow_load else None
        self._uses: dict[int, _Use | None] = {}  # By the `id` of a sealed folder.
        self._group = FolderGroup()
        self._may_put_off = False  # Whether the current sample needs nothing more of its file.

    def close(self) -> None:
        self._uses.clear()  # They refer back to this object, whose unmade kernel calls hold the batch.
        self._group.drop_files()

    def image(self, path: Any) -> Any:
        """Return the image that `pil_loader` would, or None if that must run."""
        self._fetch.last_file = name_of(path)
        # A pipe must be opened only once, and another kind of path may run the user's code.
        is_file = isinstance(path, str | bytes | PurePath) and os.path.isfile(path)
        return self._open(path, self._image_with_info) if is_file and not self._fetch.on_open else None

    def in_groups(self, folder: Any, subsets: list[Any], indices: list[Any], place: Any) -> Iterator[Any]:
        """Yield a sealed folder's indices. A sample may lack its pixels until the last has been taken."""
        store, group = self._store if self._use_for(folder) else None, self._group
        group.place = place
        for start in range(0, len(indices), folder_group.SIZE):
            some = indices[start : start + folder_group.SIZE]
            if store and not store.plan.look_up:  # With a later node in the pool, no file need be read.
                group.prepare(store, _jpeg_places(folder, subsets, some, start), formats.note_purpose(_JPEG))
            yield from some
            group.write()
            group.drop_files()

    def sample(self, folder: Any, path: Any) -> Any:
        """Return a sealed folder's transformed image, or None if the dataset must make it."""
        if (use := self._use_for(folder)) is None or self._store is None:
            return None
        found = self._group.files.pop(path, None) if type(path) is str else None
        self._may_put_off = bool(found and found.note)
        try:
            sample = self._from_file(self._store, found, use) if found else self._open(path, use)
        finally:
            if found and found.pixels:
                found.pixels.release()
        if sample is None:
            self._group.write()  # Other code may let go of the pins.
        return sample

    def _use_for(self, folder: Any) -> _Use | None:
        if id(folder) not in self._uses:
            self._uses[id(folder)] = self._new_use(folder)
        return self._uses[id(folder)]

    def _new_use(self, folder: Any) -> _Use | None:
        module, fetch = sys.modules["torchvision.datasets.folder"], self._fetch
        by_pillow = folder.loader is module.pil_loader or (
            folder.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
        )
        state = fetch.layers[PipelineState]
        readings = state.readings_of(compose := as_compose(folder.transform))
        if not (by_pillow and readings.is_sealed):
            return None
        steps, fused = compose.transforms, readings.fused(compose.transforms)

        def use(source: FileSource, header: Header) -> Any:
            if fused and not source.record.is_tracked:
                put_off = self._group.put_off if self._may_put_off else None
                tensor = fused.run("RGB", header.size, source.read, state.slot, put_off)
                if tensor is not None:
                    fetch.counters.fused += 1
                    return tensor
            self._group.write()
            return run_chain(steps, self._image(source, header), fetch, readings, state.slot)

        return use

    def _image(self, source: FileSource, header: Header) -> Image.Image:
        """Return an image without `info`, which no step of a sealed folder can see."""
        return self._images.image_of(self._images.recording_of_file(source, "RGB", header.size), None)

    def _image_with_info(self, source: FileSource, header: Header) -> Image.Image:
        image = self._image(source, header)
        image.info = dict((header.info or {}).items())
        return image

    def _open(self, path: Any, use: _Use) -> Any:
        if self._store is None or str(path).lower().endswith(_OTHER_FORMATS):
            return None
        try:
            fd = open_whole(path)
        except (OSError, TypeError, ValueError) as error:  # The library's code meets the same fault.
            raise_if_users(error)
            return None
        try:
            return self._from_descriptor(self._store, fd, use)
        finally:
            os.close(fd)

    def _from_descriptor(self, store: Store, fd: int, use: _Use) -> Any:
        try:
            if (file := File(fd)).size > _LONGEST_FILE:
                return None
            name = derived_key(file.identity(), formats.note_purpose(_JPEG))
        except OSError:
            return None
        return self._from_file(store, FolderFile(file, name, FileNote.read(store, name)), use)

    def _from_file(self, store: Store, found: FolderFile, use: _Use) -> Any:
        if not self._group.writes:
            self._images.pins.release_unused()
        if found.note:
            return self._from_note(found.note, found, use)
        # Claiming the note saves jobs in the same order from all reading and parsing the file.
        file, name = found.file, found.name
        lookup = Lookup(store, self._fetch.counters, name, None, NOTE_ROOM, file.size * _SECONDS_PER_BYTE)
        value = front.get_or_compute(lookup, FileNote.of, lambda: self._from_content(file, name, use))
        return self._from_note(value, found, use) if lookup.found else value

    def _from_note(self, note: FileNote, found: FolderFile, use: _Use) -> Any:
        if (header := note.header) is None or not self._is_usable(header, use):
            return None
        source = self._new_source(note.key, header.size)
        source.record.index = note.index
        if found.pixels:
            source.use(found.pixels)
            found.pixels = None
            return use(source, header)
        is_for_user, file, content, sample = use == self._image_with_info, found.file, b"", None

        def read() -> bytes:
            nonlocal content
            return (content := content or _read_as_noted(file, note))

        if is_for_user and source.find():
            return use(source, header)
        source.later = PostponedDecode(read, "RGB", header.size, None, True if note.index else None)
        if is_for_user:
            try:
                read()  # Now, since the dataset may go on to overwrite the file.
            except OSError:
                return None
        try:
            return (sample := use(source, header))
        finally:
            if not isinstance(sample, torch.Tensor):  # An image outlives the open file.
                with contextlib.suppress(OSError):
                    read()

    def _from_content(self, file: File, name: bytes, use: _Use) -> Any:
        try:
            if choice.may_warn(content := file.read()):
                return None  # The library's code would give the warning again.
        except OSError:
            return None
        if (image := formats.open_jpeg(content)) is None or (header := Header.of(image)) is None:
            return None
        if not (self._is_usable(header, use) and choice.is_sound(image, content)):
            return None
        settings = formats.decode_settings(image, _JPEG)
        source = self._new_source(key := derived_key(file.digest(), settings), header.size)
        source.record.file_note = (name, FileNote(key, settings_digest(settings), b"", header))
        source.later = PostponedDecode(lambda: content, "RGB", header.size, None, is_sound=True)
        return use(source, header)

    def _is_usable(self, header: Header, use: _Use) -> bool:
        if header.info is None and use == self._image_with_info:
            return False
        return Image.MAX_IMAGE_PIXELS is None or header.size[0] * header.size[1] <= Image.MAX_IMAGE_PIXELS

    def _new_source(self, key: bytes, size: tuple[int, int]) -> FileSource:
        nbytes = size[0] * size[1] * 3
        record = DecodeRecord(self._fetch, key, nbytes, nbytes * _JPEG.seconds_per_byte)
        return FileSource(record, self._images.pins)


def _jpeg_places(folder: Any, subsets: list[Any], indices: list[Any], start: int) -> dict[str, int]:
    """Return each index's path and place in the batch, unless that raises or could run the user's code."""
    if type(folder.samples) is not list or any(type(subset) not in (list, range) for subset in subsets):
        return {}
    try:
        paths = [folder.samples[within(subsets, one)][0] if type(one) is int else None for one in indices]
    except (LookupError, TypeError):
        return {}
    return {
        path: place
        for place, path in enumerate(paths, start)
        if type(path) is str and not path.lower().endswith(_OTHER_FORMATS)
    }


def _opens_jpeg_plainly() -> bool:
    """Whether Pillow would open and convert a JPEG with its own code."""
    functions = (Image.open, Image.Image.convert, Image.Image.copy, *Image.OPEN.get("JPEG", [None]))
    earlier = itertools.takewhile("JPEG".__ne__, Image.ID)  # Those formats are offered the file first.
    others_first = any(
        not getattr(Image.OPEN[name][0], "__module__", "").startswith("PIL.") for name in earlier
    )
    redirected = others_first or "jpeg" in Image.DECODERS or builtins.open is not io.open
    return all(map(is_original, functions)) and _PARSER.intact() and not redirected


def _read_as_noted(file: File, note: FileNote) -> bytes:
    """Read a file whose status matched a note a moment ago. Raise if its bytes have changed since."""
    try:
        return file.read()
    except OSError:  # Deleting or linking it changes its status too.
        image = formats.open_jpeg(content := os.pread(file.fd, file.size, 0))
        digest = xxhash.xxh3_128_digest(content)
        if image is None or derived_key(digest, formats.decode_settings(image, _JPEG)) != note.key:
            raise
        return content

"""Opening a sealed `ImageFolder`'s JPEG file without Pillow's parser, where the pool knows the file.

No user code sees such an image, so it needs no `info`. Anything unusual is left to the dataset's own code.
"""

import contextlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.cache.files import File
from potluck.cache.front import derived_key
from potluck.context.fetch import Fetch
from potluck.context.store import Store
from potluck.decode import formats
from potluck.decode.jpeg import choice
from potluck.decode.postponed import PostponedDecode
from potluck.decode.record import DecodeRecord, FileNote, plain_size, settings_digest
from potluck.decode.source import FileSource
from potluck.pipeline.chains.presets import as_compose
from potluck.pipeline.chains.running import run_chain
from potluck.pipeline.images import LazyImages
from potluck.pipeline.state import PipelineState

_JPEG = formats.FORMATS[JpegImageFile]
_LONGEST_FILE = 32 << 20
_OTHER_FORMATS = (".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff")  # Not worth opening here.


def sample_maker_for(folder: Any, fetch: Fetch) -> Callable[[Any], Any]:
    """Return a function that makes the folder's sample from a path, or declines with None."""
    module = sys.modules["torchvision.datasets.folder"]
    by_pillow = folder.loader is module.pil_loader or (
        folder.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    )
    is_sealed = fetch.layers[PipelineState].readings_of(compose := as_compose(folder.transform)).is_sealed
    if not (by_pillow and is_sealed and fetch.store):
        return lambda _: None
    return FolderSource(compose, fetch, fetch.store).make


class FolderSource:
    """Makes the samples of one `ImageFolder` for one batch."""

    def __init__(self, compose: Any, fetch: Fetch, store: Store) -> None:
        self._steps, self._fetch, self._store = compose.transforms, fetch, store
        state, self._images = fetch.layers[PipelineState], fetch.layers[LazyImages]
        self._readings, self._slot = state.readings_of(compose), state.slot
        self._fused = self._readings.fused(self._steps)
        self._purpose = formats.note_purpose(_JPEG)
        self._most_pixels = math.inf if Image.MAX_IMAGE_PIXELS is None else Image.MAX_IMAGE_PIXELS

    def make(self, path: Any) -> Any:
        """Return the file's sample, or None if the dataset must make it. Then nothing has been drawn."""
        if str(path).lower().endswith(_OTHER_FORMATS):
            return None
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        except (OSError, TypeError, ValueError):  # The dataset's code meets the same fault, and raises it.
            return None
        try:
            return self._from_file(fd)
        finally:
            os.close(fd)

    def _from_file(self, fd: int) -> Any:
        try:
            if (file := File(fd)).size > _LONGEST_FILE:
                return None
            name = derived_key(file.identity(), self._purpose)
        except OSError:
            return None
        self._images.pins.release_unused()
        note = FileNote.read(self._store, name)
        return self._from_note(note, file, fd) if note else self._from_content(file, name)

    def _from_note(self, note: FileNote, file: File, fd: int) -> Any:
        if (size := note.plain_size) is None or size[0] * size[1] > self._most_pixels:
            return None
        content: list[bytes] = []

        def read() -> bytes:
            content[:] = content or [_read_as_noted(file, fd, note)]
            return content[0]

        source, sample = self._new_source(note.key, size), None
        source.later = PostponedDecode(read, "RGB", size, None, True if note.index else None)
        source.record.index = note.index
        try:
            return (sample := self._sample(source, size))
        finally:
            if not isinstance(sample, torch.Tensor):  # An image, or a traceback's, outlives the open file.
                with contextlib.suppress(OSError):
                    read()

    def _from_content(self, file: File, name: bytes) -> Any:
        try:
            if choice.may_warn(content := file.read()):
                return None  # The dataset's code would give the warning again.
        except OSError:
            return None
        image = formats.open_jpeg(content)
        if image is None or (size := plain_size(image)) is None or size[0] * size[1] > self._most_pixels:
            return None
        if not choice.is_sound(image, content):
            return None
        settings = formats.decode_settings(image, _JPEG)
        source = self._new_source(key := derived_key(file.digest(), settings), size)
        source.record.file_note = (name, FileNote(key, settings_digest(settings), b"", size))
        source.later = PostponedDecode(lambda: content, "RGB", size, None, is_sound=True)
        return self._sample(source, size)

    def _new_source(self, key: bytes, size: tuple[int, int]) -> FileSource:
        nbytes = size[0] * size[1] * 3
        record = DecodeRecord(self._fetch, key, nbytes, nbytes * _JPEG.seconds_per_byte)
        return FileSource(record, self._images.pins)

    def _sample(self, source: FileSource, size: tuple[int, int]) -> Any:
        fused = None if source.record.is_tracked else self._fused
        if fused and (tensor := fused.run("RGB", size, source.read, self._slot)) is not None:
            self._fetch.counters.fused += 1
            return tensor
        image = self._images.image_of(self._images.recording_of_file(source, "RGB", size), None)
        return run_chain(self._steps, image, self._fetch, self._readings, self._slot)


def _read_as_noted(file: File, fd: int, note: FileNote) -> bytes:
    """Read a file whose status matched a note a moment ago. Raise if its bytes have changed since."""
    try:
        return file.read()
    except OSError:  # Deleting or linking it changes its status too.
        image = formats.open_jpeg(content := os.pread(fd, file.size, 0))
        digest = xxhash.xxh3_128_digest(content)
        if image is None or derived_key(digest, formats.decode_settings(image, _JPEG)) != note.key:
            raise
        return content

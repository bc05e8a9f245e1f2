"""The recordings of one fetch: computing them under its lock, and bounding what they hold on to."""

import io
import weakref
from typing import Any

from potluck.context.fetch import current
from potluck.decode.source import Pins
from potluck.pipeline.runner import Run
from potluck.pipeline.tracking import note_exit
from potluck.transforms.kernels import colour
from potluck.transforms.operations.packing import Storage, filled, packed, unpacked
from potluck.transforms.operations.recording import Recording
from potluck.transforms.operations.table import FILL

_MOST_SOURCES = 8  # Each may hold a pin, and every pin on the machine makes all the others slower.
MOST_BYTES = 32 << 20  # Of the sources that are kept, and of an image that is copied out of Pillow.
_MOST_HOLDERS = 4096


class Recordings:
    """Computes the recordings of one fetch, for any thread, and knows which of them are still in use."""

    def __init__(self) -> None:
        self.fetch = current.fetch
        self.pins = Pins()
        self._holders: list[weakref.ref[Any]] = []  # Of images' storage, each of which has a `recording`.
        self._older_holders: list[weakref.ref[Any]] = []  # Those that `_compute_held` has seen to.
        self._sources: list[weakref.ref[Recording]] = []

    def note_holder(self, storage: Any) -> None:
        storage.recording.holder = reference = weakref.ref(storage)
        self._holders.append(reference)
        if len(self._holders) > _MOST_HOLDERS:
            self._compute_held()

    def holders(self) -> list[Any]:
        """Return the storage of the images that are still alive."""
        return [storage for ref in (*self._older_holders, *self._holders) if (storage := ref()) is not None]

    def note_source(self, recording: Recording) -> None:
        """Count a new source. If too many are in use, compute what was made from the earlier ones.

        Otherwise a list of thumbnails would keep all its photos alive, where Pillow lets them go.
        """
        sources = [source for reference in self._sources if (source := reference()) is not None]
        if len(sources) >= _MOST_SOURCES or (sources and sum(s.nbytes for s in sources) > MOST_BYTES):
            sources.clear()
            self._compute_held()
            self.pins.release_all()
        self._sources = [*map(weakref.ref, sources), weakref.ref(recording)]

    def snapshot(self, storage: Storage) -> Recording:
        """Start a recording from a copy of Pillow's own storage, which anyone may be about to change."""
        self.note_source(recording := Recording.of_pixels(storage.mode, storage.size, packed(storage)))
        return recording

    def write(
        self, recording: Recording, out: memoryview, planar: bool = False, table: memoryview | None = None
    ) -> None:
        with self.pins.lock, self._new_run() as run:
            run.write(recording, out, planar, table)

    def to_bytes(self, recording: Recording) -> bytes:
        file = io.BytesIO(bytes(recording.nbytes))
        with file.getbuffer() as out:  # A `BytesIO` lends its bytes for writing, and returns them uncopied.
            self.write(recording, out)
        return file.getvalue()

    def to_storage(self, recording: Recording, palette: Storage | None, keeps: bool) -> Storage:
        """Return new storage of Pillow's. With `keeps`, the recording will not be computed again."""
        if recording.operation is FILL and palette is None:
            return filled(recording.mode, recording.size, *recording.arguments)
        with self.pins.lock, self._new_run() as run:
            pixels = run.keep(recording) if keeps else run.pixels(recording)
            pixels = pixels if palette is None else packed(pixels)
            return unpacked(pixels, recording.mode, recording.size, palette)

    def histogram(self, recording: Recording) -> list[int]:
        if self.fetch is not None and current.fetch is self.fetch:
            note_exit(self.fetch, recording)
        with self.pins.lock, self._new_run() as run:
            return colour.histogram(packed(run.keep(recording)), recording.shape)

    def _new_run(self) -> Run:
        if current.fetch is not self.fetch:
            return Run(None)
        if len(self.pins.held) > _MOST_SOURCES:
            self.pins.release_all()
        return Run(self.fetch)

    def _compute_held(self) -> None:
        holders, self._holders = [reference for reference in self._holders if reference()], []
        self._older_holders += holders
        for reference in holders:
            if (recording := getattr(reference(), "recording", None)) and recording.parent is not None:
                with self.pins.lock, self._new_run() as run:
                    run.keep(recording)

"""The lazy images of one fetch: loading a file as one, and going between images and recordings."""

from typing import Any, ClassVar

from PIL import Image

from potluck.ahead.opens import note_whole
from potluck.context.fetch import LayerState, active_fetch
from potluck.context.file_names import name_of
from potluck.decode import formats
from potluck.decode.images import Loading
from potluck.decode.source import FileSource
from potluck.pipeline import tracking
from potluck.pipeline.lifetime import MOST_BYTES, Recordings
from potluck.pipeline.storage import LazyStorage
from potluck.transforms.kernels import MAX_SIDE, Box
from potluck.transforms.operations.packing import CHANNELS, pillow_new
from potluck.transforms.operations.recording import Recording


class LazyImages(Recordings, LayerState):
    """Makes and reads the lazy images of one fetch. Those that outlive it get their pixels at its end."""

    pillow_load: ClassVar[Any] = None  # Pillow's patch sets this, and until then no image is lazy.

    def close(self) -> None:
        try:
            for storage in self.holders():
                storage.hand_out()
        finally:
            self.pins.release_all()
            self.fetch = None

    def load(self, image: Any) -> str | None:
        """Load an unloaded file as a lazy image. Return the reason if Pillow must load it."""
        assert self.fetch is not None
        self.fetch.last_file = name_of(getattr(image, "filename", None) or getattr(image, "fp", None))
        if not vars(image).get("is_animated"):  # One page may be a small part of its file.
            note_whole(self.fetch.last_file)
        if isinstance(form := formats.format_of(image), str):
            return form
        if max(image.size) > MAX_SIDE:
            return "the image is enormous"
        self.pins.release_unused()
        loading = Loading(image, form, self.fetch, self.pins, LazyImages.pillow_load)
        if (source := loading.run()) is None:
            return "the file is unreadable, or mostly not an image"
        decoded, palette = image._im, None  # Pillow may have had to decode it.
        if decoded is not None and formats.packed_size(image) > MOST_BYTES:
            return None
        if image.mode == "P":
            palette = pillow_new("P", (1, 1)) if decoded is None else decoded.crop((0, 0, 1, 1))
        image._im = LazyStorage(self, self.recording_of_file(source, image.mode, image.size), palette)
        if decoded is None:
            formats.finish_loading(image, form, loading.content)
        return None

    def recording_of_file(self, source: FileSource, mode: str, size: tuple[int, int]) -> Recording:
        recording, record = Recording(mode, size), source.record
        recording.source, recording.origin, record.layout = source, record, (mode, size)
        recording.place = record.fetch.profiler.decode if record.is_tracked else None
        self.note_source(recording)
        return recording

    def recorded(self, image: Any) -> Recording | None:
        """Return a value's recording, if it is a lazy image of this fetch."""
        storage = getattr(image, "_im", None) if isinstance(image, Image.Image) else None
        if type(storage) is not LazyStorage or storage.owner is not self:
            return None
        recording = storage.recording
        return (
            recording if recording and recording.size == image.size and recording.mode == image.mode else None
        )

    def recording_of(self, image: Image.Image, box: Box | None = None) -> Recording:
        """Load a grey or RGB image, and return the recording of it, or of a box inside it."""
        if (recording := self.recorded(image)) is None or image.palette:
            image.load()
            recording = self.recorded(image)
        if box is None:
            return recording or self.snapshot(image.im)
        top, left, height, width = box
        if recording is None:
            return self.snapshot(image.im.crop((left, top, left + width, top + height)))
        return recording.cropped(left, top, width, height)

    def image_of(self, recording: Recording, like: Image.Image | None) -> Image.Image:
        """Return a new grey or RGB image, with the `info` of another."""
        is_lazy = self.fetch is not None and LazyImages.pillow_load is not None
        storage: Any = LazyStorage(self, recording) if is_lazy else self.to_storage(recording, None, False)
        return (like or NO_INFO)._new(storage)

    def exit(self, image: Image.Image) -> Recording:
        """Return the recording of an image whose pixels are about to be written somewhere."""
        recording = self.recording_of(image)
        if recording.place is not None and self.fetch is not None:
            tracking.note_exit(self.fetch, recording)
        return recording


NO_INFO = Image.Image()


def bytes_of(image: Any) -> bytes | None:
    """Load the image and return what `tobytes()` would, if it is lazy. Its pixels never enter Pillow."""
    if (fetch := active_fetch()) is None or not (
        type(image._im) is LazyStorage or getattr(image, "tile", None)
    ):
        return None
    image.load()
    images = fetch.layers[LazyImages]
    if image.mode not in CHANNELS or images.recorded(image) is None:
        return None
    return images.to_bytes(images.exit(image))

"""Files that the pool knows: their pixels are there, or their decode can be put off.

Only bytes that have decoded cleanly before are put off, so no error is moved.
"""

import copy
import functools
import io
from collections.abc import Callable
from typing import Any

from PIL import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from potluck.seams.deferred import Decoded, Overwritten
from potluck.seams.entry import Entry
from potluck.seams.fetch import Fetch, current
from potluck.seams.formats import FORMATS
from potluck.steps.store import Held

_SETTINGS = ("_mode", "_size", "decoderconfig", "decodermaxblock", "tile")


class LaterDecode:
    """Remembers how an image was about to be loaded. `read` gives None if the bytes are lost."""

    def __init__(self, read: Callable[[], bytes | None], image: Any) -> None:
        self._read, self._class = read, type(image)
        self._name = image.filename or getattr(image.fp, "name", None) or "An image file"
        # A JPEG's header is not parsed again, since that may warn. A PNG's reader is bound to its file.
        self._parses = self._class is not JpegImageFile
        self._state = {} if self._parses else vars(image) | {"info": dict(image.info), "fp": None}
        self._state |= {name: copy.copy(getattr(image, name)) for name in _SETTINGS}
        self._truncated = ImageFile.LOAD_TRUNCATED_IMAGES

    def run(self) -> memoryview:
        if (content := self._read()) is None:
            raise Overwritten(f"{self._name} was overwritten between being loaded and being used.")
        fetch, current.fetch = current.fetch, None
        truncated, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, self._truncated
        try:
            image = self._open(io.BytesIO(content))
            return FORMATS[self._class].decode(image, content) or memoryview(image.tobytes())
        finally:
            current.fetch = fetch
            if truncated != self._truncated:
                ImageFile.LOAD_TRUNCATED_IMAGES = truncated

    def _open(self, file: io.BytesIO) -> Any:
        image = self._class(file) if self._parses else object.__new__(self._class)
        vars(image).update(self._state, fp=file, filename="")
        return image


def reused(
    fetch: Fetch, entry: Entry, mode: str, size: tuple[int, int], source: Held | LaterDecode
) -> Decoded:
    """The pixels of a file that the pool knows. A decode that is put off counts as a hit until it is run."""
    if isinstance(source, LaterDecode):
        entry.count_hit()
        decoded = Decoded(mode, size, functools.partial(_decode_after_all, source, entry, fetch), entry=entry)
        fetch.surveyor.note_decode(None, size[0] * size[1] * len(mode))
    else:
        decoded = Decoded(mode, size, source.data, source, entry)
        fetch.surveyor.note_decode(None, source.data.nbytes)
    fetch.keep(decoded)
    return decoded


def _decode_after_all(later: LaterDecode, entry: Entry, fetch: Fetch) -> memoryview:
    pixels = later.run()
    if current.fetch is fetch and fetch.store is not None:
        fetch.tally.decoded += 1
        entry.count_hit(-1)
        entry.offer(lambda: pixels)
    return pixels

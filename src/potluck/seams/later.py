"""A decode that has been put off. Only for bytes that have decoded cleanly before, so no error is moved."""

import io
from collections.abc import Callable
from typing import Any

from PIL import ImageFile

from potluck.seams.fetch import current
from potluck.seams.formats import Format

_SETTINGS = ("_mode", "_size", "decoderconfig", "decodermaxblock")


class LaterDecode:
    """Remembers how an image was about to be loaded."""

    def __init__(self, image: Any, form: Format, read: Callable[[], bytes | None]) -> None:
        self._class, self._form, self._read = type(image), form, read
        self._name = image.filename or getattr(image.fp, "name", "An image file")
        self._settings = {name: getattr(image, name) for name in _SETTINGS} | {"tile": list(image.tile)}
        self._truncated = ImageFile.LOAD_TRUNCATED_IMAGES

    def run(self) -> memoryview:
        if (content := self._read()) is None:
            raise OSError(f"{self._name} was overwritten between being loaded and being used.")
        fetch, current.fetch = current.fetch, None
        truncated, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, self._truncated
        try:
            image = self._class(io.BytesIO(content))
            vars(image).update(self._settings)
            return self._form.decode(image, content) or memoryview(image.tobytes())
        finally:
            current.fetch = fetch
            if truncated != self._truncated:
                ImageFile.LOAD_TRUNCATED_IMAGES = truncated

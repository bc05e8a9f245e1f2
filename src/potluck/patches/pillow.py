"""The patches of Pillow. The classes themselves are patched, because a subclass would break `==`."""

import functools
import sys
from typing import Any

from PIL import Image, ImageFile

from potluck.context.fetch import active_fetch
from potluck.context.file_names import name_of
from potluck.context.originals import is_original
from potluck.decode import images
from potluck.decode.deferred import Deferred
from potluck.decode.images import deferred_source
from potluck.patches.webp import Still


def install(_: object) -> bool:
    image_class: Any = Image.Image
    file_class: Any = ImageFile.ImageFile
    load, copy, convert, storage = file_class.load, image_class.copy, image_class.convert, image_class.im
    if not all(map(is_original, (load, copy, convert))):
        return False  # Deferring would bypass someone else's patch.

    def im(self: Any) -> Any:
        if type(deferred := self._im) is Deferred:
            core = deferred.core()
            if self._im is deferred:
                self._im = core
        return storage.fget(self)

    @functools.wraps(load)
    def patched_load(self: Any) -> Any:
        if (
            (fetch := active_fetch())
            and (refusal := images.load(self, fetch))
            and type(vars(self).get("_decoder")) is not Still  # A WebP's frame has been through the pool.
        ):
            fetch.counters.leave(f"decoding {self.format}", refusal)
        return load(self)  # Its result gives access to the pixels, so they are copied into the image here.

    @functools.wraps(copy)
    def patched_copy(self: Any) -> Any:
        source = deferred_source(self)
        return source.copy_of(self) if source else copy(self)

    @functools.wraps(convert)
    def patched_convert(self: Any, mode: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (
            active_fetch()
            and not (args or kwargs)
            and mode == self.mode
            and type(self).copy is patched_copy  # Pillow would call it, and it may have been replaced.
            and (source := deferred_source(self))
        ):
            return source.copy_of(self)
        return convert(self, mode, *args, **kwargs)

    image_class.im = property(im, storage.fset)
    images.pillow_load = load
    image_class.copy, image_class.convert, file_class.load = patched_copy, patched_convert, patched_load
    _name_opened_files()
    return True


def _name_opened_files() -> None:
    """Record the file that `Image.open` is given. Patching `open` itself would break its pickling."""
    if not is_original(is_path := vars(Image).get("is_path", len)):
        return

    def patched(file: Any) -> Any:
        if (fetch := active_fetch()) and sys._getframe(1).f_code.co_name == "open":
            fetch.last_file = name_of(file)
        return is_path(file)

    vars(Image)["is_path"] = patched

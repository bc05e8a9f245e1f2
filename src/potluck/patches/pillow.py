"""The patches of Pillow. The classes themselves are patched, because a subclass would break `==`."""

import functools
import sys
from typing import Any

import PIL
from PIL import Image, ImageFile

from potluck.context.fetch import Fetch, active_fetch
from potluck.context.originals import is_original
from potluck.decode import images
from potluck.decode.deferred import Decoded, Deferred
from potluck.decode.file_names import name_of
from potluck.decode.formats import FORMATS
from potluck.patches.webp import Still
from potluck.transforms.views.view import Pixels

_OLDEST = 11  # The first release in which an image's storage is a property.

_pillow_load: Any = None  # Pillow's own, once the patches are in.


def too_old() -> str | None:
    """Return why Potluck can't work with the installed Pillow, or None if it can."""
    if int(PIL.__version__.partition(".")[0]) < _OLDEST:
        return f"it needs Pillow {_OLDEST} or newer, and this is {PIL.__version__}"
    return None


def install() -> bool:
    global _pillow_load
    image_class: Any = Image.Image
    file_class: Any = ImageFile.ImageFile
    load, copy, convert, storage = file_class.load, image_class.copy, image_class.convert, image_class.im
    if not all(map(is_original, (load, copy, convert))):
        return False  # Deferring would bypass someone else's patch.
    _pillow_load = load

    def im(self: Any) -> Any:
        if type(deferred := self._im) is Deferred:
            core = deferred.core()
            if self._im is deferred:
                self._im = core
        return storage.fget(self)

    @functools.wraps(load)
    def patched_load(self: Any) -> Any:
        if (fetch := active_fetch()) and (refusal := _load_through_pool(self, fetch)):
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
    image_class.copy, image_class.convert, file_class.load = patched_copy, patched_convert, patched_load
    _name_opened_files()
    return True


def _name_opened_files() -> None:
    """`Image.open` first asks `is_path`. A patch of `open` itself would break the pickling of references."""
    if not is_original(is_path := vars(Image).get("is_path", len)):
        return

    def patched(file: Any) -> Any:
        if (fetch := active_fetch()) and sys._getframe(1).f_code.co_name == "open":
            fetch.last_file = name_of(file)
        return is_path(file)

    vars(Image)["is_path"] = patched


def packed_pixels(image: Image.Image) -> Pixels | None:
    """Load the image. If its pixels are still deferred, return them."""
    if source := deferred_source(image):
        return source.for_kernels
    image.load()
    return None


def deferred_source(image: Any) -> Decoded | None:
    """Loads the image if it is one of the pool's formats."""
    if (fetch := active_fetch()) is None or _pillow_load is None:
        return None
    if type(image) in FORMATS:
        _load_through_pool(image, fetch)
    return fetch.source_of(image)


def _load_through_pool(image: Any, fetch: Fetch) -> str | None:
    """Returns the reason if the image still has to be loaded by Pillow."""
    if getattr(image, "_im", True) is not None or not image.tile:
        return None
    fetch.last_file = name_of(getattr(image, "filename", None) or getattr(image, "fp", None))
    if type(vars(image).get("_decoder")) is Still:
        return None  # Its frame has been through the pool already.
    return images.load(image, fetch, _pillow_load)

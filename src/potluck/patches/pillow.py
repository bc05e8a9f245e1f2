"""The patches of Pillow, which make its images lazy. Classes are patched, as a subclass would break `==`.

Pillow reaches an image's pixels through the `im` property. Its patch gives lazy storage to those of Pillow's
own functions that `pillow_callers.py` lists, and real storage to everyone else.
"""

import functools
import io
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageFile, JpegImagePlugin

from potluck.context.fetch import Fetch, active_fetch, current
from potluck.context.file_names import name_of
from potluck.context.originals import is_original
from potluck.patches import pillow_callers, stand_ins
from potluck.patches.pillow_callers import CALLERS, TAKING_TWO, WRAPPING
from potluck.patches.webp import Still
from potluck.pipeline import storage
from potluck.pipeline.images import NO_INFO, LazyImages, bytes_of
from potluck.pipeline.storage import LazyStorage, Unopened
from potluck.transforms.operations import calls
from potluck.transforms.operations.packing import STORAGE, core, unpacked
from potluck.transforms.operations.recording import Recording

_FILTER = Image.Image.filter.__code__ if is_original(Image.Image.filter) else None
_QUANTIZATION = 0xFFDB  # The marker of such a segment.
_NEW = Image.Image._new if is_original(Image.Image._new) else None


def install(_: object) -> bool:
    image_class: Any = Image.Image
    file_class: Any = ImageFile.ImageFile
    load, plain_load = file_class.load, image_class.load
    tobytes, real_im = image_class.tobytes, image_class.im.fget
    if not all(map(is_original, (load, plain_load, tobytes, real_im))):
        return False  # Postponing a decode would bypass someone else's patch.

    def im(self: Any) -> Any:
        if type(held := self._im) is STORAGE:
            if current.fetch is None or id((frame := sys._getframe(1)).f_code) not in WRAPPING:
                return held
            fetch = active_fetch()
            is_wanted = fetch and _takes_lazy_storage(self, frame)
            return LazyStorage(fetch.layers[LazyImages], None, real=held) if fetch and is_wanted else held
        if type(held) is not LazyStorage:
            return real_im(self)
        fetch, frame = active_fetch(), sys._getframe(1)
        code = frame.f_code
        is_usual = code is not _FILTER and type(self)._new is _NEW
        if fetch and id(code) in CALLERS and (is_usual or _takes_lazy_storage(self, frame)):
            if held.recording and held.owner.fetch is fetch:
                return held
            if id(code) in WRAPPING:
                return LazyStorage(fetch.layers[LazyImages], None, real=_hand_out(self, held))
        return _hand_out(self, held)

    @functools.wraps(plain_load)
    def patched_plain_load(self: Any) -> Any:
        held = self._im  # Most of Pillow's methods start with this call, so it is worth a shorter way.
        if type(held) is LazyStorage and held.recording and not self.palette and active_fetch():
            return Unopened(held, self.readonly)
        return plain_load(self)

    @functools.wraps(load)
    def patched_load(self: Any) -> Any:
        if (
            getattr(self, "_im", True) is None
            and self.tile
            and (fetch := active_fetch())
            and (refusal := fetch.layers[LazyImages].load(self))
            and type(vars(self).get("_decoder")) is not Still  # A WebP's frame has been through the pool.
        ):
            fetch.counters.leave(f"decoding {self.format}", refusal)
        return load(self)

    @functools.wraps(tobytes)
    def patched_tobytes(self: Any, *args: Any, **kwargs: Any) -> Any:
        content = None if args or kwargs else bytes_of(self)
        return tobytes(self, *args, **kwargs) if content is None else content

    image_class.im = property(im, image_class.im.fset)
    image_class.load = patched_plain_load
    file_class.load, image_class.tobytes, LazyImages.pillow_load = patched_load, patched_tobytes, load
    core.fill, core.new, core.blend = _making_blanks(core.fill), _making_blanks(core.new), storage.blend
    if is_original(Image.fromarray):
        stand_ins.redirect(Image, "fromarray", _from_array)
    _name_opened_files()
    _cache_quantization_tables()
    pillow_callers.admit()
    return True


def _hand_out(image: Any, held: LazyStorage) -> Any:
    real = held.hand_out()
    if image._im is held:  # Unless another thread has replaced it meanwhile.
        image._im = real
    return real


def _takes_lazy_storage(image: Any, frame: FrameType) -> bool:
    """Whether one of Pillow's functions will pass the storage on to nothing but Pillow's own code."""
    if frame.f_code is _FILTER:
        given = frame.f_locals.get("filter")
        if not is_original(getattr(type(given), "filter", None)) or "filter" in getattr(
            given, "__dict__", ()
        ):
            return False
    return type(image)._new is _NEW or frame.f_code.co_name in TAKING_TWO


def _making_blanks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of the two functions with which `Image.new` makes storage."""

    def make(*arguments: Any) -> Any:
        if (fetch := active_fetch()) and id(sys._getframe(1).f_code) in CALLERS:
            try:
                blank = calls.fill(*arguments)
            except calls.REFUSALS:
                pass
            else:
                palette = original("P", (1, 1), *arguments[2:]) if blank.mode == "P" else None
                return LazyStorage(fetch.layers[LazyImages], blank, palette)
        return original(*arguments)

    return make


def _from_array(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Start a recording from a copy of an RGB array. Other images may share their array's memory."""
    array = args[0] if args and not kwargs and args[1:] in ((), (None,)) else None
    if type(array) is not np.ndarray or array.shape[2:] != (3,) or array.dtype != np.uint8:
        return original(*args, **kwargs)
    height, width, _ = array.shape
    if not (0 < width <= calls.LONGEST >= height > 0 and pillow_callers.MAKES_FROM_ARRAYS.intact()):
        return original(*args, **kwargs)
    pixels = memoryview(array.tobytes())
    if width * height <= storage.SMALL_PIXELS:
        return NO_INFO._new(unpacked(pixels, "RGB", (width, height)))
    images = fetch.layers[LazyImages]
    images.note_source(recording := Recording.of_pixels("RGB", (width, height), pixels))
    return images.image_of(recording, None)


def _name_opened_files() -> None:
    """Record the file that `Image.open` is given. Patching `open` itself would break its pickling."""
    if not is_original(is_path := vars(Image).get("is_path", len)):
        return

    def patched(file: Any) -> Any:
        if (fetch := active_fetch()) and sys._getframe(1).f_code.co_name == "open":
            fetch.last_file = name_of(file)
        return is_path(file)

    vars(Image)["is_path"] = patched


def _cache_quantization_tables() -> None:
    """Parse each JPEG quantization table once. That is a third of `Image.open`, and photos share a few."""
    plugin: Any = JpegImagePlugin
    *names, parse = plugin.MARKER[_QUANTIZATION]

    @functools.lru_cache(maxsize=256)
    def tables_in(segment: bytes) -> Any:
        parse(parsed := SimpleNamespace(fp=io.BytesIO(segment), quantization={}), _QUANTIZATION)
        return parsed.quantization

    def patched(image: Any, marker: int) -> None:
        if active_fetch() is None:
            parse(image, marker)
            return
        length = image.fp.read(2)
        segment = length + ImageFile._safe_read(image.fp, plugin.i16(length) - 2)
        for number, table in tables_in(bytes(segment)).items():
            image.quantization[number] = table.copy()

    if is_original(parse):
        plugin.MARKER[_QUANTIZATION] = (*names, patched)

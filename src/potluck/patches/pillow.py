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

from potluck.context.fetch import Fetch, active_fetch
from potluck.context.file_names import name_of
from potluck.context.originals import is_original
from potluck.patches import pillow_callers, stand_ins
from potluck.patches.webp import Still
from potluck.pipeline import storage
from potluck.pipeline.images import LazyImages, bytes_of
from potluck.pipeline.storage import LazyStorage
from potluck.transforms.operations import calls
from potluck.transforms.operations.packing import core
from potluck.transforms.operations.recording import Recording

_FILTER = Image.Image.filter.__code__ if is_original(Image.Image.filter) else None
_QUANTIZATION = 0xFFDB  # The marker of such a segment.
_STORAGE = type(core.new("L", (1, 1)))

# By the `id` of a function's code: whether it gets Pillow's own storage wrapped too, and not as it is.
_callers: dict[int, bool] = {}


def install(_: object) -> bool:
    image_class: Any = Image.Image
    file_class: Any = ImageFile.ImageFile
    load, tobytes, real_im = file_class.load, image_class.tobytes, image_class.im.fget
    if not all(map(is_original, (load, image_class.load, tobytes, real_im))):
        return False  # Postponing a decode would bypass someone else's patch.

    def im(self: Any) -> Any:
        held = self._im
        if (fetch := active_fetch()) and (
            wraps := _callers.get(id((frame := sys._getframe(1)).f_code))
        ) is not None:
            is_lazy = type(held) is LazyStorage and held.recording and held.owner.fetch is fetch
            if (is_lazy or wraps) and (frame.f_code is not _FILTER or _has_pillows_filter(frame)):
                return held if is_lazy else _wrapped(real(self), fetch)
        return real(self)

    def real(image: Any) -> Any:
        if type(held := image._im) is LazyStorage:
            handed_out = held.hand_out()
            if image._im is held:
                image._im = handed_out
        return real_im(image)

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
    file_class.load, image_class.tobytes, LazyImages.pillow_load = patched_load, patched_tobytes, load
    core.fill, core.new, core.blend = _making_blanks(core.fill), _making_blanks(core.new), storage.blend
    if is_original(Image.fromarray):
        stand_ins.redirect(Image, "fromarray", _from_array)
    _name_opened_files()
    _cache_quantization_tables()
    pillow_callers.admit(_callers)
    return True


def _wrapped(held: Any, fetch: Fetch) -> Any:
    return LazyStorage(fetch.layers[LazyImages], None, real=held) if type(held) is _STORAGE else held


def _has_pillows_filter(frame: FrameType) -> bool:
    """Whether `Image.filter` will pass the storage to Pillow's own code, and not to a user's filter."""
    given = frame.f_locals.get("filter")
    return is_original(getattr(type(given), "filter", None)) and "filter" not in getattr(
        given, "__dict__", ()
    )


def _making_blanks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of the two functions with which `Image.new` makes storage."""

    def make(*arguments: Any) -> Any:
        if (fetch := active_fetch()) and id(sys._getframe(1).f_code) in _callers:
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
    images = fetch.layers[LazyImages]
    images.note_source(recording := Recording.of_pixels("RGB", (width, height), memoryview(array.tobytes())))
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

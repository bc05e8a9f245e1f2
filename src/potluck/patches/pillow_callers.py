"""The functions of Pillow that are given lazy storage, and the check that the installed ones work with it."""

import hashlib
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from PIL import Image, ImageFilter, ImageOps

from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch, suspended
from potluck.context.originals import PatchDetector, is_original
from potluck.context.profiler import ChainProfiler
from potluck.pipeline.images import LazyImages

MAKES_FROM_ARRAYS = PatchDetector(Image, ("frombuffer", "frombytes", "new"))

_SIZE = (9, 7)
_METHODS = vars(Image.Image)


def _in_place(image: Any, change: Callable[[Any], object]) -> Any:
    change(changed := image.copy())
    return changed


# Each function, with a call that goes through it.
_CALLS: list[tuple[Any, Callable[[Any], Any]]] = [
    (_METHODS["load"], lambda image: image.load()[1, 2]),
    (_METHODS["copy"], lambda image: image.copy()),
    (_METHODS["crop"], lambda image: image.crop((1, 2, 12, 6))),
    (_METHODS["resize"], lambda image: image.resize((5, 8), box=(0.5, 1, 8, 7))),
    (_METHODS["reduce"], lambda image: image.reduce(2)),
    (_METHODS["thumbnail"], lambda image: _in_place(image, lambda copy: copy.thumbnail((4, 4)))),
    (_METHODS["transpose"], lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    (_METHODS["convert"], lambda image: image.convert("L")),
    (_METHODS["point"], lambda image: image.point([7, 99] * 384)),
    (_METHODS["filter"], lambda image: image.filter(ImageFilter.BoxBlur(1))),
    (_METHODS["histogram"], lambda image: image.histogram()),
    (_METHODS["getpalette"], lambda image: image.getpalette()),
    (_METHODS["getbbox"], lambda image: image.getbbox()),
    (_METHODS["getextrema"], lambda image: image.getextrema()),
    (_METHODS["getchannel"], lambda image: image.getchannel(1)),
    (_METHODS["split"], lambda image: image.split()[2]),
    (_METHODS["paste"], lambda image: ImageOps.expand(image, 1, (1, 2, 3))),
    (Image.new, lambda image: ImageOps.expand(image, 1, (1, 2, 3))),
    (_METHODS.get("_Image__transformer"), lambda image: image.rotate(20, fillcolor=(1, 2, 3))),
    (Image.blend, lambda image: Image.blend(image.copy(), image, 0.3)),
    (ImageOps.exif_transpose, lambda image: ImageOps.exif_transpose(image)),
]
TAKING_TWO = frozenset({"histogram", "paste", "__transformer"})  # They give one image's storage another's.
_COSTLY = frozenset({"resize", "filter", "blend"})  # Their kernels may repay a copy out of Pillow.

CALLERS: dict[int, CodeType] = {}  # The code of the functions that have passed their check, by its `id`.
WRAPPING: set[int] = set()  # Those of them that get even Pillow's own storage as lazy storage.


def admit() -> None:
    """Add each function to `CALLERS`, if its call gives the same with lazy storage."""
    noise = hashlib.shake_128(b"potluck").digest(_SIZE[0] * _SIZE[1] * 3)
    with suspended():
        real = Image.frombytes("RGB", _SIZE, noise)
        for function, call in _CALLS:
            if is_original(function := function and inspect.unwrap(function)):
                codes = [function.__code__, *filter(inspect.iscode, function.__code__.co_consts)]
                CALLERS.update({id(code): code for code in codes})
                WRAPPING.update(map(id, codes) if function.__name__ in TAKING_TWO | _COSTLY else ())
                with (fetch := Fetch(None, Counters(), ChainProfiler(), DecodeHistory())):
                    images = fetch.layers[LazyImages]
                    result = _outcome(call, images.image_of(images.snapshot(real.im), None))
                if result != _outcome(call, real):
                    for code in codes:
                        WRAPPING.discard(id(CALLERS.pop(id(code))))


def _outcome(call: Callable[[Any], Any], image: Image.Image) -> object:
    try:
        result = call(image)
        return (result.mode, result.size, result.tobytes()) if isinstance(result, Image.Image) else result
    except Exception as error:  # Another release may fail in any way. That is no fault of the job's.
        return error

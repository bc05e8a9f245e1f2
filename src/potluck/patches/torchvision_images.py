"""The patches of torchvision's functions that take a Pillow image through NumPy, wherever they are called."""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image

from potluck.context.fetch import Fetch, suspended
from potluck.context.originals import PatchDetector, is_original
from potluck.context.plain_tensors import is_unobserved
from potluck.decode.formats import FORMATS
from potluck.patches import stand_ins, tensors
from potluck.pipeline.images import LazyImages
from potluck.transforms import kernels, lookup_table
from potluck.transforms.operations.packing import PLAIN_MODES
from potluck.transforms.shortcuts import colour
from potluck.transforms.shortcuts.view import View

_READING = PatchDetector(Image.Image, ("tobytes",))


def install(functional: Any) -> bool:
    """Patch v1's functions, which v2 calls too."""
    if not all(
        map(is_original, (functional.to_tensor, functional.pil_to_tensor, functional.F_pil.adjust_hue))
    ):
        return False
    stand_ins.redirect(functional, "to_tensor", _to_tensor)
    stand_ins.redirect(functional, "pil_to_tensor", _pil_to_tensor)
    stand_ins.redirect(functional.F_pil, "adjust_hue", _adjust_hue)
    return True


def _has_kernels(image: Any) -> bool:
    if not (type(image) is Image.Image or type(image) in FORMATS) or image.mode not in PLAIN_MODES:
        return False
    is_ordinary = 1 < min(image.size) <= max(image.size) <= kernels.MAX_SIDE
    return is_ordinary and is_unobserved() and _READING.intact() and not kernels.unavailable()


def _to_tensor(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and not kwargs and _has_kernels(image := args[0]):
        parameters = ("to_tensor", torch.get_default_dtype())
        if table := lookup_table.table_for(image.mode, [original], parameters):
            images = fetch.layers[LazyImages]
            return table.apply(images.exit(image), images.write, None)
    tensor = tensors.array_to_tensor(*args) if len(args) == 1 and not kwargs else None
    return original(*args, **kwargs) if tensor is None else tensor


def _pil_to_tensor(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) != 1 or kwargs or not _has_kernels(args[0]):
        return original(*args, **kwargs)
    images = fetch.layers[LazyImages]
    recording = images.exit(args[0])
    array = np.empty(recording.shape, np.uint8)  # As in the library, the tensor is a view of an array.
    images.write(recording, array.data.cast("B"))
    return torch.from_numpy(array).permute(2, 0, 1)


def _adjust_hue(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = stand_ins.bind(("img", "hue_factor"), args, kwargs) or {}
    image, factor = given.get("img", 0), given.get("hue_factor")
    is_usual = type(factor) is float and abs(factor) <= 0.5
    if is_usual and _has_kernels(image) and colour.is_intact() and _hue_agrees(original):
        return _turned(image, given["hue_factor"], fetch.layers[LazyImages])
    return original(*args, **kwargs)


def _turned(image: Image.Image, factor: float, images: LazyImages) -> Image.Image:
    colour.turn_hue(view := View(image, images), factor)
    return view.to_image()


@functools.cache
def _hue_agrees(original: Any) -> bool:
    with suspended():
        image = Image.fromarray(np.random.RandomState(0).randint(256, size=(29, 37, 3), dtype=np.uint8))
        image.info["note"] = "The result doesn't keep this."
        return all(_turned(image, factor, LazyImages()) == original(image, factor) for factor in (-0.4, 0.07))

"""The transform that comes with torchvision's classification weights, as a `Compose` that does the same.

Its own code makes three passes over a float tensor, where a `Compose`'s shortcuts make one.
"""

import functools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image

from potluck.context.fetch import suspended
from potluck.context.originals import is_hooked, is_original
from potluck.transforms.shortcuts import options
from potluck.transforms.shortcuts.known import identify
from potluck.transforms.shortcuts.table import V1

PRESETS = f"{V1}._presets"


def as_compose(transform: Any) -> Any:
    """Return a `Compose` that treats Pillow images as this preset does, or else the transform itself."""
    cls = type(transform)
    if cls is not getattr(sys.modules.get(PRESETS), "ImageClassification", None) or is_hooked(transform):
        return transform
    lists: list[Any] = [
        getattr(transform, name, None) for name in ("resize_size", "crop_size", "mean", "std")
    ]
    is_plain = (
        "forward" not in vars(transform)
        and is_original(cls.forward)
        and is_original(cls.__call__)
        and _agrees(cls)
    )
    if not (is_plain and all(map(options.are_numbers, lists)) and transform.antialias is True):
        return transform
    if not all(len(size) == 1 and options.is_length(size[0]) for size in lists[:2]):
        return transform
    try:
        compose = _compose(transform.interpolation, *lists[0], *lists[1], *map(tuple, lists[2:]))
    except (TypeError, ValueError):
        return transform
    knowns = [(identify(step), step) for step in (compose, *compose.transforms)]
    return compose if all(known and known.is_plain(step) for known, step in knowns) else transform


@functools.lru_cache(maxsize=16, typed=True)
def _compose(interpolation: Any, resize: int, crop: int, mean: Any, std: Any) -> Any:
    t: Any = sys.modules[V1]
    geometry = [t.Resize([resize], interpolation), t.CenterCrop(crop)]
    return t.Compose([*geometry, t.PILToTensor(), t.ConvertImageDtype(torch.float), t.Normalize(mean, std)])


@functools.cache
@suspended()
def _agrees(cls: Any) -> bool:
    image = Image.fromarray(np.random.RandomState(0).randint(256, size=(29, 37, 3), dtype=np.uint8))
    preset = cls(crop_size=16, resize_size=21)
    ours, theirs = (
        _compose(preset.interpolation, 21, 16, (*preset.mean,), (*preset.std,))(image),
        preset(image),
    )
    return bool(ours.equal(theirs) and ours.stride() == theirs.stride())

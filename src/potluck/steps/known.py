"""The table of known steps. A step is known by its exact type, with no hooks and no patched methods."""

import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from potluck.steps import colour, geometry, levels
from potluck.steps.originals import Watch, is_hooked

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """A step has either `move`, or `parameters` and a place among the levels."""

    name: str
    modules: tuple[str, ...] = (V1, V2)
    examples: list[Arguments] = field(default_factory=lambda: [{}])  # Checked against the library before use.
    move: Callable[[Any], geometry.Move | str] | None = None
    parameters: Callable[[Any], Hashable | None] = levels.no_parameters
    makes_tensor: bool = False


_FLIPS: list[Arguments] = [{"p": 0.0}, {"p": 0.5}, {"p": 1.0}]
_FLOAT: Arguments = {"dtype": torch.float32}

ROWS = [
    Row(
        "RandomResizedCrop",
        examples=[
            {"size": 16},
            {"size": (40, 9), "interpolation": 3, "scale": (0.9, 1.1)},
            {"size": 8, "scale": (2, 3), "ratio": (0.5, 0.7)},
        ],
        move=geometry.random_resized_crop,
    ),
    Row(
        "Resize",
        examples=[{"size": 17}, {"size": 20, "max_size": 23}, {"size": (9, 50), "interpolation": 3}],
        move=geometry.resize,
    ),
    Row("CenterCrop", examples=[{"size": 18}, {"size": (20, 7)}, {"size": 32}], move=geometry.center_crop),
    Row(
        "RandomCrop",
        examples=[
            {"size": 18},
            {"size": (29, 7)},
            {"size": 38, "padding": (1, 2, 3, 4), "pad_if_needed": True, "fill": (9, 8, 7)},
        ],
        move=geometry.random_crop,
    ),
    Row("RandomHorizontalFlip", examples=_FLIPS, move=geometry.horizontal_flip),
    Row("RandomVerticalFlip", examples=_FLIPS, move=geometry.vertical_flip),
    Row(
        "ColorJitter",
        examples=[
            {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4},
            {"brightness": (1.1, 1.9), "contrast": (0.1, 0.9)},
            {"contrast": (1.1, 1.9), "saturation": (1.5, 3)},
            {"saturation": (0.1, 0.9)},
        ],
        move=colour.color_jitter,
    ),
    Row("ToTensor", makes_tensor=True),
    Row("PILToTensor", makes_tensor=True),
    Row("ToImage", (V2,), makes_tensor=True),
    Row("ToPureTensor", (V2,)),
    Row("ConvertImageDtype", examples=[_FLOAT], parameters=levels.dtype_parameters),
    Row("ToDtype", (V2,), examples=[_FLOAT | {"scale": True}], parameters=levels.dtype_parameters),
    Row("Normalize", examples=[{"mean": [0.45], "std": [0.22]}], parameters=levels.normalize_parameters),
]

_METHODS = frozenset(
    {"__call__", "_call_impl", "forward", "get_params", "make_params", "transform", "check_inputs"}
    | {"_call_kernel", "_needs_transform_list", "_generate_value"}
)
_OVERRIDES = _METHODS | {"_transformed_types"}

_GEOMETRY = ("resize", "crop", "center_crop", "resized_crop", "pad", "hflip", "vflip")
_COLOUR = ("adjust_brightness", "adjust_contrast", "adjust_saturation")
_LEVELS = ("to_tensor", "pil_to_tensor", "to_image", "to_dtype", "convert_image_dtype", "normalize")
_BYPASSED = {  # The functions that known steps would call, by module and class.
    (f"{V1}.functional", None): (*_GEOMETRY, *_COLOUR, *_LEVELS),
    (f"{V1}._functional_pil", None): (*_GEOMETRY, *_COLOUR),
    (f"{V2}.functional", None): (*_GEOMETRY, *_COLOUR, *_LEVELS, "horizontal_flip", "vertical_flip"),
    ("torch", None): ("rand", "randint"),
    ("PIL.Image", None): ("blend",),
    ("PIL.Image", "Image"): ("crop", "resize", "transpose"),
}


class Known:
    """One of torchvision's classes. `row` is None for `Compose`."""

    def __init__(self, cls: type, row: Row | None) -> None:
        self.row = row
        self.matches_library: bool | None = None  # Not checked yet.
        self._methods = Watch(cls, _METHODS)

    def is_plain(self, step: object) -> bool:
        return self._methods.intact() and _OVERRIDES.isdisjoint(vars(step)) and not is_hooked(step)


_by_type: "weakref.WeakKeyDictionary[type, Known | None]" = weakref.WeakKeyDictionary()
_watches: dict[tuple[str, str | None], Watch] = {}


def identify(step: object) -> Known | None:
    cls = type(step)
    try:
        return _by_type[cls]
    except KeyError:
        known = _by_type[cls] = _look_up(cls)
        return known


def _look_up(cls: type) -> Known | None:
    # A script can put a class of its own in torchvision's namespace, but not give it this module.
    if not str(cls.__module__).startswith(V1):
        return None
    modules = [name for name in (V1, V2) if getattr(sys.modules.get(name), cls.__name__, None) is cls]
    if modules and cls.__name__ == "Compose":
        return Known(cls, None)
    rows = (row for row in ROWS if row.name == cls.__name__ and set(row.modules) & set(modules))
    return next((Known(cls, row) for row in rows), None)


def libraries_intact() -> bool:
    if len(_watches) < len(_BYPASSED):
        for (name, cls), functions in _BYPASSED.items():
            if (name, cls) not in _watches and (module := sys.modules.get(name)):
                _watches[name, cls] = Watch(getattr(module, cls) if cls else module, functions)
    return all([watch.intact() for watch in list(_watches.values())])  # noqa: C419 (a generator is slower)

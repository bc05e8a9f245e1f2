"""Recognising a known step: by its exact type, with no hooks and no patched methods."""

import sys
import weakref

from potluck.context.originals import LIBRARIES, Bypassed, PatchDetector, is_hooked
from potluck.transforms.shortcuts.table import RULES, TIMM, V1, V2, StepRule

_METHODS = frozenset(
    {"__call__", "_call_impl", "forward", "get_params", "make_params", "transform", "check_inputs"}
    | {"_call_kernel", "_needs_transform_list", "_generate_value"}
    | {"_augmentation_space", "_get_random_item", "_apply_image_or_video_transform"}
    | {"_flatten_and_extract_image_or_video", "_unflatten_and_insert_image_or_video"}
)
_OVERRIDES = _METHODS | {"_transformed_types"}

# The steps may call any function in these.
_V1_MODULES = ("functional", "_functional_pil", "_functional_tensor", "transforms")
_V2_MODULES = (
    *("functional", "_utils", "_transform", "_geometry", "_color", "_misc", "_augment", "_auto_augment"),
    *(f"functional._{name}" for name in ("utils", "meta", "geometry", "color", "misc", "type_conversion")),
)
_BYPASSED = Bypassed(
    {
        **{(f"{V1}.{name}", None): None for name in _V1_MODULES},
        **{(f"{V2}.{name}", None): None for name in _V2_MODULES},
        ("torch", None): ("rand", "randint"),
        ("PIL.Image", None): ("blend",),
        ("PIL.Image", "Image"): ("crop", "resize", "transpose"),
    }
)
libraries_intact = _BYPASSED.intact


class KnownClass:
    """A step class of torchvision or timm, and the results of its checks. `rule` is None for `Compose`."""

    def __init__(self, cls: type, rule: StepRule | None) -> None:
        self.rule = rule
        self.matches_library: bool | None = None  # Not checked yet.
        self.matches_on_tensors = False
        self._methods = PatchDetector(cls, _METHODS, LIBRARIES | {cls.__module__.partition(".")[0]})

    def is_plain(self, step: object) -> bool:
        return self._methods.intact() and _OVERRIDES.isdisjoint(vars(step)) and not is_hooked(step)


_by_type: "weakref.WeakKeyDictionary[type, KnownClass | None]" = weakref.WeakKeyDictionary()


def identify(step: object) -> KnownClass | None:
    """Return the step's class as a known one, or None if it has no rule."""
    cls = type(step)
    try:
        return _by_type[cls]
    except KeyError:
        known = _by_type[cls] = _look_up(cls)
        return known


def _look_up(cls: type) -> KnownClass | None:
    # A script can put a class of its own in a library's namespace, but not give it this module.
    if not str(cls.__module__).startswith((V1, TIMM)):
        return None
    modules = [name for name in (V1, V2, TIMM) if getattr(sys.modules.get(name), cls.__name__, None) is cls]
    if modules and cls.__name__ == "Compose":
        return KnownClass(cls, None)
    rules = (rule for rule in RULES if rule.name == cls.__name__ and set(rule.modules) & set(modules))
    return next((KnownClass(cls, rule) for rule in rules), None)

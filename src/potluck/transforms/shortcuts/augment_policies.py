"""The draws of `RandAugment`, `TrivialAugmentWide` and `AutoAugment`. `geometry.py` explains the functions.

The names and strengths of the operations come from the step's own tables, read once for each size of image.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from potluck.context.originals import is_original
from potluck.transforms.shortcuts import augment_ops, colour, draws
from potluck.transforms.shortcuts.augment_ops import AugmentOps
from potluck.transforms.shortcuts.geometry import ViewOp
from potluck.transforms.shortcuts.options import is_v2
from potluck.transforms.shortcuts.view import View

OpCheck = tuple[ViewOp, Callable[[Image.Image], Any]]

_AUTO_AUGMENT_BINS = 10
_MOST_BINS = 1000
_OTHER_NUMBERS = "its parameters are not plain numbers in range"


@dataclass
class _Operation:
    name: str
    make: Callable[..., Any]  # Gives a tensor of its magnitudes, or None if it has none.
    signed: bool

    @functools.cached_property
    def magnitudes(self) -> list[float] | None:
        """Its magnitudes, listed on first use: each size of image may need only one operation's."""
        return None if (values := self.make()) is None else list(map(float, values.tolist()))


# All the operations, for an image of this height and width.
_Space = Callable[[int, int], list[_Operation]]


@functools.lru_cache(maxsize=128)
def _v1_operations(method: Any, *arguments: Any) -> list[_Operation]:
    """List a v1 policy's operations. `method` is its `_augmentation_space`, which doesn't use the step."""
    table = method(None, *arguments)
    return [
        _Operation(name, lambda values=values: values if values.ndim else None, signed)
        for name, (values, signed) in table.items()
    ]


@functools.lru_cache(maxsize=128)
def _v2_operations(table: tuple[Any, ...], *arguments: int) -> list[_Operation]:
    return [_Operation(name, functools.partial(make, *arguments), signed) for name, (make, signed) in table]


def _space(step: Any, bins: Any, sized: bool) -> _Space | str:
    if type(bins) is not int or not 2 <= bins <= _MOST_BINS:
        return _OTHER_NUMBERS
    if not is_v2(step):
        method = type(step)._augmentation_space
        return lambda *size: _v1_operations(method, bins, size) if sized else _v1_operations(method, bins)
    table = tuple(step._AUGMENTATION_SPACE.items()) if type(step._AUGMENTATION_SPACE) is dict else ()
    if not table or not all(map(_is_original_entry, table)):
        return "its table of operations has been changed"
    return lambda height, width: _v2_operations(table, bins, height, width)


def _is_original_entry(item: tuple[Any, Any]) -> bool:
    name, entry = item
    plain = type(name) is str and type(entry) is tuple and len(entry) == 2 and type(entry[1]) is bool
    return plain and is_original(entry[0])


def _op(
    step: Any, bins: Any, sized: bool, run: Callable[[View, AugmentOps, list[_Operation]], None]
) -> ViewOp | str:
    if isinstance(ops := augment_ops.read(step), str):
        return ops
    if isinstance(space := _space(step, bins, sized), str):
        return space

    def op(view: View) -> str | None:
        if view.has_transparency:
            return colour.TRANSPARENT
        run(view, ops, space(view.height, view.width))
        return None

    return op


def _apply_any(view: View, ops: AugmentOps, operations: list[_Operation], strength: int | None) -> None:
    """Apply a random operation with a random sign, at this strength or else a random one."""
    operation = operations[draws.up_to(len(operations) - 1)]
    magnitude = 0.0
    if (values := operation.magnitudes) is not None:
        magnitude = values[draws.up_to(len(values) - 1) if strength is None else strength]
        if operation.signed and (draws.happens_at_most(0.5) if ops.v2 else draws.up_to(1)):
            magnitude = -magnitude
    ops.apply(view, operation.name, magnitude)


def rand_augment(step: Any) -> ViewOp | str:
    count, strength, bins = step.num_ops, step.magnitude, step.num_magnitude_bins
    if not (type(count) is type(strength) is type(bins) is int and 0 <= strength < bins):
        return _OTHER_NUMBERS

    def run(view: View, ops: AugmentOps, operations: list[_Operation]) -> None:
        for _ in range(count):
            _apply_any(view, ops, operations, strength)

    return _op(step, bins, True, run)


def trivial_augment(step: Any) -> ViewOp | str:
    return _op(step, step.num_magnitude_bins, False, functools.partial(_apply_any, strength=None))


def auto_augment(step: Any) -> ViewOp | str:
    v2 = is_v2(step)
    policies = step._policies if v2 else step.policies
    if not _are_original_policies(policies, step):
        return "its policies have been changed"

    def run(view: View, ops: AugmentOps, operations: list[_Operation]) -> None:
        policy, by_name = policies[draws.up_to(len(policies) - 1)], {each.name: each for each in operations}
        # v1 makes all of its draws first, and v2 each one when it is needed.
        chosen = [] if v2 else [draws.happens_at_most(probability) for _, probability, _ in policy]
        negated = [] if v2 else [draws.up_to(1) == 0 for _ in policy]
        for number, (name, probability, strength) in enumerate(policy):
            if draws.happens_at_most(probability) if v2 else chosen[number]:
                values = by_name[name].magnitudes
                magnitude = 0.0 if values is None else values[strength]
                if by_name[name].signed and (draws.happens_at_most(0.5) if v2 else negated[number]):
                    magnitude = -magnitude
                ops.apply(view, name, magnitude)

    return _op(step, _AUTO_AUGMENT_BINS, True, run)


def _are_original_policies(policies: Any, step: Any) -> bool:
    if type(policies) is not list or type(step.policy).__name__ != "AutoAugmentPolicy":
        return False
    return is_original(type(step)._get_policies) and policies == type(step)._get_policies(step, step.policy)


def op_checks(example: Any) -> Iterator[OpCheck]:
    """Yield every operation of the example, and every warp with every filter, beside the library's code."""
    from torchvision.transforms import InterpolationMode  # Loaded by now.

    warps = {"ShearX": 0.1, "ShearY": -0.3, "TranslateX": 4.7, "TranslateY": -4.7, "Rotate": -27.0}
    tones = {"Brightness": 0.3, "Color": -0.3, "Contrast": 0.3, "Sharpness": 0.9, "Posterize": 5.0}
    tones |= {"Solarize": 0.7 if is_v2(example) else 178.5}
    tones |= dict.fromkeys(("AutoContrast", "Equalize", "Invert", "Identity"), 0.0)
    for mode in augment_ops.FILTERS:
        step = type(example)(interpolation=InterpolationMode(mode), fill=example.fill)
        if isinstance(ops := augment_ops.read(step), str):
            raise ValueError(ops)
        for name, magnitude in (warps | tones if mode == "nearest" else warps).items():
            arguments: dict[str, Any] = {"name": name, "magnitude": magnitude}
            yield functools.partial(ops.apply, **arguments), functools.partial(ops.by_library, **arguments)

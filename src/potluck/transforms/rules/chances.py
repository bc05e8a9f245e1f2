"""Whether a step happens. torchvision makes this comparison in three ways, which differ on rare draws."""

import struct
from typing import Any

from potluck.transforms.rules import draws

OTHER_PROBABILITY = "its probability is not a plain number from 0 to 1"

_FLOAT32 = struct.Struct("f")


def is_v2(step: Any) -> bool:
    return hasattr(type(step), "make_params")


def is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and bool(low <= value <= high)


def is_probability(value: object) -> bool:
    return is_number(value, 0, 1)


def are_numbers(values: Any) -> bool:
    return type(values) in (list, tuple) and all(type(value) in (int, float) for value in values)


def as_float32(number: float) -> float:
    """What a Python number becomes when it is compared with a tensor."""
    return float(_FLOAT32.unpack(_FLOAT32.pack(number))[0])


def below(probability: float) -> bool:
    """`torch.rand(1) < probability`"""
    return draws.happens(probability)


def at_most(probability: float) -> bool:
    """`torch.rand(1) <= probability`"""
    return draws.between(0.0, 1.0) <= as_float32(probability)


def item_below(probability: float) -> bool:
    """`torch.rand(1).item() < probability`"""
    return draws.between(0.0, 1.0) < probability


def python_random(step: Any) -> Any:
    """Python's `random`, as the step's own code sees it."""
    return type(step).__call__.__globals__["random"]

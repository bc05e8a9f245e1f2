"""Checks that a step's options are plain values. The step itself must handle any others, or raise."""

from typing import Any

OTHER_PROBABILITY = "its probability is not a plain number from 0 to 1"


def is_v2(step: Any) -> bool:
    return hasattr(type(step), "make_params")


def is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and bool(low <= value <= high)


def is_probability(value: Any) -> bool:
    return type(value) in (int, float) and bool(0 <= value <= 1)


def are_numbers(values: Any) -> bool:
    return type(values) in (list, tuple) and all(type(value) in (int, float) for value in values)


def is_length(side: object) -> bool:
    return type(side) is int and side > 0


def is_size(size: Any) -> bool:
    return type(size) in (list, tuple) and len(size) == 2 and is_length(size[0]) and is_length(size[1])


def is_range(bounds: Any) -> bool:
    if type(bounds) not in (list, tuple) or len(bounds) != 2:
        return False
    low, high = bounds
    return type(low) in (int, float) and type(high) in (int, float) and bool(0 <= low <= high < 1e6)

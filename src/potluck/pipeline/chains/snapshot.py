"""Checking that steps are unchanged, in a fraction of the time that reading them again would take."""

import enum
import itertools
from collections.abc import Collection
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as nn

from potluck.context.settings import has_torch_mode, keeps_subclasses

_FIXED = (type(None), bool, int, float, str, type, torch.dtype, enum.Enum, np.generic)
# Of the dozen containers in each module, those that don't bear on what calling a step gives.
_IRRELEVANT = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_INNER_STEPS = "transforms"  # They are listed afresh in each run.
_DEEPEST = 12
_MOST_NUMBERS = 64


class StepsSnapshot:
    """A record of some steps, and of every object that they refer to apart from other steps."""

    def __init__(self) -> None:
        self._filled: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = [nn._global_forward_hooks, nn._global_forward_pre_hooks]
        self._owners: list[object] = []
        self._arrays: list[Any] = []
        self._objects: list[object] = []
        self._numbers: list[object] = []
        self._settings = _settings()
        self._refused: set[int] = set()

    def add(self, step: object) -> bool:
        """Record a step, while the others are unchanged. Return False if it could change unnoticed."""
        if id(step) in self._refused:
            return False
        self._owners.append(step)
        self._filled.append((fields := vars(step)).values())
        relevant = [
            value for name, value in fields.items() if name not in _IRRELEVANT and name != _INNER_STEPS
        ]
        if not all(self._follow(value, 0) for value in relevant):
            self._refused.add(id(step))
        self._objects, self._numbers = self._read_objects(), self._read_numbers()
        return id(step) not in self._refused

    def holds(self) -> bool:
        """Whether nothing has changed. It compares by identity: 1 equals 1.0, and `==` may run user code."""
        objects = self._read_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(is_, objects, self._objects))
            and not any(self._empty)
            and _settings() == self._settings
            and (not self._arrays or self._read_numbers() == self._numbers)
        )

    def _read_objects(self) -> list[object]:
        owners = self._owners
        return [*itertools.chain(*self._filled), *map(type, owners), *map(vars, owners)]

    def _read_numbers(self) -> list[object]:
        return [(array.dtype, getattr(array, "requires_grad", 0), array.tolist()) for array in self._arrays]

    def _follow(self, value: Any, depth: int) -> bool:
        """Record the value and its contents. Return False if it could change unnoticed."""
        kind = type(value)
        if issubclass(kind, _FIXED):
            return True
        if kind is np.ndarray or kind is torch.Tensor:
            few = (value.size if kind is np.ndarray else value.numel()) <= _MOST_NUMBERS
            self._arrays += [value] * few
            return bool(few)
        if depth > _DEEPEST:
            return False
        if not issubclass(kind, list | tuple | set | dict):
            return False
        if not value:
            self._empty.append(value)
            return True
        items = value.values() if isinstance(value, dict) else value
        if kind is not tuple:
            self._filled.append(items)
        return all(self._follow(item, depth + 1) for item in items)


def _settings() -> object:
    """Return the settings that decide how steps are read. A `with` block in a dataset could change them."""
    return torch.get_default_dtype(), has_torch_mode(), keeps_subclasses()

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
from potluck.transforms.rules.known import identify

_FIXED = (type(None), bool, int, float, str, type, torch.dtype, enum.Enum, np.generic)
# Of the dozen containers in each module, those that don't bear on what calling a step gives.
_IRRELEVANT = frozenset(vars(nn.Module())) - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
_DEEPEST = 12
_MOST_NUMBERS = 64


class StepsSnapshot:
    """A record of a list of steps, and of every object that its first `count` steps refer to."""

    def __init__(self, steps: Collection[Any], count: int) -> None:
        self._filled: list[Collection[Any]] = [steps]
        self._empty: list[Collection[Any]] = [nn._global_forward_hooks, nn._global_forward_pre_hooks]
        self._owners: list[object] = []
        self._arrays: list[Any] = []
        self.is_complete = all(self._follow(step, 0) for step in itertools.islice(steps, count))
        self._objects, self._numbers = self._read_objects(), self._read_numbers()
        self._settings = _settings()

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
        if kind is torch.nn.ModuleList or identify(value):
            self._owners.append(value)
            self._filled.append(vars(value).values())
            return all(self._follow(v, depth + 1) for k, v in vars(value).items() if k not in _IRRELEVANT)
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

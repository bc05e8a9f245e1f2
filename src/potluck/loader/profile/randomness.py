"""Finding the random generators that a dataset and its steps own, so that no advice ignores them."""

import itertools
import random
import re
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DEEPEST, _WIDEST, _MOST_OBJECTS = 6, 64, 1000


def before_generators(dataset: Any) -> frozenset[str] | None:
    """Return the classes of the steps that come before any that may draw, or None if none may."""
    names: set[str] = set()
    module = sys.modules.get(str(type(dataset).__module__))
    if any(issubclass(type(value), _GENERATORS) for value in list(_attributes(module).values())):
        return frozenset()
    for seen, (thing, is_step) in enumerate(_walk(dataset, 0, is_step=False)):
        if seen >= _MOST_OBJECTS or _may_draw(thing):
            return frozenset(names)
        if is_step:
            names.add(type(thing).__name__)
    return None


def _may_draw(thing: Any) -> bool:
    """Return whether it holds a generator, or it or its code has a name that suggests one."""
    held = [thing, *itertools.islice(_attributes(thing).values(), _WIDEST), *vars(type(thing)).values()]
    names = [name for one in held if type(one) is FunctionType for name in one.__code__.co_names]
    is_named = re.search("[Rr]and|rng", " ".join([type(thing).__name__, *names]))
    return bool(is_named) or any(issubclass(type(one), _GENERATORS) for one in held)


def _walk(thing: Any, depth: int, is_step: bool) -> Iterator[tuple[Any, bool]]:
    """Yield the objects within this one in order. A `Compose` stands for its steps."""
    attributes, inner = _attributes(thing), []
    if type(thing) in (list, tuple):
        inner = list(thing[: _WIDEST if is_step else 4])
    elif type(steps := attributes.get("transforms")) in (list, tuple) and callable(thing):
        inner, is_step = [steps], True
    elif attributes or issubclass(type(thing), (*_GENERATORS, FunctionType)):
        yield thing, is_step
        inner, is_step = list(itertools.islice(attributes.values(), _WIDEST)), False
    for one in inner if depth < _DEEPEST else ():
        yield from _walk(one, depth + 1, is_step)


def _attributes(thing: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running its `__getattr__`."""
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except Exception:  # A proxy may compute even this.
        return {}
    return attributes if type(attributes) is dict else {}

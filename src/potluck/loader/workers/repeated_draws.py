"""Noticing that workers make the same draws, from their copies of a generator that the dataset owns.

Neither torch nor Potluck seeds such a generator. A worker notes each one's state after `worker_init_fn`, and
reports those that it then draws from. The loader warns when two workers report the same. Only copies of the
generators are drawn from here.
"""

import contextlib
import copy
import functools
import itertools
import random
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from potluck.machine.notices import say_once

# How to seed each kind of generator, and the transforms of albumentations and MONAI.
_SEEDING: dict[type, str] = {
    random.Random: ".seed(info.seed)",
    np.random.RandomState: ".seed(info.seed % 2**32)",
    np.random.Generator: " = numpy.random.default_rng(info.seed)",
    torch.Generator: ".manual_seed(info.seed)",
}
_OWNERS_SEEDING = {
    "albumentations": ".set_random_seed(info.seed)",
    "monai": ".set_random_state(info.seed % 2**32)",
}
_GLOBAL = {id(it) for it in (random.seed.__self__, np.random.rand.__self__, torch.default_generator)}  # type: ignore[attr-defined]
_PLAIN = {str, bytes, int, float, bool, type(None), types.ModuleType, np.ndarray, torch.Tensor}
_CONTAINERS = {list, tuple, set, dict, OrderedDict}  # Each `nn.Module` has a dozen empty ones.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_GENERATORS = 500, 16, 32
_SEARCHED = (1 << 10, 1 << 17)  # Draws. A generator that has gone further may as well have been seeded.
_LAST_CHECK = 1024  # In batches.

Draws = dict[bytes, str]  # A generator's first draws, and the statement that would seed it.


class _Found(NamedTuple):
    value: Any
    path: str
    owner: "_Found | None" = None


class DrawWatcher:
    """The worker's side. `roots` are the dataset and `collate_fn`, by the names to give them."""

    def __init__(self, roots: dict[str, Any], is_stream: bool) -> None:
        self._roots, self._is_stream, self._batches = roots, is_stream, 0
        self._watched = [(found.value, _copy(found.value)) for found in self._find()]

    def after_batch(self) -> Draws:
        """Return the generators that have newly been drawn from. It looks after batch 1, 2, 4 and so on."""
        self._batches += 1
        if not self._watched or self._batches.bit_count() > 1 or self._batches > _LAST_CHECK:
            return {}
        watched, self._watched, drawn = self._watched, [], {}
        for generator, start in watched:
            if (first := _next_draws(start)) == (now := _next_draws(generator)):
                self._watched.append((generator, start))
            elif any(now in _next_draws(start, count) for count in _SEARCHED):  # Or it was seeded since.
                drawn[id(generator)] = first
        in_use = self._find() if drawn else []  # One that has been replaced only served to make a seed.
        return {drawn[id(found.value)]: _seeding(found) for found in in_use if id(found.value) in drawn}

    def _find(self) -> list[_Found]:
        """Return the nearest generators that the roots refer to, directly or not."""
        waiting = deque(_Found(value, name) for name, value in self._roots.items())
        seen, generators = set(_GLOBAL), []
        while waiting and len(seen) < _MOST_OBJECTS:
            if id((found := waiting.popleft()).value) in seen:
                continue
            seen.add(id(found.value))
            with contextlib.suppress(Exception):  # An object may be changing, or refuse to be looked at.
                if type(found.value) not in _SEEDING:
                    waiting += (_Found(*it, found) for it in _parts(found) if not _is_plain(it[0]))
                elif self._is_for_augmentation(found) and _next_draws(found.value):
                    generators.append(found)
        return generators[:_MOST_GENERATORS]

    def _is_for_augmentation(self, found: _Found) -> bool:
        """A stream's workers share its shards out by making the same draws, so only a transform's count."""
        if type(found.value) is torch.Generator and found.value.device.type != "cpu":
            return False
        owner = found.owner.value if found.owner and found.owner.owner else None
        is_code = issubclass(type(owner), type | types.FunctionType)
        return not self._is_stream or (callable(owner) and not is_code)


class DrawComparison:
    """The loader's side."""

    def __init__(self) -> None:
        self._workers: dict[bytes, int] = {}

    def add(self, worker: int, draws: Draws) -> None:
        for first, seeding in draws.items():
            if self._workers.setdefault(first, worker) != worker:
                say_once(
                    "repeated draws",
                    "the workers repeat each other's augmentation, as they would under torch's loader: each "
                    "has a copy of a random generator that is not seeded for that worker. Give the loader a "
                    f"worker_init_fn that runs `info = torch.utils.data.get_worker_info(); {seeding}`, and "
                    "seeds any other generator of the dataset's likewise.",
                )


def _parts(found: _Found) -> Iterator[tuple[Any, str]]:
    """Yield what an object refers to, with the expression for each. Of a container, only the first items."""
    value, path, kind = found.value, found.path, type(found.value)
    pairs: Iterable[tuple[Any, Any]]
    if kind in (list, tuple) or issubclass(kind, dict):
        pairs = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        first = itertools.islice(pairs, _MOST_ITEMS)
        yield from ((item, f"{path}[{key!r}]") for key, item in first if type(key) in (str, int))
    elif kind is types.FunctionType:
        if _is_users_function(value):
            yield from ((value.__globals__.get(name), name) for name in _names_in(value.__code__))
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        yield from zip(cells, value.__code__.co_freevars, strict=True)
    elif kind is types.MethodType:
        yield from ((value.__self__, f"{path}.__self__"), (value.__func__, path))
    elif kind is functools.partial:
        yield from ((getattr(value, name), f"{path}.{name}") for name in ("func", "args", "keywords"))
    elif issubclass(kind, type):
        yield from ((base, path) for base in value.__bases__)
        yield from ((item, f"{path}.{name}") for name, item in vars(value).items() if _is_own(name, item))
    else:
        yield kind, path
        pairs = object.__getattribute__(value, "__dict__").items()
        yield from ((item, f"{path}.{name}") for name, item in pairs)


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and "/lib/python" not in value.__code__.co_filename


def _is_own(name: str, attribute: Any) -> bool:
    """Whether a class's attribute is data or a method of the user's. Most are a library's or Python's."""
    if type(attribute) is types.FunctionType:
        return _is_users_function(attribute)
    return not name.startswith("__") and not hasattr(type(attribute), "__get__")


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) in _CONTAINERS and not value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names that a function uses, also in its comprehensions and inner functions."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if type(inner) is types.CodeType else ()


def _seeding(found: _Found) -> str:
    owner = found.owner
    if owner and (call := _OWNERS_SEEDING.get(str(type(owner.value).__module__).partition(".")[0])):
        return owner.path + call
    return found.path + _SEEDING[type(found.value)]


def _copy(generator: Any) -> Any:
    """Copy a generator. For NumPy's, copy the bit generator behind it, which is all that the state is."""
    if type(generator) is torch.Generator:
        return generator.clone_state()
    return copy.copy(getattr(generator, "_bit_generator", generator))


def _next_draws(generator: Any, count: int = 4) -> bytes:
    """Return a generator's next raw words, without moving it."""
    generator = _copy(generator)
    if type(generator) is random.Random:
        return generator.randbytes(4 * count)
    if type(generator) is torch.Generator:
        words = torch.empty(count, dtype=torch.int32, device="cpu")
        return words.random_(generator=generator).numpy().tobytes()
    return bytes(generator.random_raw(count))

"""Guessing the files that an index will open, without running any of the user's code.

A *rule* says that a path is an entry of one of the dataset's lists, with some text before and after it. It
is adopted once it has explained what two samples opened. Files that no rule explains are noted in the pool,
for later epochs and other jobs.
"""

import bisect
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from potluck.cache.front import derived_key
from potluck.context.file_names import path_of
from potluck.context.store import Store

MOST_FILES = 32  # Of one sample.

_LISTS = (list, tuple, np.ndarray)
_TEXTS = (str, np.str_)
_MOST_FIELDS = 16  # Of one entry of a list.
_MOST_WRAPPERS = 3
_MOST_LESSONS = 256  # Samples in a row that are searched for a rule in vain.
_LONGEST_SETTING = 1024

Field = tuple[object, ...]  # The attributes, and then the key within an entry, that lead to a text.


class _Rule(NamedTuple):
    field: Field
    before: str
    after: str


class Guesses:
    """What one fetcher has learnt about the files of its dataset's samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts: dict[int, _Part] = {}

    def files(self, index: Any, store: Store | None) -> list[str]:
        """Return the paths that the sample is expected to take whole, as it will spell them."""
        located = self._locate(index)
        return located[0].files(located[1], store) if located else []

    def learn(self, index: Any, paths: list[str], store: Store | None) -> bool:
        """Learn from the files that a sample has taken whole. Return whether that gave a new rule."""
        located = self._locate(index)
        return located is not None and located[0].learn(located[1], paths[:MOST_FILES], store)

    def _locate(self, index: Any) -> "tuple[_Part, int] | None":
        """Look through torch's subsets and concatenations, to the dataset that has the sample."""
        dataset: Any = self._dataset
        try:
            while (number := number_of(index)) is not None:
                if type(dataset) is Subset and type(dataset.indices) in (*_LISTS, range, Tensor):
                    index, dataset = dataset.indices[number], dataset.dataset
                elif type(dataset) is ConcatDataset:
                    place = bisect.bisect_right(ends := dataset.cumulative_sizes, number)
                    dataset, index = dataset.datasets[place], number - (ends[place - 1] if place else 0)
                else:
                    if (part := self._parts.get(id(dataset))) is None:
                        part = self._parts[id(dataset)] = _Part(dataset)
                    return part, number
        except (IndexError, OverflowError):  # The fetch meets the same fault, and raises it.
            pass
        return None


class _Part:
    """The guesses for one dataset that is neither a subset nor a concatenation."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._name = dataset, ascii(_description(dataset)).encode()
        self._rules: set[_Rule] = set()
        self._lists: set[Field] = set()  # Those of the rules. A forked worker copies the pages that it reads.
        self._candidates: dict[_Rule, str] = {}  # Each would have explained this path of the last sample.
        self._suffixes: set[str] = set()  # A list may also name files of other kinds, such as databases.
        self._lessons = 0

    def files(self, number: int, store: Store | None) -> list[str]:
        if store and (note := store.read(self._key(number))):
            return os.fsdecode(note).split("\0")
        return self._by_rules(number)

    def learn(self, number: int, paths: list[str], store: Store | None) -> bool:
        rules = len(self._rules)
        self._suffixes.update(map(_suffix, paths))
        if not (unexplained := set(paths).difference(self._by_rules(number))):
            self._lessons = 0
            return False
        if self._lessons < _MOST_LESSONS and len(self._rules) < MOST_FILES:
            self._lessons += 1
            self._find_rules(number, unexplained)
        if store and store.read(key := self._key(number)) is None:
            store.publish(key, os.fsencode("\0".join(paths)), is_note=True)
        return len(self._rules) > rules

    def _find_rules(self, number: int, paths: set[str]) -> None:
        earlier, self._candidates = self._candidates, {}
        for field, text in _texts(self._dataset, number):
            for path in paths:
                before, found, after = path.rpartition(text)
                if found:
                    self._candidates[_Rule(field, before, after)] = path
        # A label, which names a folder, explains only the same path twice.
        confirmed = {path: rule for rule, path in self._candidates.items() if earlier.get(rule, path) != path}
        self._rules.update(confirmed.values())
        self._lists = {rule.field[:-1] for rule in self._rules}

    def _by_rules(self, number: int) -> list[str]:
        texts = dict(_texts(self._dataset, number, self._lists)) if self._rules else {}
        paths = {before + texts[field] + after for field, before, after in self._rules if field in texts}
        return [path for path in paths if _suffix(path) in self._suffixes]

    def _key(self, number: int) -> bytes:
        return derived_key(self._name, f"files of {number}")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def number_of(index: Any) -> int | None:
    """Return an index as an `int`, or None unless it is a plain number from 0 up."""
    is_scalar = type(index) is Tensor and not index.dim() and not index.is_floating_point()
    is_number = type(index) is int or is_scalar or issubclass(type(index), np.integer)
    return int(index) if is_number and index >= 0 else None


def _attributes(dataset: Any, names: Field = ()) -> Iterator[tuple[Field, Any]]:
    """Yield the attributes of a dataset, and of those that it wraps, each with the names that lead to it."""
    try:
        attributes = list(object.__getattribute__(dataset, "__dict__").items())
    except AttributeError:
        return
    for name, value in attributes:
        if Dataset not in type(value).__mro__:
            yield (*names, name), value
        elif len(names) < _MOST_WRAPPERS:
            yield from _attributes(value, (*names, name))


def _texts(dataset: Any, number: int, only: set[Field] | None = None) -> Iterator[tuple[Field, str]]:
    """Yield the strings and paths in this entry of each of the dataset's lists, or of the given ones."""
    for names, items in _attributes(dataset):
        if (only is None or names in only) and number < _length(items):
            yield from (((*names, key), text) for key, text in _texts_in(items[number]))


def _texts_in(entry: Any) -> list[tuple[object, str]]:
    fields: Any = [(None, entry)]
    if type(entry) is dict and len(entry) <= _MOST_FIELDS:
        fields = [(key, value) for key, value in entry.items() if type(key) is str]
    elif issubclass(type(entry), tuple):  # Named ones too.
        fields = zip(range(_MOST_FIELDS), tuple.__iter__(entry), strict=False)
    elif type(entry) is list:
        fields = enumerate(entry[:_MOST_FIELDS])
    return [(key, text) for key, value in fields if (text := _text(value))]


def _text(value: Any) -> str | None:
    return str(value) if type(value) in _TEXTS else path_of(value)


def _length(items: Any) -> int:
    return len(items) if type(items) in _LISTS and getattr(items, "shape", None) != () else 0


def _description(dataset: Any) -> list[object]:
    """Return what tells a dataset from others in the pool's notes: its class, its strings and its lists."""
    description: list[object] = [type(dataset).__name__]
    for names, value in _attributes(dataset):
        if length := _length(value):
            ends = [it if type(it) is int else _texts_in(it) for it in (value[0], value[-1])]
            description.append((names, length, ends))
        elif (text := _text(value)) and len(text) <= _LONGEST_SETTING:
            description.append((names, text))
    return description

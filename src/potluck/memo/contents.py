"""Describing a value in full, as a flat list of tokens to hash. Code is left to the subclass in `keys.py`.

A token is a scalar, which stands for itself, or a tuple that says what follows it.
"""

import collections
import functools
import marshal
import os
import pathlib
import types
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from potluck.cache.values import Unshareable
from potluck.memo import buffers, classes, installed, libraries, packages, unstable
from potluck.memo.unseen import MOST_NAMED, Leads

_NUMBERS = {type(None), bool, int, float, complex}
_SCALARS = {*_NUMBERS, str, bytes}
_MOST_TOKENS = 50_000
_MOST_MAPPED = 64 << 20  # Hashing a memory map reads it from its file.
_PIXEL_FIELDS = {"_im", "_mode", "_size", "palette", "readonly", "_readonly"}
_FIELDS_OF_BUILTINS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func", "attrname"),
    slice: ("start", "stop", "step"),
}
_FIELD_GETTER = type(vars(collections.namedtuple("Example", "field"))["field"])


class ValueHasher:
    """Collects the tokens of values, and notes the objects, buffers and files that they reach."""

    def __init__(self) -> None:
        self.leads = Leads()
        self.takes_handles = False  # Whether the user's `key=` stands for them.
        self.has_whole_config = False
        self.tokens: list[object] = []
        self.seen: dict[int, tuple[int, object]] = {}  # Holds the objects, so that no id is used again.
        self.buffers: list[Any] = []

    def digest(self) -> bytes:
        # From version 3, `marshal` writes equal data differently according to reference counts.
        return xxhash.xxh3_128_digest(marshal.dumps(self.tokens, 2))

    def objects(self) -> list[Any]:
        """Return the objects that were reached. Equal keys give them in the same order."""
        return [value for _, value in self.seen.values()]

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _NUMBERS:
            self.tokens.append(value)
        elif kind is str or kind is bytes:
            self.tokens += value, self.leads.add(value)
        elif value is classes.MISSING:
            self.tokens.append(("missing",))
        elif kind is tuple or kind is frozenset:  # Whether equal ones are one object is an accident.
            self._container(value, kind)
        elif token := installed.remembered(value):
            self.add_library(token)
        elif issubclass(kind, pathlib.PurePath) and packages.version_of(kind.__module__):
            self.tokens.append(("path", kind.__name__, str(value), found := self.leads.add(str(value))))
            if found == "folder":
                self.leads.names.add("Path")  # It can make paths with `/`, which has no name.
        elif earlier := self.seen.get(id(value)):
            self.tokens.append(("again", earlier[0]))
        else:
            self._add_new(value, kind)

    def add_code(self, value: Any) -> bool:
        """Describe a function, a class or a module. Return False for anything else."""
        raise NotImplementedError

    def add_library(self, token: installed.Token) -> None:
        self.tokens.append(token)
        self.leads.names.add(str(token[-1]))
        if str(token[0]).startswith(packages.INSTALLED):
            self.leads.libraries.add(".".join(map(str, token[1:])))

    def add_named(self, items: Any) -> None:
        self.tokens.append(("named", [name for name, _ in items]))
        for _, value in items:
            self.add(value)

    def _add_new(self, value: Any, kind: type) -> None:
        if len(self.tokens) > _MOST_TOKENS:
            raise Unshareable("it reaches too much data to check on every call")
        if kind is not dict and kind is not list and (token := installed.token(value)):
            self.add_library(token)
            return
        if kind is types.MethodType or kind is types.BuiltinMethodType or issubclass(kind, np.generic):
            self._object(value, kind)  # Made anew at each look-up.
            return
        self.seen[id(value)] = len(self.seen), value
        if kind in classes.CONTAINERS:
            self._container(value, kind)
        elif not self.add_code(value):
            self._object(value, kind)

    def _object(self, value: Any, kind: type) -> None:
        if kind in _FIELDS_OF_BUILTINS:
            self.tokens.append((kind.__name__,))
            self.add_named([(name, getattr(value, name)) for name in _FIELDS_OF_BUILTINS[kind]])
        elif kind is types.BuiltinMethodType and installed.has_receiver(value):
            self.leads.names.add(value.__name__)
            self.add_named([(value.__name__, value.__self__)])
        elif kind is types.MemberDescriptorType or kind is _FIELD_GETTER:
            self.tokens.append(("field",))
        elif kind is np.memmap:
            if value.nbytes > _MOST_MAPPED:
                raise Unshareable("it reaches a large memory map; pass only the part that it reads")
            self.tokens.append(("memory map", str(value.filename), value.offset, value.mode))
            self._buffer(np.asarray(value), np.ndarray)
        elif libraries.is_config(kind):
            self.has_whole_config |= vars(value)["_parent"] is None
            self.add_named([("config", libraries.config_content(value))])
        elif issubclass(kind, np.ndarray | np.generic | torch.Tensor | bytearray):
            self._buffer(value, kind)
        elif issubclass(kind, Image.Image):
            self.tokens.append(buffers.image_token(value))
            self.add(kind)
            self.add_named([item for item in vars(value).items() if item[0] not in _PIXEL_FIELDS])
        elif kind is os.DirEntry:
            self.add_named([("entry", value.path)])
        else:
            self._instance(value, kind)

    def _buffer(self, value: Any, kind: type) -> None:
        is_tensor = issubclass(kind, torch.Tensor)
        self.buffers.append(buffer := value if is_tensor else np.asarray(value))
        self.tokens.append(buffers.tensor_token(buffer) if is_tensor else buffers.array_token(buffer))
        if kind is not torch.Tensor and kind is not np.ndarray:
            self.add(kind)
        self.add_named(classes.attributes(value).items())
        if not is_tensor:
            self._texts_of(buffer)

    def _texts_of(self, array: Any) -> None:
        """Describe the strings of an array and of its fields once more, since they may be paths."""
        if array.dtype.kind in "SU":
            self._container(array.reshape(-1).tolist(), list)
        for name in array.dtype.names or ():
            self._texts_of(array[name])

    def _instance(self, value: Any, kind: type) -> None:
        unstable.check_class(kind)
        if kind is object:
            self.tokens.append(("sentinel",))
            return
        if libraries.is_handle(kind) or not classes.is_readable(kind):
            self._in_c(value, kind)
            return
        self.add(kind)
        self.add_named(libraries.without_unused(kind, classes.attributes(value)).items())
        for slot in classes.slots(kind):
            self.add(classes.slot_value(slot, value))
        for base in kind.__mro__:
            if base in classes.CONTAINERS:
                self._container(value, base)
            elif base in classes.NUMBERS_AND_TEXT:
                self.add(base.__getnewargs__(value))
        if issubclass(kind, os.PathLike):
            self.add(os.fspath(value))

    def _in_c(self, value: Any, kind: type) -> None:
        """Describe an object whose state is in C, as far as its library shows that."""
        is_handle = libraries.is_handle(kind)
        if not (self.takes_handles if is_handle else libraries.is_from_tokenizers(kind)):
            advice = "say what stands for it with shared(key=...)" if is_handle else "pass a path or the data"
            name = f"{kind.__module__}.{kind.__qualname__}"
            raise Unshareable(f"it reaches a {name}, whose state can't be read; {advice}")
        self.tokens.append((packages.version_of(kind.__module__), kind.__module__, kind.__qualname__))
        if libraries.is_from_tokenizers(kind):
            self.tokens.append(libraries.tokenizers_state(value))
        else:
            path, place = libraries.hdf5_place(value)
            self.tokens.append(place)
            self.leads.handles.add(path)
            self.add(path)

    def _container(self, value: Any, base: Any) -> None:
        if base is dict:
            # An OrderedDict keeps its order apart from the dictionary underneath.
            source: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            self._keys(list(source.keys(value)))
            items = list(source.values(value))
        else:
            items = list(base.__iter__(value))
        self.tokens.append((base.__name__, len(items), value.maxlen if base is collections.deque else None))
        if _NUMBERS.issuperset(map(type, items)):
            self.tokens.append(("numbers", items))
        elif len(items) > MOST_NAMED and base in (list, tuple, dict) and {*map(type, items)} == {str}:
            self.tokens.append(("texts", items))
            self.leads.untried.append(items)
        elif len(items) > _MOST_TOKENS:
            raise Unshareable("it reaches too much data to check on every call")
        elif base is set or base is frozenset:
            self._keys(sorted(items, key=repr))  # Their order depends on the process's hash seed.
        else:
            for item in items:
                self.add(item)

    def _keys(self, keys: list[Any]) -> None:
        if not _SCALARS.issuperset(map(type, keys)):
            self._container(keys, list)
            return
        if len(keys) > MOST_NAMED:
            self.leads.untried.append(keys)
        texts = [key for key in keys if type(key) not in _NUMBERS] if len(keys) <= MOST_NAMED else []
        self.tokens.append(("keys", keys, [self.leads.add(text) for text in texts]))

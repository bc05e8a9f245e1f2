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
from potluck.memo import buffers, classes, installed, packages, unstable
from potluck.memo.paths import KeyedFiles

_NUMBERS = {type(None), bool, int, float, complex}
_SCALARS = {*_NUMBERS, str, bytes}
_MOST_TOKENS = 50_000
_MOST_PATH_KEYS = 64  # A larger dictionary is a vocabulary, whose keys are not tried as paths.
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

    def __init__(self, files: KeyedFiles) -> None:
        self.files = files
        self.tokens: list[object] = []
        self.seen: dict[int, tuple[int, object]] = {}  # Holds the objects, so that no id is used again.
        self.buffers: list[Any] = []

    def digest(self) -> bytes:
        # From version 3, `marshal` writes equal data differently according to reference counts.
        return xxhash.xxh3_128_digest(marshal.dumps(self.tokens, 2))

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _NUMBERS:
            self.tokens.append(value)
        elif kind is str or kind is bytes:
            self.tokens += value, self.files.key(value)
        elif value is classes.MISSING:
            self.tokens.append(("missing",))
        elif kind is tuple or kind is frozenset:  # Whether equal ones are one object is an accident.
            self._container(value, kind)
        elif token := installed.remembered(value):
            self.tokens.append(token)
        elif issubclass(kind, pathlib.PurePath) and packages.version_of(kind.__module__):
            self.tokens.append(("path", kind.__name__))
            self.add(str(value))
        elif earlier := self.seen.get(id(value)):
            self.tokens.append(("again", earlier[0]))
        else:
            self._add_new(value, kind)

    def add_code(self, value: Any) -> bool:
        """Describe a function, a class or a module. Return False for anything else."""
        raise NotImplementedError

    def add_named(self, items: Any) -> None:
        self.tokens.append(("named", [name for name, _ in items]))
        for _, value in items:
            self.add(value)

    def _add_new(self, value: Any, kind: type) -> None:
        if len(self.tokens) > _MOST_TOKENS:
            raise Unshareable("it reaches too much data to check on every call")
        if kind is not dict and kind is not list and (token := installed.token(value)):
            self.tokens.append(token)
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
            self.add_named([(value.__name__, value.__self__)])
        elif kind is types.MemberDescriptorType or kind is _FIELD_GETTER:
            self.tokens.append(("field",))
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
        if issubclass(kind, np.memmap):
            raise Unshareable("it reaches a memory-mapped array; pass the path or a copy of the part")
        is_tensor = issubclass(kind, torch.Tensor)
        self.buffers.append(buffer := value if is_tensor else np.asarray(value))
        self.tokens.append(buffers.tensor_token(buffer) if is_tensor else buffers.array_token(buffer))
        if kind is not torch.Tensor and kind is not np.ndarray:
            self.add(kind)
        self.add_named(classes.attributes(value).items())
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SU":  # These may be paths.
            self._container(buffer.reshape(-1).tolist(), list)

    def _instance(self, value: Any, kind: type) -> None:
        unstable.check_class(kind)
        if kind is object:
            self.tokens.append(("sentinel",))
            return
        if not classes.is_readable(kind):
            raise unstable.opaque(value)
        self.add(kind)
        self.add_named(classes.attributes(value).items())
        for slot in classes.slots(kind):
            self.add(classes.slot_value(slot, value))
        for base in kind.__mro__:
            if base in classes.CONTAINERS:
                self._container(value, base)
            elif base in classes.NUMBERS_AND_TEXT:
                self.add(base.__getnewargs__(value))
        if issubclass(kind, os.PathLike):
            self.add(os.fspath(value))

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
        texts = [key for key in keys if type(key) not in _NUMBERS] if len(keys) <= _MOST_PATH_KEYS else []
        self.tokens.append(("keys", keys, [self.files.key(text, literal=True) for text in texts]))

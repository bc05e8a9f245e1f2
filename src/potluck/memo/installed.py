"""Naming what belongs to an installed library, so that the key need not look inside it."""

import datetime
import decimal
import enum
import logging
import re
import sys
import types
from typing import Any

import numpy as np
import torch

from potluck.cache.values import Unshareable
from potluck.memo import classes, packages, unstable
from potluck.patches.stand_ins import original_of, stand_in_for

Token = tuple[object, ...]

# Immutable, and spelled out in full by `repr`.
_KEYED_BY_REPR = {
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
    *(range, type(Ellipsis), type(NotImplemented), decimal.Decimal, datetime.date, datetime.timedelta),
}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_MOST_KEPT = 4096

_named: dict[int, tuple[object, Token]] = {}  # Holds the object, so that its id is not used again.


def remembered(thing: object) -> Token | None:
    known = _named.get(id(thing))
    return known and known[1]


def token(thing: Any) -> Token | None:
    """Return a token that names a library's object, or None if the object has to be looked into."""
    kind = type(thing)
    if kind in _KEYED_BY_REPR:
        return kind.__name__, repr(thing)
    if kind is re.Pattern:
        return "pattern", thing.pattern, thing.flags
    if issubclass(kind, np.dtype) and not thing.metadata:
        return "dtype", repr(thing), thing.char
    if issubclass(kind, logging.Logger):
        return ("logger",)
    if unstable.is_global_generator(thing):
        return "global generator", kind.__name__
    if kind is types.BuiltinFunctionType and thing.__name__ == "imread":
        if stand_in_for(thing):
            raise Unshareable("it calls cv2.imread by another name, which hides the files that it opens")
        return _name(thing)  # Not remembered, since the patch may yet go in.
    if (name := _name(thing)) is not None:
        if len(_named) >= _MOST_KEPT:
            _named.clear()
        _named[id(thing)] = thing, name
    return name


def class_token(kind: type) -> Token | None:
    unstable.check_class(kind)
    if name := packages.exported_as(kind):
        unstable.check_export(*name[1:])
        return name
    if not classes.is_native(kind):
        return None
    if version := packages.version_of(kind.__module__):
        return version, kind.__module__, kind.__qualname__
    raise Unshareable(f"it uses {kind.__qualname__}, which is compiled and has no version")


def module_token(name: str, module: object = None) -> Token:
    version = packages.version_of(name) if module is None else packages.version_of_namespace(vars(module))
    if version is None:
        raise Unshareable(f"it imports or passes on your module {name}, of which it could use any part")
    unstable.check_module(name)
    return version, name


def _name(thing: Any) -> Token | None:
    thing = original_of(thing)
    kind: Any = type(thing)
    if issubclass(kind, enum.Enum):
        return (name := packages.exported_as(kind)) and (*name, repr(thing._value_))
    if kind in _DESCRIPTORS:
        return *(class_token(thing.__objclass__) or ()), thing.__name__
    if not callable(thing) or issubclass(kind, type | types.MethodType) or classes.is_users(thing):
        return None
    if kind is types.BuiltinFunctionType:
        name = None if has_receiver(thing) else _builtin_name(thing)
    elif kind is np.ufunc:
        name = _name_by_search(thing)
    elif kind is types.FunctionType or not classes.is_readable(kind):
        name = packages.exported_as(thing)
    else:
        return None
    if name:
        unstable.check_export(*name[1:])
    return name


def has_receiver(builtin: Any) -> bool:
    """Whether a built-in is bound to an object. The `__self__` that pybind11 gives doesn't count."""
    receiver = builtin.__self__
    record = type(receiver).__name__ == "PyCapsule" or type(receiver).__module__ == "pybind11_builtins"
    return not (receiver is None or record or isinstance(receiver, types.ModuleType))


def _builtin_name(builtin: Any) -> tuple[str, str, str] | None:
    module = builtin.__module__ or getattr(builtin.__self__, "__name__", None)
    if module is None and getattr(str, builtin.__name__, None) is builtin:
        module = "builtins"
    version = packages.version_of(module)
    return (version, str(module), builtin.__qualname__) if version else _name_by_search(builtin)


def _name_by_search(function: Any) -> tuple[str, str, str] | None:
    """Name a compiled function that doesn't say which module it is from."""
    name = function.__name__
    for module in ("numpy", "scipy.special", "cv2"):
        found = original_of(getattr(sys.modules.get(module), "__dict__", {}).get(name)) is function
        if found and (version := packages.version_of(module)):
            return version, module, name
    return None

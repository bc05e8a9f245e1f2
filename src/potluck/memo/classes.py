"""Looking inside objects and classes without running their code."""

import collections
import functools
import struct
import types
from typing import Any

import torch

from potluck.memo import packages

MISSING: Any = object()
# Built-in bases whose content is keyed along with the attributes.
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
NUMBERS_AND_TEXT = (int, float, str, bytes)

_READABLE = {
    *(object, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict, functools.partial),
    *(*CONTAINERS, *NUMBERS_AND_TEXT),
}
_NATIVE = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_POINTER = struct.calcsize("P")
_BOOKKEEPING = {
    *("__module__", "__dict__", "__weakref__", "__doc__", "__firstlineno__", "__static_attributes__"),
    *("__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__", "__slotnames__"),
    *("__orig_bases__", "__parameters__", "__type_params__", "_abc_impl", "__abstractmethods__"),
    *("__dataclass_fields__", "__dataclass_params__", "__hash__"),
    *("__vectorcalloffset__", "__dictoffset__", "__weaklistoffset__"),
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def find(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def members(kind: type) -> list[tuple[str, Any]]:
    return [item for item in vars(kind).items() if item[0] not in _BOOKKEEPING]


def is_native(kind: type) -> bool:
    """Whether the class itself, its bases apart, is written in C."""
    if not kind.__flags__ & _HEAP_TYPE or kind.__flags__ & _IMMUTABLE_TYPE:
        return True
    room = _POINTER * (len(_own_slots(kind)) + 2)
    return kind.__basicsize__ > (kind.__base__ or object).__basicsize__ + room or any(
        isinstance(member, _NATIVE) and member.__objclass__ is kind for _, member in members(kind)
    )


@functools.lru_cache(1024)
def is_readable(kind: type) -> bool:
    """Whether an instance has no state besides its attributes and the content of a built-in base."""
    # `typing.Generic` is written in C from Python 3.12, and adds nothing to its instances.
    return all(
        base in _READABLE or base.__module__ == "typing" or not is_native(base) for base in kind.__mro__
    )


@functools.lru_cache(1024)
def slots(kind: type) -> list[Any]:
    return [slot for base in kind.__mro__ for slot in _own_slots(base)]


def _own_slots(kind: type) -> list[Any]:
    return [member for _, member in members(kind) if type(member) is types.MemberDescriptorType]


def slot_value(slot: Any, instance: object) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return MISSING


def attributes(instance: object) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return {}
    return found


def is_users(function: object) -> bool:
    """Whether it is a function of the user's. That goes by its globals, which `functools.wraps` keeps."""
    return type(function) is types.FunctionType and not packages.version_of_namespace(function.__globals__)


def has_plain_lookup(kind: type) -> bool:
    return is_readable(kind) and type(find(kind, "__getattribute__")) is types.WrapperDescriptorType


def registered(instance: object, name: str) -> Any:
    """Return an `nn.Module`'s parameter, buffer or child of this name, or `MISSING`."""
    if find(type(instance), "__getattr__") is torch.nn.Module.__getattr__:
        for table in _MODULE_TABLES:
            if name in (entries := attributes(instance).get(table, ())):
                return entries[name]
    return MISSING


def called_method(instance: object) -> Any:
    """Return the user's function that calling the object comes down to, if there is exactly one."""
    kind, own = type(instance), attributes(instance)
    method = find(kind, "__call__")
    if method is torch.nn.Module.__call__ and has_plain_lookup(kind):
        redirected = any(own.get(name) for name in (*_HOOKS, "forward", "_call_impl", "_compiled_call_impl"))
        standard = find(kind, "_call_impl") is vars(torch.nn.Module)["_call_impl"]
        method = find(kind, "forward") if standard and not redirected else None
    return method if is_users(method) else None

"""Noticing that a library's code has been patched or hooked, since a fast path would bypass the change."""

import sys
from collections.abc import Iterable, Mapping, Set
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType

from torch.nn.modules import module as nn

LIBRARIES = frozenset({"PIL", "potluck", "torch", "torchvision"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_original(function: object, libraries: Set[str] = LIBRARIES) -> bool:
    """Goes by the module whose globals the function uses, which `functools.wraps` doesn't disguise.

    A library's decorator, such as `torch.no_grad`, is only as original as what it wraps.
    """
    if type(function) is FunctionType:
        if function.__globals__.get("__name__", "").partition(".")[0] not in libraries:
            return False
        return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__, libraries)
    return type(function) is BuiltinFunctionType and function.__module__ == "torch"


class Watch:
    """Some functions of a class or a module. Cheap enough to ask for every sample."""

    def __init__(self, owner: object, names: Iterable[str], libraries: Set[str] = LIBRARIES) -> None:
        self._owner, self._libraries = owner, libraries
        present = [name for name in names if hasattr(owner, name)]
        self._read = attrgetter("__name__", "__name__", *present)  # Always a tuple.
        self._verdict: tuple[object, bool] = ((), False)

    def intact(self) -> bool:
        functions = self._read(self._owner)
        seen, intact = self._verdict
        if functions != seen:
            intact = all(is_original(function, self._libraries) for function in functions[2:])
            self._verdict = (functions, intact)
        return intact


class Bypassed:
    """The functions that some steps would call, by module and class. A module counts once it is imported."""

    def __init__(
        self, functions: Mapping[tuple[str, str | None], Iterable[str]], libraries: Set[str] = LIBRARIES
    ) -> None:
        self._functions, self._libraries = functions, libraries
        self._watches: dict[tuple[str, str | None], Watch] = {}

    def intact(self) -> bool:
        watches = self._watches
        if len(watches) < len(self._functions):
            for (name, cls), functions in self._functions.items():
                if (name, cls) not in watches and (module := sys.modules.get(name)):
                    owner = getattr(module, cls) if cls else module
                    watches[name, cls] = Watch(owner, functions, self._libraries)
        return all([watch.intact() for watch in list(watches.values())])  # noqa: C419 (a generator is slower)


def is_hooked(step: object) -> bool:
    attributes = vars(step)
    if _HOOKS[0] not in attributes:
        return False
    return bool(
        any(map(attributes.get, _HOOKS))
        or attributes.get("_compiled_call_impl")
        or nn._global_forward_hooks
        or nn._global_forward_pre_hooks
    )

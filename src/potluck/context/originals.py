"""Noticing that a library's code has been patched or hooked, since a fast path would bypass the change."""

import sys
from collections.abc import Iterable, Mapping, Set
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType

from torch.nn.modules import module as nn

from potluck.context.torch_internals import torch_collate

LIBRARIES = frozenset({"PIL", "potluck", "torch", "torchvision"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_REDIRECTIONS = (*_HOOKS, "_compiled_call_impl")

_original_collates: tuple[object, ...] = ()  # The last that passed the test, which every batch makes.


def is_original(function: object, libraries: Set[str] = LIBRARIES) -> bool:
    """Whether the function is the own code of one of these packages or modules, and nobody's patch.

    That goes by the module whose globals the function uses, which `functools.wraps` doesn't disguise.
    A library's decorator, such as `torch.no_grad`, is only as original as what it wraps.
    """
    if type(function) is FunctionType:
        home = function.__globals__.get("__name__", "")
        if home.partition(".")[0] not in libraries and home not in libraries:
            return False
        return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__, libraries)
    return type(function) is BuiltinFunctionType and function.__module__ == "torch"


def _function_names(module: object) -> list[str]:
    """Return the names of a module's Python functions, and of any object that has taken the place of one."""
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and not isinstance(value, type | BuiltinFunctionType)
        if getattr(value, "__module__", None) != "typing"
    ]


class PatchDetector:
    """Tells whether the named functions of a class or a module are original, or all those of a module."""

    def __init__(self, owner: object, names: Iterable[str] | None, libraries: Set[str] = LIBRARIES) -> None:
        self._owner, self._libraries = owner, libraries
        present = _function_names(owner) if names is None else [it for it in names if hasattr(owner, it)]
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
    """Tells whether the functions that a kernel replaces are original, in the modules imported so far."""

    def __init__(
        self,
        functions: Mapping[tuple[str, str | None], Iterable[str] | None],
        libraries: Set[str] = LIBRARIES,
    ) -> None:
        self._functions, self._libraries = functions, libraries
        self._detectors: dict[tuple[str, str | None], PatchDetector] = {}

    def intact(self) -> bool:
        detectors = self._detectors
        if len(detectors) < len(self._functions):
            for (name, cls), functions in self._functions.items():
                if (name, cls) not in detectors and (module := sys.modules.get(name)):
                    owner = getattr(module, cls) if cls else module
                    detectors[name, cls] = PatchDetector(owner, functions, self._libraries)
        return all([detector.intact() for detector in list(detectors.values())])  # noqa: C419 (a generator is slower)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for all of torch's modules."""
    return bool(nn._global_forward_hooks or nn._global_forward_pre_hooks)


def is_hooked(step: object) -> bool:
    """Whether calling the step would run a hook or compiled code."""
    attributes = vars(step)
    if _HOOKS[0] not in attributes:
        return False
    return any(map(attributes.get, _REDIRECTIONS)) or has_global_hooks()


def is_default_collate(collate_fn: object) -> bool:
    """Return whether samples pass through no code but torch's and Potluck's on their way into the batch."""
    global _original_collates
    if collate_fn is not torch_collate.default_collate:
        return False
    functions = (collate_fn, torch_collate.collate, *torch_collate.default_collate_fn_map.values())
    if functions != _original_collates and not all(map(is_original, functions)):
        return False
    _original_collates = functions
    return True

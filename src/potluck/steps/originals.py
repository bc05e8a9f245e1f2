"""Noticing that a library's code has been patched or hooked, since a fast path would bypass the change."""

from collections.abc import Iterable
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType

from torch.nn.modules import module as nn

_LIBRARIES = {"PIL", "potluck", "torch", "torchvision"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_original(function: object) -> bool:
    """Goes by the module whose globals the function uses, which `functools.wraps` doesn't disguise.

    A library's decorator, such as `torch.no_grad`, is only as original as what it wraps.
    """
    if type(function) is FunctionType:
        if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return False
        return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__)
    return type(function) is BuiltinFunctionType and function.__module__ == "torch"


class Watch:
    """Some functions of a class or a module. Cheap enough to ask for every sample."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self._owner = owner
        present = [name for name in names if hasattr(owner, name)]
        self._read = attrgetter("__name__", "__name__", *present)  # Always a tuple.
        self._verdict: tuple[object, bool] = ((), False)

    def intact(self) -> bool:
        functions = self._read(self._owner)
        seen, intact = self._verdict
        if functions != seen:
            intact = all(map(is_original, functions[2:]))
            self._verdict = (functions, intact)
        return intact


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

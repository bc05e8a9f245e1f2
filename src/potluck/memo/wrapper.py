"""What `potluck.shared` returns: a stand-in that behaves, pickles and copies as the original does."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from potluck.context.fetch import active_fetch
from potluck.memo import libraries, packages, watch
from potluck.memo.calls import CallHistory, SharedCall
from potluck.memo.keys import SharedBase

F = TypeVar("F", bound=Callable[..., Any])

_NOT_GIVEN: Any = object()
# These return their module, and `shared(module).eval()` must stay shared.
_CHAINING = {"train", "eval", "to", "cpu", "float", "double", "half", "bfloat16", "requires_grad_", "apply"}


@overload
def shared(function: F, /, *, version: object = None, key: object = None) -> F: ...
@overload
def shared(*, version: object = None, key: object = None) -> Callable[[F], F]: ...
def shared(function: Any = _NOT_GIVEN, /, *, version: object = None, key: object = None) -> Any:
    """Mark a pure function or callable object, so that jobs compute each of its results once between them.

    Use it as `@shared`, `@shared(version=2)` or `shared(transform)`. The files that a call reads count as
    they are now. Change `version` when the result depends on something that Potluck can't see. `key` stands
    for state that can't be read, such as an HDF5 handle: a value, or a function of the call's arguments.
    A call that can't be shared safely just runs, with a notice that says why. Outside a Potluck loader
    every call just runs.
    """
    if function is _NOT_GIVEN:
        return functools.partial(shared, version=version, key=key)
    if isinstance(function, type):
        raise TypeError(
            f"shared() got the class {function.__name__}; mark an instance, or its __call__ method"
        )
    if not callable(function) and not isinstance(function, classmethod):
        raise TypeError(f"shared() needs a function or a callable object, not {type(function).__name__}")
    _find_versions(function)
    is_object = isinstance(function, torch.nn.Module) or libraries.is_transform(type(function))
    return (SharedModule if is_object else Shared)(function, version, key)


class Shared(SharedBase):
    """A shared function or callable object. Attributes are read from and written to the original."""

    _potluck_history: CallHistory

    def __init__(self, function: Any, version: object, key: Any = None, history: Any = None) -> None:
        vars(self).update(__wrapped__=function, __module__=getattr(function, "__module__", None))
        vars(self).update(__doc__=function.__doc__, _potluck_version=version, _potluck_key=key)
        vars(self).update(_potluck_history=history or CallHistory())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fetch = active_fetch()
        # Inside another shared function it just runs, so that the outer one's guard sees all that happens.
        if fetch is None or fetch.store is None or watch.active.watch is not None:
            return self.__wrapped__(*args, **kwargs)
        name = _name(self.__wrapped__)
        return SharedCall(self, name, self._potluck_history, fetch, fetch.store, args, kwargs).result()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self.__wrapped__
        if type(function) is types.FunctionType:
            return self if instance is None else types.MethodType(self, instance)
        if not hasattr(type(function), "__get__"):
            return self
        bound = function.__get__(instance, owner)
        return Shared(bound, self._potluck_version, self._potluck_key, self._potluck_history)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"shared({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: object) -> Any:
        name = getattr(self.__wrapped__, "__qualname__", None)
        if isinstance(name, str) and packages.is_at(self, self.__module__, name):
            return name  # It has taken the original's place, so that can't be pickled by its name.
        return type(self), (self.__wrapped__, self._potluck_version, self._potluck_key)

    def __copy__(self) -> "Shared":
        return self._around(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shared":
        return self._around(copy.deepcopy(self.__wrapped__, memo))

    def _around(self, function: object) -> "Shared":
        is_same = function is self.__wrapped__
        return self if is_same else type(self)(function, self._potluck_version, self._potluck_key)


class SharedModule(Shared):
    """A shared `nn.Module` or MONAI transform. It passes `isinstance`, so its parent treats it the same."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in _CHAINING or not isinstance(found, types.MethodType):
            return found

        @functools.wraps(found)
        def chained(*args: Any, **kwargs: Any) -> Any:
            result = found(*args, **kwargs)
            return self if result is self.__wrapped__ else result

        return chained


def _find_versions(function: Any) -> None:
    """Look up the versions that the key will need. That is slow once, and forked workers inherit it."""
    packages.version_of(type(function).__module__)
    for name in function.__code__.co_names if type(function) is types.FunctionType else ():
        if type(module := function.__globals__.get(name)) is types.ModuleType:
            packages.version_of_namespace(vars(module))


def _name(function: Any) -> str:
    if issubclass(type(function), SharedBase):
        return _name(function.__wrapped__)
    if isinstance(function, functools.partial):
        return _name(function.func)
    # An object's own `__getattr__` may return anything, or raise anything.
    name = None if hasattr(type(function), "__getattr__") else getattr(function, "__qualname__", None)
    return (name or type(function).__qualname__).rpartition("<locals>.")[2]

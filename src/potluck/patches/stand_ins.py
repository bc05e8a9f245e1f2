"""Patching a library's module-level functions, which scripts import by name, keep and pickle."""

import copyreg
import functools
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from potluck.context.fetch import Fetch, active_fetch

# Is given the fetch, the library's own function, and the call's arguments.
Handler = Callable[[Fetch, Any, tuple[Any, ...], dict[str, Any]], Any]

_replaced: dict[int, "StandIn"] = {}  # By the `id` of the compiled function, which its stand-in keeps alive.


class StandIn:
    """A function's replacement, which calls a handler during a fetch. It doesn't bind as a method."""

    def __init__(self, original: Any, handler: Handler, module: str, name: str) -> None:
        self.__wrapped__, self._handler = original, handler
        self.__module__, self.__name__, self.__qualname__ = module, name, name
        self.__doc__ = original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (fetch := active_fetch()) is None:
            return self.__wrapped__(*args, **kwargs)
        if fetch.run_handler is not None:
            return fetch.run_handler(self._handler, fetch, self.__wrapped__, args, kwargs)
        return self._handler(fetch, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == original_of(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def original_of(thing: Any) -> Any:
    return thing.__wrapped__ if type(thing) is StandIn else thing


def stand_in_for(thing: object) -> StandIn | None:
    """Return the stand-in of a compiled function, given a reference that was taken before the patch."""
    return _replaced.get(id(thing))


def replace(module: ModuleType, name: str, handler: Handler) -> StandIn:
    """Replace a function that only its own module refers to."""
    stand_in = vars(module)[name] = StandIn(vars(module)[name], handler, module.__name__, name)
    return stand_in


def replace_compiled(module: ModuleType, name: str, handler: Handler) -> None:
    """Replace a compiled function, also in modules that imported it by name. Other references keep it."""
    original = vars(module)[name]
    _pickle_replaced_by_name()
    stand_in = _replaced[id(original)] = replace(module, name, handler)
    for other in list(sys.modules.values()):
        if type(other) is ModuleType and vars(other).get(name) is original:
            vars(other)[name] = stand_in


@functools.cache
def _pickle_replaced_by_name() -> None:
    """Keep replaced functions picklable, although their names now lead to stand-ins."""
    earlier: Any = copyreg.dispatch_table.get(BuiltinFunctionType, BuiltinFunctionType.__reduce__)

    def reduce(function: Any) -> Any:
        if (stand_in := stand_in_for(function)) is None:
            return earlier(function)
        return pkgutil.resolve_name, (f"{stand_in.__module__}:{stand_in.__name__}",)

    copyreg.pickle(BuiltinFunctionType, reduce)


def redirect(module: ModuleType, name: str, handler: Handler) -> None:
    """Change the code of a Python function that has no closure, so that every reference to it follows."""
    function, hook = vars(module)[name], f"_potluck_{name}"
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def call(*args: Any, **kwargs: Any) -> Any:
        fetch = active_fetch()
        if fetch is not None and fetch.run_handler is not None:
            return fetch.run_handler(handler, fetch, original, args, kwargs)
        return original(*args, **kwargs) if fetch is None else handler(fetch, original, args, kwargs)

    function.__globals__[hook] = call
    function.__wrapped__ = original  # For `inspect`, and so for `torch.jit.script`.
    function.__code__ = _forward.__code__.replace(co_name=name, co_names=(hook,))


def _forward(*args: Any, **kwargs: Any) -> Any:
    """Lend its code to `redirect`, which puts the hook's name in place of the one global."""
    return _forward(*args, **kwargs)


def bind(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments by name, or None if there are others or one is given twice."""
    bound = dict(zip(names, args, strict=False), **kwargs)
    return bound if len(bound) == len(args) + len(kwargs) and all(key in names for key in kwargs) else None

"""The key of one call: the function's code, and the current value of everything that the code can reach.

Nothing about the user's objects is remembered between calls, so there is no cache to go stale.
"""

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from potluck.cache.values import Unshareable
from potluck.context import settings
from potluck.context.interruptions import raise_if_users
from potluck.context.originals import has_global_hooks
from potluck.memo import bytecode, classes, installed, libraries, packages, unstable
from potluck.memo.bytecode import WHOLE, Access, Parameter, Step
from potluck.memo.classes import MISSING
from potluck.memo.contents import ValueHasher
from potluck.memo.unseen import Leads
from potluck.patches.stand_ins import stand_in_for

_FORMAT = 3  # Of keys and of encoded values.
_CACHED = type(functools.lru_cache(len))
_ENTRY_POINTS = ("__call__", "forward", "transform")


class SharedBase:
    """The base of the wrappers that `potluck.shared` returns, by which keys recognise them."""

    __wrapped__: Any
    _potluck_version: object
    _potluck_key: Any


@dataclass(frozen=True)
class CallKey:
    """The key of one call before its files count, and all that it covers."""

    identity: bytes  # Of the function, without this call's arguments.
    digest: bytes
    reached: "CallHasher"


def key_of(wrapper: SharedBase, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallKey:
    """Return the key of a call. Raises `Unshareable`, and nothing else that the call would not raise."""
    hasher = CallHasher()
    try:
        if settings.has_torch_mode():
            raise Unshareable("a torch mode or a default device is active")
        if has_global_hooks():
            raise Unshareable("a global forward hook is registered")
        return hasher.call(wrapper, args, kwargs)
    except Unshareable:
        raise
    except RecursionError:
        raise Unshareable("what it reaches is nested too deeply") from None
    except Exception as error:  # Any object can fail in any way when it is looked at; the call may not.
        raise_if_users(error)
        raise Unshareable(f"looking at what it reaches raised {type(error).__name__}") from None


class CallHasher(ValueHasher):
    """Describes one call: its code, and the parts of values that the code reads."""

    def __init__(self) -> None:
        super().__init__()
        self._bound: dict[tuple[int, int], int] = {}
        # What is read at an index that the call is given, with `takes_handles` as it was there.
        self._indexed: list[tuple[Any, Access, bool]] = []

    def call(self, wrapper: SharedBase, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallKey:
        self.tokens.append((_FORMAT, settings.for_any_code(), libraries.settings()))
        stated = wrapper._potluck_key
        is_per_call = isinstance(stated, types.FunctionType | types.MethodType | functools.partial)
        self.takes_handles = stated is not None
        self.add_named([("version", wrapper._potluck_version)])
        function, bound, keywords = self._callee(wrapper.__wrapped__, (), {}, is_outermost=True)
        identity = self.digest()
        self.tokens = [identity]
        given = {**keywords, **kwargs} if function and not function.__code__.co_posonlyargcount else {}
        names = function.__code__.co_varnames[: function.__code__.co_argcount] if function else ()
        given.update(zip(names, (*bound, *args), strict=False))
        # One value can stand for the state of `self`, but not for arguments, which differ between calls.
        own = int(names[:1] == ("self",) and not bound)
        self._arguments(function, len(bound), args[:own], {}, True)
        self.takes_handles = is_per_call
        self._arguments(function, len(bound) + own, args[own:], kwargs, True)
        for value, access, takes_handles in self._indexed:
            self.takes_handles = takes_handles
            steps = [(given.get(step.name),) if type(step) is Parameter else step for step in access]
            self._follow(value, [tuple(steps)])
        self._stated(stated(*args, **kwargs) if is_per_call else stated)
        return CallKey(identity, self.digest(), self)

    def _stated(self, value: object) -> None:
        """Describe the user's `key=`. Each file that it names must count, as the state may come from it."""
        leads, self.leads, self.takes_handles = self.leads, Leads(), False
        self.add(value)
        stated, self.leads = self.leads, leads
        leads.files |= stated.files
        leads.stated.update(stated.files)
        if stated.has_unkeyed(bare_words=True) or (stated.files and not leads.keyed_files()):
            raise Unshareable("its key names a folder, a missing file or too many files; name what it uses")

    def _inner(self, wrapper: SharedBase) -> Any:
        """Describe a shared function that this one calls, and return the original."""
        if wrapper._potluck_key is not None:
            raise Unshareable("it calls a shared function that has a key of its own; mark only one of them")
        self.add_named([("version", wrapper._potluck_version)])
        return wrapper.__wrapped__

    def _callee(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_outermost: bool = False
    ) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
        """Describe a callable. Return the user's function behind it, if any, and its bound arguments."""
        kind = type(target)
        if issubclass(kind, SharedBase):
            return self._callee(self._inner(target), args, kwargs, is_outermost)
        if kind is types.MethodType:
            return self._callee(target.__func__, (target.__self__, *args), kwargs, is_outermost)
        if kind is functools.partial:
            args, kwargs = (*target.args, *args), {**target.keywords, **kwargs}
            return self._callee(target.func, args, kwargs, is_outermost)
        if method := classes.called_method(target):
            return self._callee(method, (target, *args), kwargs, is_outermost)
        function = target if classes.is_users(target) else None
        if function and is_outermost:  # It isn't noted as seen: a recursive call may use any index.
            self._function(function, True)
        else:  # Called directly, `cv2.imread` opens only the file that it is given.
            self.add(stand_in_for(target) or target)
        self._arguments(function, 0, args, kwargs, is_outermost)
        return function, args, kwargs

    def _arguments(
        self, function: Any, taken: int, args: Sequence[Any], kwargs: Mapping[str, Any], is_outermost: bool
    ) -> None:
        self.tokens.append(("arguments", len(args), list(map(str, kwargs))))
        positional: Sequence[str] = ()
        named: Sequence[str] = ()
        uses: bytecode.Uses = {}
        if function is not None:
            code = function.__code__
            positional, uses = code.co_varnames[taken : code.co_argcount], bytecode.read(code).variables
            named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        for position, value in enumerate(args):
            accesses = uses.get(positional[position], []) if position < len(positional) else WHOLE
            self._follow(value, accesses, is_outermost)
        for name, value in kwargs.items():
            self._follow(value, uses.get(name, []) if name in named else WHOLE, is_outermost)

    def add_code(self, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, SharedBase):
            self.add(self._inner(value))
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            self.add_library(installed.module_token(value.__name__, value))
        elif kind is _CACHED:
            raise Unshareable(f"it uses the cache of {value.__name__}, which may be older than its inputs")
        else:
            return False
        return True

    def _function(self, function: Any, is_outermost: bool = False) -> None:
        code = bytecode.read(function.__code__)
        version = packages.version_of_namespace(function.__globals__)
        self.tokens.append(("function", function.__name__, code.digest))
        if version is None:
            self._add_globals(function, code, is_outermost)
        else:
            self.add_library((version, function.__globals__["__name__"], function.__name__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(_content(cell), code.variables.get(name, []), is_outermost)
        for name, default in _defaults(function):
            self.tokens.append(("default", name))
            self._follow(default, code.variables.get(name, []))
        self.add_named([item for item in vars(function).items() if item[0] != "__signature__"])

    def _add_globals(self, function: Any, code: bytecode.CodeSummary, is_outermost: bool) -> None:
        unstable.check_names(code.names)
        self.leads.names |= code.names
        for module in code.imports:
            self.add_library(installed.module_token(module))
        self.tokens.append(("literals", [self.leads.add(text) for text in code.literals]))
        for name, accesses in code.globals.items():
            value = function.__globals__.get(name, function.__builtins__.get(name, MISSING))
            self._follow(value, accesses, is_outermost)

    def _class(self, kind: type) -> None:
        token, settings = _library_class(kind)
        if token is None:
            self.tokens.append(("class", kind.__name__))
            self.add((type(kind), *kind.__bases__))
            self.add_named(classes.members(kind))
            return
        self.add_library(token)
        values = {name: classes.find(kind, name) for name in settings}
        self.add_named(libraries.without_unused(kind, values).items())
        methods = ((name, classes.find(kind, name)) for name in _ENTRY_POINTS)
        self.add_named([(name, method) for name, method in methods if classes.is_users(method)])

    def _follow(self, value: Any, accesses: list[Access], is_outermost: bool = False) -> None:
        """Describe as little of the value as is certain to cover what the accesses read."""
        for access in accesses if is_outermost else dict.fromkeys(bytecode.without_parameters(accesses)):
            reached, depth = value, 0
            while depth < len(access) and (part := _part(reached, *access[depth:])) is not MISSING:
                reached, depth = part, depth + 1
            self.tokens.append(("depth", depth))
            if depth < len(access) and type(access[depth]) is Parameter and _is_table(type(reached)):
                self._indexed.append((reached, access[depth:], self.takes_handles))
            elif depth == len(access) or not self._method(reached, access[depth:]):
                self._add_end(reached, access[depth:])

    def _add_end(self, value: Any, rest: Access) -> None:
        plain_module = type(value) is types.ModuleType and "__getattr__" not in vars(value)
        absent = plain_module and rest and isinstance(rest[0], str) and not hasattr(value, rest[0])
        self.add(MISSING if absent else value)

    def _method(self, instance: Any, access: Access) -> bool:
        """Describe a method or property of the user's by what it reads of its instance."""
        kind, name = type(instance), access[0]
        if not isinstance(name, str) or not classes.has_plain_lookup(kind):
            return False
        member = classes.find(kind, name)
        if type(member) is property:
            member = member.fget
        elif any(isinstance(step, str) for step in access[1:]) or name in classes.attributes(instance):
            return False
        if not classes.is_users(member.__wrapped__ if issubclass(type(member), SharedBase) else member):
            return False
        pair = id(member), id(instance)
        self.tokens.append(("method", self._bound.get(pair)))
        if pair not in self._bound:
            self._bound[pair] = len(self._bound)
            self._callee(member, (instance,), {})
        return True


def _is_table(kind: type) -> bool:
    return kind in (dict, list, tuple, np.ndarray, np.memmap, torch.Tensor) or libraries.is_config(kind)


def _item(table: Any, index: object) -> Any:
    if not _is_table(type(table)) or not (type(index) in (int, str) or isinstance(index, np.integer)):
        return MISSING
    if libraries.is_config(type(table)):
        return libraries.config_field(table, index)
    try:
        return table[index]
    except (LookupError, TypeError):
        return MISSING


def _part(value: Any, step: Step, following: Step = "", *_: Step) -> Any:
    """Return what the attribute or subscript gives if it is simply stored there, or else `MISSING`."""
    kind = type(value)
    if not isinstance(step, str):
        return MISSING if isinstance(step, Parameter) else _item(value, step[0])
    if step == "get" and type(following) is tuple and (kind is dict or libraries.is_config(kind)):
        return value  # `.get("name")` reads what `["name"]` does, if that is there.
    if libraries.is_config(kind):
        return MISSING if hasattr(kind, step) else libraries.config_field(value, step)
    if issubclass(kind, types.ModuleType):
        if step in vars(value) or not packages.version_of_namespace(vars(value)):
            return vars(value).get(step, MISSING)
        return getattr(value, step, MISSING)  # Libraries import their parts on first use.
    if kind is type:
        member = MISSING if hasattr(type, step) else classes.find(value, step)
        return MISSING if hasattr(type(member), "__get__") else member
    if issubclass(kind, SharedBase) or not classes.has_plain_lookup(kind):
        return MISSING
    return _attribute(value, step)


def _attribute(instance: object, name: str) -> Any:
    member = classes.find(type(instance), name)
    kind = type(member)
    if kind is types.MemberDescriptorType:
        return classes.slot_value(member, instance)
    if hasattr(kind, "__set__") or hasattr(kind, "__delete__"):
        return MISSING
    if name in (own := classes.attributes(instance)):
        return own[name]
    if member is MISSING:
        return classes.registered(instance, name)
    if kind is staticmethod:
        return member.__func__
    return MISSING if hasattr(kind, "__get__") else member


@functools.lru_cache(1024)
def _library_class(kind: type) -> tuple[installed.Token | None, list[str]]:
    """Return a library class's token, and its attributes that are settings or, as in MONAI, generators."""
    if (token := installed.class_token(kind)) is None:
        return None, []
    members = [item for base in kind.__mro__ for item in classes.members(base)]
    kinds = (int, float, str, *unstable.GENERATORS)
    plain = [name for name, value in members if isinstance(value, kinds) and not isinstance(value, kind)]
    return token, sorted({name for name in plain if not name.startswith("_")})


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _defaults(function: Any) -> list[tuple[str, Any]]:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    positional = zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)
    return [*positional, *(function.__kwdefaults__ or {}).items()]

"""The key of one call: the function's code, and the current value of everything that the code can reach.

Nothing about the user's objects is remembered between calls, so there is no cache to go stale.
"""

import functools
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.cache.values import Unshareable
from potluck.context import settings
from potluck.context.interruptions import raise_if_users
from potluck.context.originals import has_global_hooks
from potluck.context.store import Store
from potluck.memo import bytecode, classes, installed, packages, unstable
from potluck.memo.bytecode import WHOLE, Access
from potluck.memo.classes import MISSING
from potluck.memo.contents import ValueHasher
from potluck.memo.paths import KeyedFiles
from potluck.patches.stand_ins import stand_in_for

_FORMAT = 1  # Of keys and of encoded values.
_CACHED = type(functools.lru_cache(len))
_ENTRY_POINTS = ("__call__", "forward", "transform")


class SharedBase:
    """The base of the wrappers that `potluck.shared` returns, by which keys recognise them."""

    __wrapped__: Any
    _potluck_version: object


@dataclass(frozen=True)
class CallKey:
    """The key of one call, and all that it covers."""

    identity: bytes  # Of the function, without this call's arguments.
    digest: bytes
    reached: ValueHasher

    def matches(self, other: "CallKey") -> bool:
        return self.digest == other.digest and self.reached.files.stamps == other.reached.files.stamps


def key_of(wrapper: SharedBase, args: Sequence[Any], kwargs: Mapping[str, Any], store: Store) -> CallKey:
    """Return the key of a call. Raises `Unshareable`, and nothing else that the call would not raise."""
    hasher = _CallHasher(KeyedFiles(store))
    try:
        if settings.has_torch_mode():
            raise Unshareable("a torch mode or a default device is active")
        if has_global_hooks():
            raise Unshareable("a global forward hook is registered")
        hasher.tokens.append((_FORMAT, settings.for_any_code()))
        function, taken = hasher.callee(wrapper, (), {})
        identity = hasher.digest()
        hasher.tokens = [identity]
        hasher.arguments(function, taken, args, kwargs)
        return CallKey(identity, hasher.digest(), hasher)
    except Unshareable:
        raise
    except RecursionError:
        raise Unshareable("what it reaches is nested too deeply") from None
    except Exception as error:  # Any object can fail in any way when it is looked at; the call may not.
        raise_if_users(error)
        raise Unshareable(f"looking at what it reaches raised {type(error).__name__}") from None


class _CallHasher(ValueHasher):
    def __init__(self, files: KeyedFiles) -> None:
        super().__init__(files)
        self._bound: dict[tuple[int, int], int] = {}

    def callee(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, int]:
        """Describe a callable. Return the user's function behind it, if any, and its bound argument count."""
        kind = type(target)
        if issubclass(kind, SharedBase):
            self.add_named([("version", target._potluck_version)])
            return self.callee(target.__wrapped__, args, kwargs)
        if kind is types.MethodType:
            return self.callee(target.__func__, (target.__self__, *args), kwargs)
        if kind is functools.partial:
            return self.callee(target.func, (*target.args, *args), {**target.keywords, **kwargs})
        if method := classes.called_method(target):
            return self.callee(method, (target, *args), kwargs)
        self.add(stand_in_for(target) or target)  # Called directly, it opens only the file that it is given.
        function = target if classes.is_users(target) else None
        self.arguments(function, 0, args, kwargs)
        return function, len(args)

    def arguments(self, function: Any, taken: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tokens.append(("arguments", len(args), list(map(str, kwargs))))
        positional: Sequence[str] = ()
        named: Sequence[str] = ()
        uses: bytecode.Uses = {}
        if function is not None:
            code = function.__code__
            positional, uses = code.co_varnames[taken : code.co_argcount], bytecode.read(code).variables
            named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        for position, value in enumerate(args):
            self._follow(value, uses.get(positional[position], []) if position < len(positional) else WHOLE)
        for name, value in kwargs.items():
            self._follow(value, uses.get(name, []) if name in named else WHOLE)

    def add_code(self, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, SharedBase):
            self.add_named([("version", value._potluck_version), ("shared", value.__wrapped__)])
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            self.tokens.append(installed.module_token(value.__name__, value))
        elif kind is _CACHED:
            raise Unshareable(f"it uses the cache of {value.__name__}, which may be older than its inputs")
        else:
            return False
        return True

    def _function(self, function: Any) -> None:
        code = bytecode.read(function.__code__)
        version = packages.version_of_namespace(function.__globals__)
        self.tokens.append(("function", function.__name__, code.digest, version))
        if version is None:
            self._add_globals(function, code)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._follow(_content(cell), code.variables.get(name, []))
        for name, default in _defaults(function):
            self.tokens.append(("default", name))
            self._follow(default, code.variables.get(name, []))
        self.add_named([item for item in vars(function).items() if item[0] != "__signature__"])

    def _add_globals(self, function: Any, code: bytecode.CodeSummary) -> None:
        unstable.check_names(code.names)
        self.tokens += map(installed.module_token, code.imports)
        self.tokens.append(("literals", [self.files.key(text, literal=True) for text in code.literals]))
        for name, accesses in code.globals.items():
            value = function.__globals__.get(name, MISSING)
            self._follow(function.__builtins__.get(name, MISSING) if value is MISSING else value, accesses)

    def _class(self, kind: type) -> None:
        token, settings = _library_class(kind)
        if token is None:
            self.tokens.append(("class", kind.__name__))
            self.add((type(kind), *kind.__bases__))
            self.add_named(classes.members(kind))
            return
        self.tokens.append(token)
        self.add_named([(name, classes.find(kind, name)) for name in settings])
        methods = ((name, classes.find(kind, name)) for name in _ENTRY_POINTS)
        self.add_named([(name, method) for name, method in methods if classes.is_users(method)])

    def _follow(self, value: Any, accesses: Iterable[Access]) -> None:
        """Describe as little of the value as is certain to cover what the accesses read."""
        for access in accesses:
            reached, depth = value, 0
            while depth < len(access) and (part := _part(reached, access[depth])) is not MISSING:
                reached, depth = part, depth + 1
            self.tokens.append(("depth", depth))
            if depth == len(access) or not self._method(reached, access[depth:]):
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
        elif len(access) > 1 or name in classes.attributes(instance):
            return False
        if not classes.is_users(member.__wrapped__ if issubclass(type(member), SharedBase) else member):
            return False
        pair = id(member), id(instance)
        self.tokens.append(("method", self._bound.get(pair)))
        if pair not in self._bound:
            self._bound[pair] = len(self._bound)
            self.callee(member, (instance,), {})
        return True


def _part(value: Any, step: str | tuple[Any]) -> Any:
    """Return what the attribute or subscript gives if it is simply stored there, or else `MISSING`."""
    kind = type(value)
    if not isinstance(step, str):
        return value.get(step[0], MISSING) if kind is dict else MISSING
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

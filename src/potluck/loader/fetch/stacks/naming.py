"""Deciding whose time a sampled stack stands for: a step, a function, or some work of Potluck's."""

import functools
import os
import re
import struct
from pathlib import Path
from typing import Literal, NamedTuple

from potluck.context.counters import Site
from potluck.loader.fetch.stacks import _native
from potluck.protocol.profile import Role, Wait

_WAITS: tuple[Wait, ...] = ("", "storage", "sleep", "lock", "peer", "system")
_POTLUCK, _PYTHON = f"{Path(__file__).parents[3]}/", (f"{Path(os.__file__).parent}/", "<frozen ", "<shim>")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")

_RUNS_A_STEP = "potluck/pipeline/chains/running.py:_call"
_CALLS_FORWARD = "torch/nn/modules/module.py"
_READS_AHEAD = "potluck/ahead/"
# By the start of a call's file and function; the first match counts. The time of any other call, or of one
# with None, goes to its caller.
_ROLES: dict[str, Role | None] = {
    _RUNS_A_STEP: "library",
    _READS_AHEAD: "pool",
    "potluck/decode/": "decode",
    "potluck/patches/torchcodec": "decode",
    "potluck/pipeline/images.py:load": "decode",
    "potluck/pipeline/folder_": "pool",
    "potluck/pipeline/storage.py": None,
    "potluck/pipeline/": "kernel",
    "potluck/memo/wrapper.py": None,
    "potluck/memo/calls.py": None,
    **dict.fromkeys(("potluck/memo/", "potluck/cache/", "potluck/pool/", "potluck/client/"), "pool"),
    **dict.fromkeys(("potluck/loader/batches/", "torch/utils/data/_utils/collate.py"), "collation"),
}
_OF_A_STEP = ("__call__", "forward")
_OF_A_DATASET = ("__getitem__", "__getitems__", "__iter__", "__next__")
_INLINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_CONTAINER = re.compile("Compose|Sequential|OneOf|SomeOf|RandomApply|RandomChoice|RandomOrder")


class _Call(NamedTuple):
    """One frame of a stack."""

    owner: Literal["user", "library", "python", "potluck"]
    file: str
    function: str
    name: str  # To show. A step goes by the class of its object.
    role: Role | None
    code: int
    offset: int


@functools.lru_cache(1024)
def site_of(stack: bytes) -> Site:
    """Return the site of a stack, as the sampler has packed it."""
    innermost_first = [_call(*numbers) for numbers in struct.iter_unpack("NNN", stack[1:])]
    calls, wait = [call for call in reversed(innermost_first) if call], _WAITS[stack[0]]
    last = next((call for call in reversed(calls) if call.role or call.owner == "user"), None)
    named, role = _named(calls), last and last.role
    if wait == "storage" or (wait and any(call.file.startswith(_READS_AHEAD) for call in calls[-3:])):
        return Site("storage", "", "storage", _where(calls, named))
    if role == "kernel":  # Those of earlier steps may run only now, so the name is no more than a hint.
        return Site(role, named.name if named else "", wait, "")
    if named is None or role not in (None, "library"):
        return Site(role if role and role != "library" else "other", "", wait, "")
    is_inline = named.owner == "user" and named.function in _OF_A_DATASET
    name = f"{named.name}, line {_line(named.code, named.offset)}" if is_inline else named.name
    return Site("library", name, wait, _where(calls, named))


def _named(calls: list[_Call]) -> _Call | None:
    """Return the call that a user would know the work by: a step if there is one, or else a function."""
    step, takes = None, ""
    for call in calls:
        if call.role == "library":
            takes = "any call"
        elif call.function in _OF_A_STEP and _CONTAINER.search(call.name):
            takes = "an object"
        elif call.owner in ("user", "library") and takes:
            is_step = takes == "any call" or call.function in _OF_A_STEP
            step, takes = (call, "") if is_step else (step, takes)
    known = [call for call in calls if call.owner in ("user", "library") and call.function not in _INLINE]
    if step or not known:
        return step
    users = [place for place, call in enumerate(known) if call.owner == "user"]
    if not users:
        return known[-1]
    caller, *called = known[users[-1] :]
    called = [call for call in called if "<" not in call.name and "wrapper" not in call.function]
    if caller.function in _OF_A_STEP or not called:
        return caller
    return called[-1] if called[0].function in _OF_A_DATASET else called[0]


def _where(calls: list[_Call], named: _Call | None) -> str:
    """Return the lines of the user's last call, of the named one and of the innermost, outermost first."""
    calls = [call for call in calls if call.owner != "potluck"]
    chosen = [named, *[call for call in calls if call.owner == "user"][-1:], *calls[-1:]]
    shown = dict.fromkeys(call for call in calls if call in chosen)
    return " > ".join(f"{call.file}:{_line(call.code, call.offset)} ({call.function})" for call in shown)


@functools.lru_cache(4096)
def _call(code: int, offset: int, first_type: int) -> _Call | None:
    if (described := _native.describe_code(code)) is None:
        return None
    path, name = described[0], described[1].rpartition("<locals>.")[2]
    function = name.rpartition(".")[2]
    owner: Literal["user", "library", "python", "potluck"] = "user"
    if path.startswith(_POTLUCK):
        owner, path = "potluck", "potluck/" + path.removeprefix(_POTLUCK)
    elif installed := _INSTALLED.match(path):
        path = path[installed.end() :]
        owner = "python" if path == _CALLS_FORWARD else "library"
    elif path.startswith(_PYTHON):
        owner, path = "python", path.removeprefix(_PYTHON[0])
    if function in _OF_A_STEP + _OF_A_DATASET and (cls := _native.describe_type(first_type)):
        name = cls if function in _OF_A_STEP else f"{cls}.{function}"
    place = f"{path}:{function}"
    role = next((role for start, role in _ROLES.items() if place.startswith(start)), None)
    return _Call(owner, path, function, name, role, code, offset)


@functools.lru_cache(4096)
def _line(code: int, offset: int) -> int:
    """Return an instruction's line. The code object may have gone, so its table is put into another."""
    _, _, first, table = _native.describe_code(code) or ("", "", 0, b"")
    lines = _named.__code__.replace(co_firstlineno=max(first, 0), co_linetable=table).co_lines()
    return next((line for start, end, line in lines if start <= offset < end), None) or first

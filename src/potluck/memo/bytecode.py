"""What a code object is, and what it reads. A use that isn't understood counts as reading everything."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import xxhash

# Attribute names and constant subscripts, the latter in 1-tuples: `a.b["c"]` reads `("b", ("c",))` of `a`.
Route = tuple[str | tuple[Any], ...]
Uses = dict[str, list[Route]]

WHOLE: list[Route] = [()]
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_READS_LOCALS = {"super", "vars", "dir"}  # Called with no arguments, these use variables without naming them.
_MOST_KEPT = 4096


@dataclass(frozen=True)
class Code:
    digest: bytes  # The same wherever the source lies: no file name, no line numbers.
    globals: Uses
    variables: Uses  # Parameters, locals and the closure.
    names: frozenset[str]  # Of every global, attribute and import.
    imports: tuple[str, ...]  # A relative one starts with a dot.
    literals: tuple[str | bytes, ...]


_known: dict[int, tuple[CodeType, Code]] = {}


def read(code: CodeType) -> Code:
    if (known := _known.get(id(code))) is None:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        known = _known[id(code)] = code, _read(code)
    return known[1]


def _read(code: CodeType) -> Code:
    instructions = [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "NOP")]
    globals_: Uses = {}
    variables: Uses = {}
    for is_global, name, route in _uses(code, instructions):
        _note(globals_ if is_global else variables, name, [route])
    names, imports = set(code.co_names), list(_imports(instructions))
    literals = list(_literals(code.co_consts))
    for nested in (constant for constant in code.co_consts if type(constant) is CodeType):
        inner = read(nested)
        for name, routes in inner.globals.items():
            _note(globals_, name, routes)
        for name in nested.co_freevars:
            _note(variables, name, inner.variables.get(name, []))
        names |= inner.names
        imports += inner.imports
        literals += inner.literals
    if not _READS_LOCALS.isdisjoint(globals_):
        variables = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars), WHOLE)
    return Code(_digest(code), globals_, variables, frozenset(names), tuple(imports), tuple(literals))


def _note(uses: Uses, name: str, routes: list[Route]) -> None:
    known = uses.setdefault(name, [])
    known += [route for route in routes if route not in known]
    if () in known:
        known[:] = WHOLE


def _uses(code: CodeType, instructions: Sequence[dis.Instruction]) -> Iterator[tuple[bool, str, Route]]:
    cells = {*code.co_cellvars, *code.co_freevars}
    for place, one in enumerate(instructions):
        is_global = one.opname in _GLOBAL
        if not (is_global or "FAST" in one.opname or "DEREF" in one.opname):
            continue
        # From Python 3.13 one instruction may name two variables, and the second ends up on top.
        *others, name = one.argval if type(one.argval) is tuple else (one.argval,)
        yield from ((False, other, ()) for other in others)
        if one.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and name in cells:
            continue  # The cell itself, on its way to nested code.
        yield is_global, name, _route(instructions, place + 1) if "LOAD" in one.opname else ()


def _route(instructions: Sequence[dis.Instruction], place: int) -> Route:
    if place + 1 >= len(instructions):
        return ()
    first, second = instructions[place : place + 2]
    if first.opname in _ATTRIBUTE:
        return (first.argval, *_route(instructions, place + 1))
    subscript = second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == ("BINARY_OP", "[]")
    if subscript and first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(first.argval) in (str, int):
        return ((first.argval,), *_route(instructions, place + 2))
    return ()


def _imports(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    for place, one in enumerate(instructions):
        if one.opname == "IMPORT_NAME":
            yield one.argval if instructions[place - 2].argval == 0 else f".{one.argval}"


def _literals(constant: object) -> Iterator[str | bytes]:
    if isinstance(constant, str | bytes):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in sorted(constant, key=repr) if isinstance(constant, frozenset) else constant:
            yield from _literals(item)


def _digest(code: CodeType) -> bytes:
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    body = (code.co_code, getattr(code, "co_exceptiontable", None), _spelled(code.co_consts))
    return xxhash.xxh3_128_digest(ascii((counts, code.co_flags & ~inspect.CO_NESTED, names, body)).encode())


def _spelled(constant: object) -> str:
    if isinstance(constant, CodeType):
        return f"code {read(constant).digest.hex()}"
    if isinstance(constant, tuple):
        return f"({', '.join(map(_spelled, constant))})"
    if isinstance(constant, frozenset):
        return f"{{{', '.join(sorted(map(_spelled, constant)))}}}"
    return hex(constant) if type(constant) is int else ascii(constant)

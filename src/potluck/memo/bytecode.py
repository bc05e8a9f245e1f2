"""The hash of a code object, and what it reads. A use that isn't understood counts as reading everything."""

import dis
import inspect
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import xxhash


@dataclass(frozen=True)
class Parameter:
    """A subscript that is a parameter which the function never rebinds, as in `self.paths[index]`."""

    name: str


# Attribute names and subscripts, constant ones in 1-tuples: `a.b["c"]` reads `("b", ("c",))` of `a`.
Step = str | tuple[Any] | Parameter
Access = tuple[Step, ...]
Uses = dict[str, list[Access]]

WHOLE: list[Access] = [()]
# These stand among a code object's names for operations that may make a new string.
FORMATS, ADDS = "f-string", "+ or %"
_ADDING = {"BINARY_ADD", "INPLACE_ADD", "BINARY_MODULO", "INPLACE_MODULO"}  # Until Python 3.10.
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_CONSTANT = {"LOAD_CONST", "LOAD_SMALL_INT"}
_READS_LOCALS = {"super", "vars", "dir"}  # Called with no arguments, these use variables without naming them.
_MOST_KEPT = 4096


@dataclass(frozen=True)
class CodeSummary:
    """What a key needs to know of a code object and the code nested in it."""

    digest: bytes  # The same wherever the source lies: no file name, no line numbers.
    globals: Uses
    variables: Uses  # Parameters, locals and the closure.
    names: frozenset[str]  # Of every global, attribute and import; and `FORMATS` and `ADDS`.
    imports: tuple[str, ...]  # A relative one starts with a dot.
    literals: tuple[str | bytes, ...]


_known: dict[int, tuple[CodeType, CodeSummary]] = {}


def read(code: CodeType) -> CodeSummary:
    if (known := _known.get(id(code))) is None:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        known = _known[id(code)] = code, _read(code)
    return known[1]


def _read(code: CodeType) -> CodeSummary:
    instructions = [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "NOP")]
    globals_: Uses = {}
    variables: Uses = {}
    for is_global, name, access in _uses(code, instructions):
        _add_uses(globals_ if is_global else variables, name, [access])
    names, imports = set(code.co_names), list(_imports(instructions))
    literals: list[str | bytes] = []
    for op, following in itertools.pairwise(instructions):
        if op.opcode in dis.hasconst and op.opname != "KW_NAMES" and not _is_subscript(following):
            literals += _literals(op.argval)  # A string that is only looked up is no path.
        if following.opname == "BUILD_STRING":
            names.add(FORMATS)
        elif _may_add_texts(op, following):
            names.add(ADDS)
    for nested in (constant for constant in code.co_consts if type(constant) is CodeType):
        inner = read(nested)
        for name, accesses in inner.globals.items():
            _add_uses(globals_, name, without_parameters(accesses))
        for name in nested.co_freevars:
            _add_uses(variables, name, without_parameters(inner.variables.get(name, [])))
        names |= inner.names
        imports += inner.imports
        literals += inner.literals
    if not _READS_LOCALS.isdisjoint(globals_):
        variables = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars), WHOLE)
    return CodeSummary(_digest(code), globals_, variables, frozenset(names), tuple(imports), tuple(literals))


def without_parameters(accesses: list[Access]) -> list[Access]:
    """Return what the accesses read if the parameters may have any value."""
    return [tuple(itertools.takewhile(lambda step: type(step) is not Parameter, steps)) for steps in accesses]


def _add_uses(uses: Uses, name: str, accesses: list[Access]) -> None:
    known = uses.setdefault(name, [])
    known += [access for access in accesses if access not in known]
    if () in known:
        known[:] = WHOLE


def _uses(code: CodeType, instructions: Sequence[dis.Instruction]) -> Iterator[tuple[bool, str, Access]]:
    cells = {*code.co_cellvars, *code.co_freevars}
    fixed = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - cells
    for op in instructions:
        if "FAST" in op.opname and any(word in op.opname for word in ("STORE", "DELETE", "CLEAR")):
            fixed -= set(op.argval if type(op.argval) is tuple else [op.argval])
    for position, op in enumerate(instructions):
        is_global = op.opname in _GLOBAL
        if not (is_global or "FAST" in op.opname or "DEREF" in op.opname):
            continue
        # From Python 3.13 one instruction may name two variables, and the second ends up on top.
        *others, name = op.argval if type(op.argval) is tuple else (op.argval,)
        yield from ((False, other, ()) for other in others)
        if op.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and name in cells:
            continue  # The cell itself, on its way to nested code.
        yield is_global, name, _access(instructions[position + 1 :], fixed) if "LOAD" in op.opname else ()


def _access(following: Sequence[dis.Instruction], parameters: Container[str]) -> Access:
    if len(following) < 2:
        return ()
    first, second = following[:2]
    if first.opname in _ATTRIBUTE:
        if _is_constant_get(following):
            return "get", (second.argval,)
        return (first.argval, *_access(following[1:], parameters))
    if _is_subscript(second):
        if first.opname in _CONSTANT and type(first.argval) in (str, int):
            return ((first.argval,), *_access(following[2:], parameters))
        if first.opname in ("LOAD_FAST", "LOAD_FAST_BORROW") and first.argval in parameters:
            return (Parameter(first.argval), *_access(following[2:], parameters))
    return ()


def _is_subscript(op: dis.Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or (op.opname, op.argrepr) == ("BINARY_OP", "[]")


def _may_add_texts(operand: dis.Instruction, op: dis.Instruction) -> bool:
    adds = op.opname in _ADDING or (op.opname == "BINARY_OP" and op.argrepr in ("+", "+=", "%", "%="))
    return adds and not (operand.opname in _CONSTANT and type(operand.argval) in (int, float))


def _is_constant_get(ops: Sequence[dis.Instruction]) -> bool:
    """Whether they call `.get("name")`, perhaps with a constant default."""
    is_call = ops[0].argval == "get" and (ops[0].opname == "LOAD_METHOD" or "NULL|self" in ops[0].argrepr)
    end = next((op for op in ops[1:4] if op.opname not in _CONSTANT), ops[0])
    is_named = ops[1].opname in _CONSTANT and type(ops[1].argval) is str
    return is_call and is_named and end.opname in ("CALL", "PRECALL", "CALL_METHOD")


def _imports(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    for position, op in enumerate(instructions):
        if op.opname == "IMPORT_NAME":
            yield op.argval if instructions[position - 2].argval == 0 else f".{op.argval}"


def _literals(constant: object) -> Iterator[str | bytes]:
    if isinstance(constant, str | bytes):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for item in sorted(constant, key=repr) if isinstance(constant, frozenset) else constant:
            yield from _literals(item)


def _digest(code: CodeType) -> bytes:
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    body = (code.co_code, getattr(code, "co_exceptiontable", None), _stable_repr(code.co_consts))
    return xxhash.xxh3_128_digest(ascii((counts, code.co_flags & ~inspect.CO_NESTED, names, body)).encode())


def _stable_repr(constant: object) -> str:
    if isinstance(constant, CodeType):
        return f"code {read(constant).digest.hex()}"
    if isinstance(constant, tuple):
        return f"({', '.join(map(_stable_repr, constant))})"
    if isinstance(constant, frozenset):
        return f"{{{', '.join(sorted(map(_stable_repr, constant)))}}}"
    return hex(constant) if type(constant) is int else ascii(constant)

"""Reducing a batch of any structure to digests, and saying where two differ."""

import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image

_DEEPEST = 12
_MOST_ROWS = 4096


class Field(NamedTuple):
    """One part of a batch, reduced to what is compared."""

    name: str
    form: str  # Its type, and its shape and strides if it has them.
    digests: tuple[int, ...] | None  # One for each row, or one in all. None if it can't be looked into.


def fields_of(value: Any, name: str = "batch", depth: int = 0) -> Iterator[Field]:
    """Yield a field for a value and, depth first, for each value inside it."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        yield from _tensor(value, name, depth)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield Field(name, f"{kind} of {value.dtype}, shape {value.shape}", _rows(value))
    elif isinstance(value, Image.Image):
        content = value.tobytes() + bytes(value.getpalette() or ())
        yield Field(name, f"{kind} in mode {value.mode}, size {value.size}", _digest(content))
    elif isinstance(value, str | bytes | int | float | complex | np.generic | type | None):
        yield Field(name, kind, _digest(ascii(value).encode()))
    elif depth < _DEEPEST and (parts := _parts(value)) is not None:
        yield Field(name, f"{kind} of {len(parts)}", ())
        for suffix, part in parts:
            yield from fields_of(part, name + suffix, depth + 1)
    else:
        yield Field(name, kind, _pickled(value))


def difference(ours: list[Field], theirs: list[Field]) -> str | None:
    """Describe the first field in which two batches differ. None if they are equal."""
    for one, other in itertools.zip_longest(ours, theirs, fillvalue=Field("nothing", "nothing", ())):
        if one.name != other.name:
            return f"{one.name} against {other.name}"
        if one.form != other.form:
            return f"{one.name} is {one.form} against {other.form}"
        if one.digests != other.digests:
            pairs = list(zip(one.digests or (), other.digests or (), strict=False))
            rows = [row for row, (a, b) in enumerate(pairs) if a != b]
            where = f" in {len(rows)} of {len(pairs)} rows, first in row {rows[0]}" if len(pairs) > 1 else ""
            return f"{one.name} has other values{where}"
    return None


def _tensor(tensor: torch.Tensor, name: str, depth: int) -> Iterator[Field]:
    if tensor.is_nested:
        yield from fields_of(list(tensor.unbind()), name, depth + 1)
        return
    layout = f"strides {tensor.stride()}" if tensor.layout == torch.strided else str(tensor.layout)
    form = f"{type(tensor).__name__} of {tensor.dtype}, shape {tuple(tensor.shape)}, {layout}"
    plain = (tensor.int_repr() if tensor.is_quantized else tensor).detach().cpu().to_dense()
    flat = torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1))
    content = flat.view(torch.uint8).numpy()
    yield Field(
        name, form, _rows(content.reshape(len(plain), -1) if plain.ndim and plain.numel() else content)
    )


def _rows(array: Any) -> tuple[int, ...]:
    rows = array if array.ndim and len(array) <= _MOST_ROWS else [array]
    return tuple(xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows)


def _parts(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, np.ndarray):
        return [(".tolist()", value.tolist())]
    if isinstance(value, list | tuple):
        return [(f"[{position}]", part) for position, part in enumerate(value)]
    if attributes := getattr(value, "__dict__", None):
        return [(f".{key}", part) for key, part in attributes.items()]
    if isinstance(slots := getattr(value, "__dataclass_fields__", None), dict):
        return [(f".{key}", getattr(value, key, None)) for key in slots]
    return None


def _pickled(value: Any) -> tuple[int, ...] | None:
    try:
        return _digest(pickle.dumps(value))
    except Exception:  # An object may refuse in any way. The verdict names the field.
        return None


def _digest(content: bytes) -> tuple[int, ...]:
    return (xxhash.xxh3_64_intdigest(content),)

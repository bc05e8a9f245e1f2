"""The states of random generators, as bytes that can be saved."""

import ctypes
import json
import random
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

from potluck.context import generator_memory

_last: dict[object, tuple[object, bytes]] = {}


class Generators(msgspec.Struct, frozen=True):
    """The states of the global generators of torch, `random` and NumPy."""

    torch: bytes
    python: bytes
    numpy: bytes
    others: tuple[bytes, ...] = ()  # Of the loader's and the sampler's `torch.Generator`.


def capture(others: list[torch.Generator] | None = None) -> Generators:
    """Return the states. It is cheap while `random` and NumPy have made no draws."""
    of_python, of_numpy = generator_memory.snapshots()
    python, numpy = _cached(_of_python, of_python), _cached(_of_numpy, of_numpy)
    states = tuple(map(_of_torch, others)) if others else ()
    return Generators(_of_torch(torch.default_generator), python, numpy, states)


def restore(saved: Generators, others: list[torch.Generator] | None = None) -> None:
    _set_torch(torch.default_generator, saved.torch)
    version, words, gauss = msgspec.msgpack.decode(saved.python)
    random.setstate((version, tuple(array("I", words)), gauss))
    text, _, key = saved.numpy.partition(b"\0")
    state = json.loads(text)
    if key:
        state["state"]["key"] = np.frombuffer(key, np.uint32)
    np.random.set_state(state)
    if others and len(others) >= len(saved.others):  # An older release found fewer of them.
        for generator, content in zip(others, saved.others, strict=False):
            _set_torch(generator, content)


def _cached(encode: Callable[[], bytes], memory: object) -> bytes:
    """Encode a state only if the memory that holds it has changed."""
    if (last := _last.get(encode)) is None or last[0] != memory:
        last = _last[encode] = memory, encode()
    return last[1]


def _of_torch(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _set_torch(generator: torch.Generator, content: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))


def _of_python() -> bytes:
    state = random.getstate()
    return msgspec.msgpack.encode((state[0], array("I", state[1]).tobytes(), state[2]))


def _of_numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    key = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\0" + bytes(key)

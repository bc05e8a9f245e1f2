"""The states of random generators, as bytes that can be saved."""

import json
import random
from array import array
from typing import Any

import msgspec
import numpy as np
import torch

from potluck.machine.linux import bytes_at

_TWISTER_BYTES = 625 * 4  # NumPy's `mt19937_state`: the key, and the position in it.


class Generators(msgspec.Struct, frozen=True):
    """The states of the global generators of torch, `random` and NumPy."""

    torch: bytes
    python: bytes
    numpy: bytes
    others: tuple[bytes, ...] = ()  # Of the loader's and the sampler's `torch.Generator`.


def capture(others: list[torch.Generator] | None = None) -> Generators:
    states = tuple(map(_of_torch, others or ()))
    return Generators(_of_torch(torch.default_generator), _of_python(random.getstate()), _of_numpy(), states)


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


class GeneratorWatcher:
    """Finds which global generators have moved since a worker's last batch, and encodes only those."""

    def __init__(self) -> None:
        self._torch = b""
        self._python: object = None
        self._twister: object = None
        self._memory = memoryview(b"")
        self._seen: bytes | None = None

    def changes(self) -> dict[str, bytes]:
        changes = {}
        if (of_torch := _of_torch(torch.default_generator)) != self._torch:
            changes["torch"] = self._torch = of_torch
        if (of_python := random.getstate()) != self._python:
            changes["python"], self._python = _of_python(of_python), of_python
        if (seen := self._look_at_numpy()) is None or seen != self._seen:
            changes["numpy"] = _of_numpy()
            # A normal deviate that is cached can be drawn without moving the twister.
            self._seen = seen if b'"has_gauss": 0' in changes["numpy"] else None
        return changes

    def _look_at_numpy(self) -> bytes | None:
        """Return the raw state of NumPy's generator, since `get_state` costs as much as a cheap batch."""
        twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(twister) is not np.random.MT19937:
            return None
        if twister is not self._twister:
            self._twister, self._memory = twister, bytes_at(twister.ctypes.state_address, _TWISTER_BYTES)
        return bytes(self._memory)


def _of_torch(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return bytes(bytes_at(state.data_ptr(), state.numel()))


def _set_torch(generator: torch.Generator, content: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))


def _of_python(state: tuple[Any, ...]) -> bytes:
    return msgspec.msgpack.encode((state[0], array("I", state[1]).tobytes(), state[2]))


def _of_numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    key = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\0" + bytes(key)

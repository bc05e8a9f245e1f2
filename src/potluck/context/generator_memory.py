"""The raw memory of Python's and NumPy's global generators, which is quicker to read than their states."""

import functools
import random
from typing import Any

import numpy as np

from potluck.machine.linux import bytes_at

_TWISTER_BYTES = 625 * 4  # NumPy's `mt19937_state`: the key, and the position in it.
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPYS: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
_HEADER = object.__basicsize__  # An object's reference count and type.


def snapshots() -> tuple[object, object]:
    """Return a value for `random`'s generator and one for NumPy's. Each changes whenever that state does."""
    twister = np.random.get_bit_generator()  # type: ignore[attr-defined]
    of_python, of_numpy, of_twister = _memories(twister)
    bits = of_twister.tobytes() or _comparable(twister.state)
    return (of_python.tobytes(), _PYTHONS.gauss_next), (of_numpy.tobytes(), bits)


@functools.lru_cache(1)
def _memories(twister: Any) -> list[memoryview]:
    """Return the memory of the two generator objects, and of NumPy's twister if it is the usual one."""
    views = [bytes_at(id(it) + _HEADER, type(it).__basicsize__ - _HEADER) for it in (_PYTHONS, _NUMPYS)]
    is_usual = type(twister) is np.random.MT19937
    return [*views, bytes_at(twister.ctypes.state_address, _TWISTER_BYTES) if is_usual else memoryview(b"")]


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state

"""The states that the user's datasets and samplers give through their own `state_dict()`.

Workers and the sampler run ahead of the trainer, so these are taken as the loader goes, before anyone asks.
That must cost next to nothing, whatever a state holds.
"""

import inspect
import io
import math
import pickle
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from potluck.machine.timeouts import timeouts

SMALL = 64 << 10  # A state of up to so many bytes is taken for every batch.
_TIME_SHARE = 0.01  # What taking a larger one may use.

_stateful: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class Snapshot(NamedTuple):
    """Some objects' states by name, pickled since a state may be a live object."""

    content: bytes | None = None
    trouble: str | None = None  # Why there is none. It matters only if someone asks for the state.
    is_too_large: bool = False


def is_stateful(thing: object) -> bool:
    """Whether it has `state_dict()` and `load_state_dict(state)`, with no other required arguments."""
    if (known := _stateful.get(type(thing))) is None:
        known = _accepts(thing, "state_dict") and _accepts(thing, "load_state_dict", None)
        _stateful[type(thing)] = known
    return known


def _accepts(thing: object, method: str, *arguments: object) -> bool:
    if not callable(getattr(type(thing), method, None)):  # A `__getattr__` may return something for any name.
        return False
    try:
        inspect.signature(getattr(thing, method)).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    return True


def snapshot(owners: dict[str, Any], most_bytes: float = math.inf) -> Snapshot:
    """Take the states of those owners that have one."""
    file = _BoundedFile(most_bytes)
    try:
        _Pickler(file).dump({name: it.state_dict() for name, it in owners.items() if is_stateful(it)})
    except _TooLargeError:
        return Snapshot(is_too_large=True)
    except Exception as error:
        return Snapshot(trouble=f"{type(error).__name__}: {error}")
    return Snapshot(file.getvalue())


class Snapshots:
    """Takes a small state for every batch, a large one now and then, and one over the limit never again."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes
        self._due_at = 0.0

    def take(self, owners: dict[str, Any], is_needed: bool = False) -> Snapshot | None:
        """Return a snapshot, or None if it is not yet time for another."""
        began = time.monotonic()
        if self._due_at == math.inf or (began < self._due_at and not is_needed):
            return None
        taken = snapshot(owners, self._most_bytes)
        if taken.is_too_large:
            self._due_at = math.inf
        elif len(taken.content or b"") > SMALL:
            self._due_at = began + max(timeouts.large_state_s, (time.monotonic() - began) / _TIME_SHARE)
        return taken


class _TooLargeError(Exception):
    pass


class _BoundedFile(io.BytesIO):
    def __init__(self, most_bytes: float) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def check_room(self, size: int) -> None:
        if self.tell() + size > self._most_bytes:
            raise _TooLargeError

    def write(self, content: Any) -> int:
        self.check_room(memoryview(content).nbytes)
        return super().write(content)


class _Pickler(pickle.Pickler):
    """A pickler that gives up before it has copied an array that would not fit."""

    def __init__(self, file: _BoundedFile) -> None:
        super().__init__(file)
        self._file = file

    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, np.ndarray):
            self._file.check_room(thing.nbytes)
        elif isinstance(thing, torch.TypedStorage | torch.UntypedStorage):
            self._file.check_room(getattr(thing, "_untyped_storage", thing).nbytes())
        return NotImplemented

"""Noticing changes to a dataset's shared memory, which persistent workers see and a node doesn't."""

import bisect
import contextlib
from collections.abc import Iterable
from typing import Any

import xxhash

from potluck.cache.values import extent
from potluck.machine.linux import bytes_at


class SharedMemory:
    """A digest of the arrays in shared memory. Make it after the workers: spawning moves tensors there."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        edges, self._arrays = _edges(), []
        for array in arrays:
            with contextlib.suppress(RuntimeError):  # A sparse tensor, say, has no address.
                if bisect.bisect_right(edges, extent(array)[0]) % 2:
                    self._arrays.append(array)
        self._digest = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._digest

    def _read(self) -> bytes:
        digest = xxhash.xxh3_128()
        for low, high in map(extent, self._arrays):
            digest.update(bytes_at(low, high - low) if high > low else b"")
        return digest.digest()


def _edges() -> list[int]:
    """Return where each mapping that is shared and writable starts and ends, in order."""
    with open("/proc/self/maps", "rb") as file:
        rows = [line.split(maxsplit=2) for line in file]
    return [int(edge, 16) for span, mode, _ in rows if mode == b"rw-s" for edge in span.split(b"-")]

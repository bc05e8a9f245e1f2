"""Pins, leases and claims: byte-range locks on the pool's file, which the kernel drops when a process dies.

None of them is ever waited for. Each kind lives in a separate range of the lock space.
"""

import os
import struct
import sys

from potluck.machine.forks import Descriptor

if sys.platform != "win32":
    import fcntl

PINS = 0
LEASES = 1 << 60
CLAIMS = 1 << 61
OWNER = 1 << 62  # Held by the server for as long as it serves the pool.

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")


def claim_position(key: bytes) -> int:
    return CLAIMS + int.from_bytes(key[8:15], "little")


class Locks:
    """One process's locks on the pool's file."""

    def __init__(self, pool_fd: int) -> None:
        # Such locks belong to an open file, and a passed descriptor is the sender's open file. Opening it
        # again gives this process its own. It is never mapped, since a mapping would keep its locks alive.
        self._file = Descriptor(os.open(f"/proc/self/fd/{pool_fd}", os.O_RDWR | os.O_CLOEXEC))
        # Some sandboxes have no such locks. Fail here, or every claim would look taken.
        fcntl.fcntl(self._file.fd, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 1, 0))

    def share(self, start: int, length: int = 1) -> bool:
        return self._set(fcntl.F_RDLCK, start, length)

    def exclude(self, start: int, length: int = 1) -> bool:
        return self._set(fcntl.F_WRLCK, start, length)

    def unlock(self, start: int, length: int = 1) -> None:
        self._set(fcntl.F_UNLCK, start, length)

    def held(self, start: int, end: int) -> list[int]:
        """Return where other processes' locks begin within a range, in no order."""
        found, spans = [], [(start, end)]
        while spans:
            low, high = spans.pop()
            if low < high:
                query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, low, high - low, 0)
                kind, _, first, length, _ = _FLOCK.unpack(fcntl.fcntl(self._file.fd, _F_OFD_GETLK, query))
                if kind != fcntl.F_UNLCK:
                    found.append(first)
                    spans += [(low, first), (first + length if length else high, high)]
        return found

    def close(self) -> None:
        self._file.close()

    def _set(self, kind: int, start: int, length: int) -> bool:
        if self._file.fd < 0:
            return False
        try:
            fcntl.fcntl(self._file.fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except OSError:  # Someone else holds it, or the kernel has no room for another lock.
            return False
        return True

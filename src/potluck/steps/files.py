"""Recognising a file without reading all of it."""

import os
import stat
import time
from collections.abc import Callable

from potluck.machine.forks import Descriptor
from potluck.steps.store import content_key

# Some file systems keep times to two seconds, so a file changed more recently could change again unseen.
SETTLED_S = 3.0

_HEAD = 2048


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class SettledFile:
    """An open file whose status is old enough to stand for its content."""

    def __init__(self, fd: int, status: os.stat_result) -> None:
        self._fd = fd
        self._identity = _identity(status)
        self._head: bytes | None = None
        self.size = status.st_size

    @staticmethod
    def of(fd: int) -> "SettledFile | None":
        status = os.fstat(fd)
        settled = max(status.st_mtime, status.st_ctime) < time.time() - SETTLED_S
        # Files in /proc and /sys have no size, or no blocks, and change under unchanging times.
        real = stat.S_ISREG(status.st_mode) and status.st_size and status.st_blocks
        return SettledFile(fd, status) if settled and real else None

    @property
    def head(self) -> bytes:
        if self._head is None:
            self._head = os.pread(self._fd, _HEAD, 0)
        return self._head

    def name(self, purpose: str) -> bytes:
        """A key for a note about this file. Its first bytes count too, as mounts reuse device numbers."""
        return content_key(self.head, f"file {self._identity} {purpose}")

    def reader(self) -> Callable[[], bytes]:
        """Gives the content as it then is, even after the file's owner has closed or deleted it.

        The file is opened anew, because a duplicate would keep the owner's `flock`. Raises OSError.
        """
        kept, size = Descriptor(os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_CLOEXEC)), self.size
        return lambda: os.pread(kept.fd, size, 0) if kept.fd >= 0 else b""

    def read(self) -> bytes | None:
        """All of the content, or None if the file has changed."""
        content = os.pread(self._fd, self.size, 0)
        unchanged = len(content) == self.size and _identity(os.fstat(self._fd)) == self._identity
        return content if unchanged else None

"""The server's socket in the file system.

Once a home has been deleted and made again, the same path names another server's socket.
"""

import contextlib
import os


class SocketFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._identity = self._identify()

    def is_there(self) -> bool:
        return self._identity is not None and self._identify() == self._identity

    def remove(self) -> None:
        if self.is_there():
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _identify(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_dev, status.st_ino

"""What a video or a recording is decoded from, and whether that is still the content that its key stands for.

Unlike an image's file, it is not read into memory: a decoder may live long, and the file may be large.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any

import xxhash

from potluck.cache.files import File, stamp_of
from potluck.context.interruptions import raise_if_users
from potluck.decode.arrays import open_regular
from potluck.decode.media import HEAD

_LONGEST_HASHED = 32 << 20  # A longer file takes more time to hash than a clip of it takes to decode.


class Content:
    """A video or a recording that was given as bytes."""

    def __init__(self, content: bytes) -> None:
        self.given, self.head, self.size = content, content[:HEAD], len(content)

    def identity(self) -> bytes:
        return xxhash.xxh3_128_digest(self.given)

    def open(self, create: Callable[[Any], Any]) -> Any:
        return create(self.given)

    def close(self) -> None:
        """Do nothing, since no file is open."""

    def is_unchanged(self) -> bool:
        return True


class MediaFile:
    """A video or a recording in a file. It keeps the descriptor until the library has one of its own.

    Making one, and `identity`, raise `OSError` if the file is unreadable, or too long to be identified.
    """

    def __init__(self, path: str) -> None:
        is_url = ":" in path.partition("/")[0]  # To FFmpeg.
        if is_url or (fd := open_regular(path, whole=False)) is None:
            raise OSError("not a regular file")
        self.close = weakref.finalize(self, os.close, fd)
        self.given, self._fd, self._stamp, self._file = path, fd, stamp_of(os.fstat(fd)), File(fd)
        self.head, self.size, self._identity = os.pread(fd, HEAD, 0), self._file.size, b""
        self._is_hashed = not self._file.proof

    def identity(self) -> bytes:
        if self._is_hashed and self.size > _LONGEST_HASHED:
            raise OSError("the file is too long to hash")
        self._identity = self._file.identity()
        del self._file  # It may hold the content.
        return self._identity + os.fsencode(os.path.splitext(self.given)[1])  # FFmpeg's probe reads that.

    def open(self, create: Callable[[Any], Any]) -> Any:
        """Open the same file as at first, even if it has since been deleted, renamed or replaced."""
        opened = create(self.given) if self._is_at_path() or not self.close.alive else None
        if self.close.alive and not (opened and self._is_at_path()):
            opened = create(f"/proc/self/fd/{self._fd}")
        self.close()
        return opened

    def is_unchanged(self) -> bool:
        """Whether all that the library has read so far was the content that `identity` stands for."""
        try:
            if self._is_at_path():
                with open(self.given, "rb", buffering=0) as opened:
                    file = File(opened.fileno())
                    return self._identity == (file.digest() if self._is_hashed else file.proof)
        except OSError as error:
            raise_if_users(error)
        return False

    def _is_at_path(self) -> bool:
        try:
            return stamp_of(os.stat(self.given)) == self._stamp
        except OSError as error:
            raise_if_users(error)
            return False

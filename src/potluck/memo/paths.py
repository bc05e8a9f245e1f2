"""Keying a path by the current content of its file."""

import os
import stat

from potluck.ahead.opens import open_whole
from potluck.cache.files import File, stamp_of
from potluck.cache.values import Unshareable
from potluck.context.interruptions import raise_if_users
from potluck.context.store import Store

_LONGEST_PATH = 4096
_MOST_FILES = 64
_MOST_HASHED = 256 << 20  # Hashing a larger file would stall every worker.


class KeyedFiles:
    """The files that one key covers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.stamps: dict[str, tuple[int, ...]] = {}  # Their statuses, by absolute path.
        self.hashed_once = False  # Whether a file's hash is pooled, so that later keys will be quicker.

    def key(self, path: str | bytes, literal: bool = False) -> tuple[bytes, str] | None:
        """Return a file's identity, or None if the text is no path. In a `literal`, "." and "/" are none."""
        if len(path) > _LONGEST_PATH:
            return None
        if (status := _status(path)) is None:
            _check_not_a_stem(os.fsdecode(path))
            return None
        if stat.S_ISDIR(status.st_mode):
            if not os.fsdecode(path).strip("./" if literal else "/"):
                return None
            raise Unshareable("it is given or names a folder, whose files may change; pass the file's path")
        if not stat.S_ISREG(status.st_mode):
            raise Unshareable("it is given or names a device, a pipe or a socket")
        self.stamps[_absolute(path)] = stamp_of(status)
        if len(self.stamps) > _MOST_FILES:
            raise Unshareable(f"it reaches over {_MOST_FILES} files; pass only the path that it reads")
        try:
            return self._identity(path), "" if os.path.isabs(path) else os.getcwd()
        except OSError as error:
            raise_if_users(error)
            raise Unshareable("it is given or names a file that can't be read, or is changing") from None

    def covers(self, path: str | bytes | os.PathLike[str]) -> bool:
        """Whether the key covers this path. Not by inode: some file systems give many files one number."""
        name = _absolute(path)
        return name in self.stamps or any(os.path.realpath(known) == name for known in self.stamps)

    def _identity(self, path: str | bytes) -> bytes:
        fd = open_whole(path)
        try:
            file = File(fd)
            self.hashed_once |= file.proof is not None
            if file.size <= _MOST_HASHED:
                return file.pooled_digest(self._store)
        finally:
            os.close(fd)
        if file.proof is None:
            raise Unshareable("a file is too large to hash, and may change without its status showing it")
        return file.proof


def _absolute(path: str | bytes | os.PathLike[str]) -> str:
    return os.path.abspath(os.fsdecode(path))


def _status(path: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(path) if os.access(path, os.F_OK) else None  # Most strings fail, and raising is slow.
    except (OSError, ValueError):
        return None


def _check_not_a_stem(text: str) -> None:
    """Refuse a path's start, like "data/clip_". Code may complete it and open it in C, unseen by any hook."""
    if (folder := text.rpartition("/")[0]).strip("/") and os.path.isdir(folder):
        raise Unshareable("it is given or names a missing file, or only the start of a path")

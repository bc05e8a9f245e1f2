"""A path stands for its file as it is now."""

import os
import stat

import xxhash

from potluck.steps.files import SettledFile
from potluck.steps.store import Store
from potluck.steps.values import Unshareable

_LONGEST_PATH = 4096
_MOST_FILES = 64
_MOST_HASHED = 256 << 20  # A larger file is known by its status, as hashing it would stall every worker.
_CHUNK = 1 << 20


class Files:
    """The files that one key covers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.stamps: dict[tuple[int, int], tuple[int, ...]] = {}  # Size and times, by device and inode.

    def key(self, path: str | bytes, literal: bool = False) -> tuple[bytes, str] | None:
        """None for text that is not a path. In a `literal`, dots and slashes alone are just punctuation."""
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
        self.stamps[status.st_dev, status.st_ino] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if len(self.stamps) > _MOST_FILES:
            raise Unshareable(f"it reaches over {_MOST_FILES} files; pass only the path that it reads")
        try:
            return self._content_hash(path), "" if os.path.isabs(path) else os.getcwd()
        except OSError:
            raise Unshareable("it is given or names a file that can't be read") from None

    def covers(self, path: str | bytes) -> bool:
        status = _status(path)
        return status is not None and (status.st_dev, status.st_ino) in self.stamps

    def _content_hash(self, path: str | bytes) -> bytes:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            settled = SettledFile.of(fd)
            return _hash(fd) if settled is None else self._remembered(settled, fd)
        finally:
            os.close(fd)

    def _remembered(self, file: SettledFile, fd: int) -> bytes:
        name = file.name("content hash")
        if file.size > _MOST_HASHED:
            return name
        if held := self._store.find(name):
            try:
                return bytes(held.data)
            finally:
                held.release()
        digest = _hash(fd)
        if (after := SettledFile.of(fd)) is None or after.name("content hash") != name:
            raise Unshareable("a file changed while it was read")
        self._store.publish(name, memoryview(digest))
        return digest


def _status(path: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(path) if os.access(path, os.F_OK) else None  # Most strings fail, and raising is slow.
    except (OSError, ValueError):
        return None


def _check_not_a_stem(text: str) -> None:
    """Code may finish "data/clip_" into a path and hand it to a C library, where no hook sees it."""
    if (folder := text.rpartition("/")[0]).strip("/") and os.path.isdir(folder):
        raise Unshareable("it is given or names a missing file, or only the start of a path")


def _hash(fd: int) -> bytes:
    if os.fstat(fd).st_size > _MOST_HASHED:
        raise Unshareable("a large file has only just been written")
    digest = xxhash.xxh3_128()
    while chunk := os.read(fd, _CHUNK):
        digest.update(chunk)
    return digest.digest()

"""The identity of an open file: its status (`fstat`) where that proves its content, or else its hash.

A status proves the content only if every later write is sure to change it. That takes all of these:

- A local disk file system. On tmpfs a write through a mapping may never set the times; FUSE, network and
  overlay file systems report whatever their source tells them.
- A mount ID that the kernel never reuses. Device and inode numbers repeat from one mount to the next.
- Times older than `timeouts.file_settle_s`. They are coarse, so two writes may get the same ones.
- No dirty page. A write through a mapping sets the times only when it finds the page clean.
"""

import errno
import os
import stat
import time
from collections import deque

import xxhash

from potluck.cache.front import derived_key
from potluck.context.store import Store
from potluck.machine import fault_points, filesystems
from potluck.machine.timeouts import timeouts

_SMALLEST = 8 << 10  # Hashing a file of this size costs no more than examining its status.
_CHUNK = 4 << 20

_clean: deque[bytes] = deque(maxlen=256)  # Proofs of large files, whose dirty pages are slow to count.


class File:
    """An open regular file, whose descriptor the caller closes. Its position is never moved.

    Making one, and whatever reads it, raises `OSError` if the file is unreadable or is seen to change.
    """

    def __init__(self, fd: int) -> None:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file")
        self.fd, self._stamp, self.size = fd, stamp_of(status), status.st_size
        self._content: bytes | None = None
        self._digest: bytes | None = None
        self.proof = _proof(fd, status)  # The status as bytes, if it proves the content.

    def identity(self) -> bytes:
        """Return bytes that no other content has. Reads the file unless its status proves the content."""
        return self.proof or self.digest()

    def digest(self) -> bytes:
        """Return the hash of the content, which copies of the file have too. Always reads the file."""
        if self._digest is None:
            whole = self._content is not None or 0 < self.size <= _CHUNK
            self._digest = xxhash.xxh3_128_digest(self.read()) if whole else self._digest_in_chunks()
        return self._digest

    def pooled_digest(self, store: Store) -> bytes:
        """Return `digest()`. A file whose status proves its content is read only once for all jobs."""
        if self.proof is None:
            return self.digest()
        if (digest := store.read(key := derived_key(self.proof, "digest"))) is None:
            store.publish(key, digest := self.digest(), is_note=True)
        return digest

    def read(self) -> bytes:
        """Return the content. It is read once, and `digest`, before or after, is the hash of these bytes."""
        if self._content is None:
            content = os.pread(self.fd, self.size + 1, 0)  # A cached status may understate the size.
            as_hashed = self._digest is None or self._digest == xxhash.xxh3_128_digest(content)
            self._check_unchanged(as_hashed and len(content) == self.size)
            self._content = content
        return self._content

    def _digest_in_chunks(self) -> bytes:
        """Hash a large file, or one in /proc, whose size is given as 0."""
        digest, position = xxhash.xxh3_128(), 0
        while chunk := os.pread(self.fd, _CHUNK, position):
            digest.update(chunk)
            position += len(chunk)
        self._check_unchanged(self.size in (0, position))
        fault_points.reach("large file hashed")
        return digest.digest()

    def _check_unchanged(self, complete: bool) -> None:
        # Without a proof nothing rests on the status: keys are made from the bytes that were read.
        if not complete or (self.proof and stamp_of(os.fstat(self.fd)) != self._stamp):
            raise OSError(errno.ESTALE, "the file changed while it was read")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return the fields of a status that tell files, and most versions of one file, apart."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _proof(fd: int, status: os.stat_result) -> bytes | None:
    age_s = time.time() - max(status.st_mtime, status.st_ctime)
    if status.st_size <= _SMALLEST or age_s <= timeouts.file_settle_s:
        return None
    if (mount := filesystems.local_mount_id(fd)) is None:
        return None
    proof = b"status %d %d %d %d %d %d " % (mount, *stamp_of(status))
    large = status.st_size > _CHUNK
    if not (large and proof in _clean):
        if filesystems.has_dirty_pages(fd):
            return None
        if large:
            _clean.append(proof)
    return proof

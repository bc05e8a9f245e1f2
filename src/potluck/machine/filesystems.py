"""What Linux can say about the mount and the cached pages of an open file."""

import ctypes
import os
import struct
import sys

from potluck.machine.linux import libc

if sys.platform != "win32":
    import resource

_AT_FDCWD, _AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _AT_STATX_DONT_SYNC = -100, 0x1000, 0x2000, 0x4000
_STATX_BASIC_STATS = 0x7FF
_STATX_MNT_ID_UNIQUE = 0x4000  # Since Linux 6.8.
_STATX_ATTR_DAX = 0x200000
_STATX = struct.Struct("=I4xQ128xQ")  # The fields that were filled in, the attributes, and the mount's ID.
_SYS_CACHESTAT = 451
_WRITE_AND_WAIT = 7  # All three flags of `sync_file_range`.

# By their magic numbers. Each sets a file's times at any write to a clean page, or is read-only.
_LOCAL = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0xF2F52010: "f2fs",
    0x73717368: "squashfs",
    0xE0F5E1E2: "erofs",
}
_IN_MEMORY_OR_LAYERED = {0x01021994: "tmpfs", 0x858458F6: "ramfs", 0x794C7630: "overlay"}

_Buffer, _PageCounts = ctypes.c_char * 256, ctypes.c_uint64 * 5
_WHOLE_FILE = bytes(16)  # An offset and a length.
_is_local: dict[int, bool] = {}  # By the mount's ID.


def local_mount_id(fd: int) -> int | None:
    """Return a number that no other mount has until the next boot, for a file on a local disk.

    None for any other file, for one that is mapped without the page cache (DAX), and on older systems.
    """
    statx, flags = getattr(libc(), "statx", None), _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
    if statx is None or statx(fd, b"", flags, _STATX_MNT_ID_UNIQUE, buffer := _Buffer()):
        return None
    filled, attributes, mount = _STATX.unpack_from(buffer)
    if not filled & _STATX_MNT_ID_UNIQUE or attributes & _STATX_ATTR_DAX:
        return None
    if mount not in _is_local:
        _is_local[mount] = not libc().fstatfs(fd, buffer) and struct.unpack_from("L", buffer)[0] in _LOCAL
    return int(mount) if _is_local[mount] else None


def is_remote(path: str) -> bool:
    """Return whether a file is on neither a local disk nor in memory, as on NFS, Lustre or FUSE."""
    if libc().statfs(os.fsencode(path), buffer := _Buffer()):
        return False
    return struct.unpack_from("L", buffer)[0] not in _LOCAL | _IN_MEMORY_OR_LAYERED


def refresh_status(path: str) -> None:
    """Have Linux fetch a remote file's status anew. If it seems to be missing, fetch its folder's."""
    for name in (path, os.path.dirname(path)):
        if not libc().statx(
            _AT_FDCWD, os.fsencode(name), _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _Buffer()
        ):
            return


def blocks_read() -> int:
    """Return how many blocks this thread has had read from a disk."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def has_dirty_pages(fd: int) -> bool:
    """Return whether the page cache may hold changes to the file that have not been written back.

    Only those who could write to a file may count its pages. For others, the pages are written back now.
    """
    if not libc().syscall(_SYS_CACHESTAT, fd, _WHOLE_FILE, counts := _PageCounts(), 0):
        return bool(counts[1])
    return bool(libc().sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _WRITE_AND_WAIT))

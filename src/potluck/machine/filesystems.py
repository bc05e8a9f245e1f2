"""What Linux can say about the mount and the cached pages of an open file."""

import ctypes
import struct

from potluck.machine.linux import libc

_AT_EMPTY_PATH, _AT_STATX_DONT_SYNC = 0x1000, 0x4000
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


def has_dirty_pages(fd: int) -> bool:
    """Return whether the page cache may hold changes to the file that have not been written back.

    Only those who could write to a file may count its pages. For others, the pages are written back now.
    """
    if not libc().syscall(_SYS_CACHESTAT, fd, _WHOLE_FILE, counts := _PageCounts(), 0):
        return bool(counts[1])
    return bool(libc().sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _WRITE_AND_WAIT))

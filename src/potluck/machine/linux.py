"""Linux calls that the standard library lacks, or lacks in some builds of Python."""

import ctypes
import errno
import functools
import mmap
import os
import sys
import time
import weakref
from typing import Any

if sys.platform != "win32":
    import resource

HUGE_PAGE = 2 << 20

_PROT_NONE, _PROT_READ, _PROT_WRITE = 0, 1, 2
_MAP_SHARED, _MAP_PRIVATE, _MAP_FIXED, _MAP_ANONYMOUS = 0x01, 0x02, 0x10, 0x20
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_REMOVE, _MADV_DONTDUMP, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 9, 16, 23, 25
_MFD_CLOEXEC = 1
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_SYS_PIDFD_OPEN = 434
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _SIGKILL = 1, 36, 9

# Making a huge page takes about a millisecond. Far longer means that the kernel had to compact memory.
_SLOW_HUGE_PAGE_S = 0.02
_SMALL_PAGES_S = 0.0015  # For as much memory, until it has been measured.
_HUGE_PAGE_WORTH = 1.5  # It is also cheaper to read and to free.
_HUGE_PAGE_STRIKES = 8
_DISCARD_TRIES, _DISCARD_PAUSE_S = 20, 0.001
_strikes = 0


@functools.cache
def libc() -> ctypes.CDLL:
    """Return the C library, with the signatures of the calls that take addresses or offsets."""
    library = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    library.munmap.argtypes = span
    library.madvise.argtypes = [*span, ctypes.c_int]
    library.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    return library


def _last_error(call: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"{call}: {os.strerror(code)}")


@functools.cache
def unsupported() -> str | None:
    """Return why this system can't run Potluck's workers, or None if it can."""
    if sys.platform != "linux":
        return f"it needs Linux, and this is {sys.platform}"
    if not hasattr(libc(), "memfd_create"):
        return "the C library has no memfd_create"
    try:
        os.close(anonymous_file("potluck-probe", 0))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # Those pass.
            return f"the kernel or a sandbox refuses shared memory ({error.strerror})"
    return None


def anonymous_file(name: str, size: int) -> int:
    """Create a sparse file in memory, which goes with its last descriptor and mapping. Not in /dev/shm."""
    fd: int = libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error("memfd_create")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def largest_file() -> int:
    """Return the size that `ulimit -f` allows a file, anonymous ones included."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def has_address_limit() -> bool:
    """Return whether `ulimit -v` is set. Under it even untouched mappings take room from the user's code."""
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def discard(fd: int, start: int, end: int) -> None:
    """Free a range's memory. From then on it reads as zeros, in every mapping."""
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    if start < end and libc().fallocate(fd, mode, start, end - start):
        raise _last_error("fallocate")


def is_paused(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(512).rpartition(b")")[2].startswith(b" T")
    except OSError:  # It has gone, or is in another container.
        return False


def process_descriptor(pid: int) -> int | None:
    """Return a descriptor that turns readable when the process ends, or None if the kernel gives none."""
    fd: int = libc().syscall(_SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None


def die_with_parent() -> None:
    """Have the kernel kill this process when the *thread* that started it ends."""
    libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))


def adopt_orphans() -> None:
    """Make this process, and not the system's first, the parent of any descendant that loses its own."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's samples to the kernel and faulting them in again."""
    if (mallopt := getattr(libc(), "mallopt", None)) and not has_address_limit():
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def return_freed_memory() -> None:
    """Have glibc give the kernel what `keep_freed_memory` has made it keep."""
    if malloc_trim := getattr(libc(), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))


def bytes_at(address: int, size: int) -> memoryview:
    """Return a writable view of memory that the caller keeps alive."""
    return memoryview(_array_type(size.bit_length()).from_address(address)).cast("B")[:size]


@functools.cache
def _array_type(bits: int) -> Any:
    """Return a ctypes array of 2**bits bytes. A class for each size would cost as much as copying a photo."""
    return ctypes.c_ubyte * (1 << bits)


class Mapping:
    """The start of a file, mapped shared. It is unmapped when this object and every slice of `view` are gone.

    Unlike `mmap.mmap` it holds no descriptor, and it is aligned so that huge pages can back it.
    """

    def __init__(self, fd: int, size: int, *, writable: bool) -> None:
        reserved = size + HUGE_PAGE
        base = libc().mmap(None, reserved, _PROT_NONE, _MAP_PRIVATE | _MAP_ANONYMOUS, -1, 0)
        if base == _MAP_FAILED:
            raise _last_error("mmap")
        self.address: int = base + -base % HUGE_PAGE
        protection = _PROT_READ | (_PROT_WRITE if writable else 0)
        if libc().mmap(self.address, size, protection, _MAP_SHARED | _MAP_FIXED, fd, 0) == _MAP_FAILED:
            error = _last_error("mmap")
            libc().munmap(base, reserved)
            raise error
        libc().madvise(self.address, size, _MADV_DONTDUMP)
        view = bytes_at(self.address, size)
        weakref.finalize(view.obj, libc().munmap, base, reserved).atexit = False
        self.view = view if writable else view.toreadonly()

    def populate(self, fd: int, size: int) -> None:
        """Fault in the start of a new, writable file at once, in pages of whichever size is cheaper.

        Huge ones usually are. But a virtual machine may hand large free blocks back to its host, and getting
        those again costs four times as much as using the small ones that it has kept.
        """
        huge_s, small_s = [0.0, 0.0], _SMALL_PAGES_S
        for offset in range(0, size - HUGE_PAGE + 1, HUGE_PAGE):
            began = time.thread_time()
            if huge := min(huge_s) <= _HUGE_PAGE_WORTH * small_s:
                self.use_huge_page(fd, offset)
            self._fault_in(offset, offset + HUGE_PAGE)
            spent_s = time.thread_time() - began
            huge_s, small_s = ([huge_s[1], spent_s], small_s) if huge else (huge_s, spent_s)
        self._fault_in(size - size % HUGE_PAGE, size)

    def merge_pages(self, size: int) -> None:
        """Make huge pages of the small ones at the start, keeping their content. Best effort."""
        if _strikes < _HUGE_PAGE_STRIKES and size >= HUGE_PAGE:
            libc().madvise(self.address, size - size % HUGE_PAGE, _MADV_COLLAPSE)

    def discard(self, start: int, end: int) -> None:
        """Free the pages that lie wholly within a range, in every process. Best effort.

        To free part of a huge page the kernel must split it, which fails silently while another process is
        unmapping that page. So the call is repeated for as long as pages stay.
        """
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        for _ in range(_DISCARD_TRIES if start < end else 0):
            if libc().madvise(self.address + start, end - start, _MADV_REMOVE):
                return
            if not self._has_pages(start, end):
                return
            time.sleep(_DISCARD_PAUSE_S)

    def _has_pages(self, start: int, end: int) -> bool:
        resident = ctypes.create_string_buffer((end - start) // mmap.PAGESIZE)
        failed = libc().mincore(ctypes.c_void_p(self.address + start), ctypes.c_size_t(end - start), resident)
        return not failed and b"\1" in resident.raw

    def _fault_in(self, start: int, end: int) -> None:
        libc().madvise(self.address + start, end - start, _MADV_POPULATE_WRITE)

    def use_huge_page(self, fd: int, offset: int) -> bool:
        """Try to back the huge page at `offset` with one page. The caller owns it, and its content is lost.

        That halves the cost of first writing it and removes the faults of every process that reads it.
        """
        global _strikes
        if _strikes >= _HUGE_PAGE_STRIKES:
            return False
        os.pwrite(fd, b"\0", offset)  # The kernel won't collapse a range with no page in it.
        began = time.thread_time()
        failed = libc().madvise(self.address + offset, HUGE_PAGE, _MADV_COLLAPSE)
        _strikes = _strikes + 1 if failed or time.thread_time() - began > _SLOW_HUGE_PAGE_S else 0
        return not failed

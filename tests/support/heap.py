"""The tests fork thousands of times, and most of a fork's time goes on the page tables of torch's imports."""

import ctypes
import time

_HUGE = 2 << 20
_MADV_COLLAPSE = 25
_EVERY_S = 20  # Writes between a fork and the child's end split the pages again.
_due = 0.0


def make_forks_cheap():
    """Moves the heap to huge pages. Where Linux can't, nothing happens."""
    global _due
    if time.monotonic() < _due:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with open("/proc/self/smaps") as file:
        lines = [line.split() for line in file if not line[0].isupper() or line.startswith("Rss")]
    for (addresses, access, _, _, _, *name), (_, kib, _) in zip(lines[::2], lines[1::2], strict=True):
        start, end = (int(address, 16) for address in addresses.split("-"))
        if access == "rw-p" and name in ([], ["[heap]"]) and int(kib) << 11 > end - start:
            for page in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                madvise(page, _HUGE, _MADV_COLLAPSE)
    _due = time.monotonic() + _EVERY_S

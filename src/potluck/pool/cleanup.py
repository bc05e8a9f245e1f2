"""Giving a pool's memory back once its server has gone, though idle or stopped processes still map it."""

import contextlib
import os
import time

from potluck.machine.linux import discard
from potluck.pool.layout import RECORD_HEAD, Layout, record_size, round_up
from potluck.pool.locks import OWNER, PINS, Locks

_RETRY_S = 0.002
_PIECE = 32 << 20  # Whoever still writes to the pool waits while one is freed.


def is_orphaned(pool_fd: int, timeout_s: float = 0) -> bool:
    """Return whether the pool's server has gone, waiting this long for that. No server ever takes it over."""
    with contextlib.suppress(OSError), contextlib.closing(Locks(pool_fd)) as locks:
        deadline = time.monotonic() + timeout_s
        while not locks.share(OWNER):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_S)
        return True
    return False


def clear(pool_fd: int, layout: Layout) -> None:
    """Free all but the pinned values of a pool with no server. Any number of processes may do so at once.

    With no server, no generation is ever set again, so nothing that a writer adds later can be found.
    """
    with contextlib.suppress(OSError), contextlib.closing(Locks(pool_fd)) as locks:
        _free(pool_fd, 0, layout.segments)  # The generations go first, as when a segment is recycled.
        free_from = layout.segments
        for offset in sorted(position - PINS for position in locks.held(PINS, PINS + layout.size)):
            _free(pool_fd, free_from, offset)
            _, _, size = RECORD_HEAD.unpack(os.pread(pool_fd, RECORD_HEAD.size, offset))
            free_from = max(free_from, offset + record_size(size))
        _free(pool_fd, free_from, layout.size)


def _free(pool_fd: int, start: int, end: int) -> None:
    while start < end:
        cut = min(round_up(start + 1, _PIECE), end)
        discard(pool_fd, start, cut)
        start = cut

"""Giving a pool's memory back once its server has gone, though idle or stopped processes still map it."""

import contextlib
import os
import time

from potluck.machine.linux import discard
from potluck.pool.layout import RECORD_HEAD, Layout, record_size
from potluck.pool.locks import OWNER, PINS, Locks

_RETRY_S = 0.002


def clear_if_orphaned(pool_fd: int, layout: Layout, patience_s: float = 0) -> None:
    """Free all but the pinned values. Any number of processes may do so at once.

    With no server, no generation is ever set again, so nothing that a writer adds later can be found.
    """
    with contextlib.suppress(OSError), contextlib.closing(Locks(pool_fd)) as locks:
        deadline = time.monotonic() + patience_s
        while not locks.share(OWNER):
            if time.monotonic() >= deadline:
                return
            time.sleep(_RETRY_S)
        discard(pool_fd, 0, layout.segments)  # The generations go first, as when a segment is recycled.
        free_from = layout.segments
        for offset in sorted(position - PINS for position in locks.held(PINS, PINS + layout.size)):
            discard(pool_fd, free_from, offset)
            _, _, size = RECORD_HEAD.unpack(os.pread(pool_fd, RECORD_HEAD.size, offset))
            free_from = max(free_from, offset + record_size(size))
        discard(pool_fd, free_from, layout.size)

"""Bringing some bytes from every rank to rank 0, without a collective call.

A checkpoint may be written by one rank alone, as after an exception, and a collective call would then hang.
"""

import time
from typing import Any

import torch.distributed as dist

from potluck.loader.config.requirements import process_group
from potluck.machine.timeouts import timeouts

_CHUNK = 1 << 20  # The store refuses messages of over 8 MB.


def gather_on_first(content: bytes, moment: str, rank: int, ranks: int) -> list[bytes | None]:
    """Return each rank's content, or None for a rank that didn't call this with the same `moment`.

    Ranks other than 0 don't wait, and get only their own. Each has one key in the process group's store,
    so content that rank 0 never fetches does not pile up.
    """
    contents = [content if other == rank else None for other in range(ranks)]
    if ranks == 1 or process_group() is None:
        return contents
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore("potluck", c10d._get_default_store())
    if rank:
        store.set(f"{rank} moment", "none")
        for start in range(0, len(content), _CHUNK):
            (store.append if start else store.set)(str(rank), content[start : start + _CHUNK])
        store.set(f"{rank} moment", moment)
        return contents
    deadline = time.monotonic() + timeouts.other_ranks_s
    for other in range(1, ranks):
        while (found := _fetch(store, other, moment)) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        contents[other] = found
    return contents


def _fetch(store: Any, rank: int, moment: str) -> bytes | None:
    """Take a rank's content, once only. No key is ever deleted, since `get` waits for a missing one."""
    if not store.check([key := f"{rank} moment"]) or store.get(key) != moment.encode():
        return None
    content: bytes = store.get(str(rank))
    is_whole = store.compare_set(key, moment, "fetched") == b"fetched"  # Else the rank is writing again.
    return content if is_whole else None

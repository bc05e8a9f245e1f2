"""Bringing some bytes from every rank to rank 0, without a collective call.

A checkpoint may be written by one rank alone, as after an exception, and a collective call would then hang.
"""

import contextlib
import datetime
from typing import Any

import torch.distributed as dist

_PATIENCE = datetime.timedelta(seconds=10)
_CHUNK = 1 << 20  # The store refuses messages of over 8 MB.


def gather_on_first(content: bytes, moment: str, rank: int, ranks: int) -> list[bytes | None]:
    """Each rank's content, or None for those that didn't call this with the same `moment` in time.

    Ranks other than 0 don't wait, and get only their own.
    """
    contents = [content if other == rank else None for other in range(ranks)]
    if ranks == 1 or not (dist.is_available() and dist.is_initialized()):
        return contents
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"potluck {moment}", c10d._get_default_store())
    if rank:
        store.delete_key(str(rank))
        for start in range(0, len(content), _CHUNK):
            store.append(str(rank), content[start : start + _CHUNK])
        store.set(f"{rank} sent", "")
        return contents
    with contextlib.suppress(RuntimeError):  # It has timed out.
        store.wait([f"{other} sent" for other in range(1, ranks)], _PATIENCE)
        for other in range(1, ranks):
            contents[other] = store.get(str(other))
            store.delete_key(str(other))
            store.delete_key(f"{other} sent")
    return contents

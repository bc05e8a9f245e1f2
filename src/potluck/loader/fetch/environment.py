"""The parts of a fetcher's surroundings that can be replaced, as tests do to run without a server."""

from collections.abc import Callable
from dataclasses import dataclass

from potluck.client.store import PoolStore, Ticket
from potluck.context.profiler import ChainProfiler


def _open_pool(ticket: Ticket | None) -> PoolStore | None:
    return PoolStore(ticket) if ticket else None


@dataclass(slots=True)
class FetchEnvironment:
    """How a fetcher opens its store and makes each epoch's profiler."""

    open_store: Callable[[Ticket | None], PoolStore | None] = _open_pool
    new_profiler: Callable[[], ChainProfiler] = ChainProfiler


environment = FetchEnvironment()

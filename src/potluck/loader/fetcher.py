"""Turning indices into a batch by running the user's dataset, with the seams switched on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from potluck.client.store import PoolStore, Ticket
from potluck.loader.stacking import Stacker
from potluck.seams import collate, patches
from potluck.seams.datasets import sealed_chains
from potluck.seams.fetch import Fetch
from potluck.steps.tally import Tally


@dataclass(frozen=True)
class Recipe:
    is_stream: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    ranks: tuple[int, int]  # How many there are, and which one this is.


class Cancelled(BaseException):
    """Nobody wants the batch any more."""


class Fetcher:
    def __init__(self, dataset: Any, recipe: Recipe, stacker: Stacker | None = None) -> None:
        self._dataset = dataset
        self._recipe = recipe
        self._stacker = stacker
        self._ticket: Ticket | None = None
        self._store: PoolStore | None = None
        self.cancelled = False  # Set from another thread; takes effect between two samples.

    def use_pool(self, ticket: Ticket | None) -> None:
        if ticket != self._ticket:
            if self._store is not None:
                self._store.close()
            self._ticket, self._store = ticket, PoolStore(ticket) if ticket else None

    def start_epoch(self) -> None:
        if self._recipe.is_stream:
            self._stream, self._stream_ended = iter(self._dataset), False

    def fetch(self, indices: Any, tally: Tally) -> tuple[Any, int]:
        """The batch, and how many samples are in it. Raises StopIteration at the end of a stream."""
        patches.install()
        fetch = Fetch(self._store, tally)
        decoded, reused = tally.decoded, tally.reused
        try:
            with fetch:
                if self._recipe.batched and type(indices) is list:
                    self._prepare(fetch, len(indices))
                samples = self._from_stream(indices) if self._recipe.is_stream else self._from_map(indices)
                count = _count(samples, indices) if self._recipe.batched else 1
                return self._recipe.collate_fn(samples), count
        finally:
            if self._stacker:
                self._stacker.expect(0)
            if self._store:
                self._store.report(tally.decoded - decoded, tally.reused - reused)

    def _prepare(self, fetch: Fetch, size: int) -> None:
        if not (chains := sealed_chains(self._dataset)) or not collate.is_default(self._recipe.collate_fn):
            return
        fetch.sealed_chains = chains
        if self._stacker:
            self._stacker.expect(size)
            fetch.outlet = self._stacker.next_row

    def _from_map(self, indices: Any) -> Any:
        dataset = self._dataset
        if not self._recipe.batched:
            return dataset[indices]
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        samples = []
        for index in indices:
            if self.cancelled:
                raise Cancelled
            samples.append(dataset[index])
        return samples

    def _from_stream(self, places: Iterable[None]) -> Any:
        if self._stream_ended:
            raise StopIteration
        if not self._recipe.batched:
            return next(self._stream)
        samples = []
        try:
            for _ in places:
                if self.cancelled:
                    raise Cancelled
                samples.append(next(self._stream))
        except StopIteration:
            self._stream_ended = True
            if not samples or self._recipe.drop_last:
                raise StopIteration from None
        return samples


def _count(samples: Any, indices: Any) -> int:
    """`__getitems__` may return anything, and a batch sampler may yield any iterable."""
    if type(samples) is list and (type(indices) is not list or not indices or indices[0] is None):
        return len(samples)
    try:
        return len(indices)
    except TypeError:
        return 1

"""Turning indices into a batch by running the user's dataset, with the seams switched on."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from potluck.client.store import PoolStore, Ticket
from potluck.loader.seeding import Seeds, seed_all, seed_torch
from potluck.loader.stacking import Stacker
from potluck.protocol.messages import Report
from potluck.seams import collate, patches
from potluck.seams.datasets import opens_plainly, sealed_chains
from potluck.seams.fetch import Fetch
from potluck.steps.surveyor import Surveyor
from potluck.steps.tally import Tally

_SURVEY_S = 0.5
_MOST_SIGHTINGS = 256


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
        self._surveyor, self._survey_at = Surveyor(), 0.0
        if self._recipe.is_stream:
            self._stream, self._stream_ended = iter(self._dataset), False

    def fetch(self, indices: Any, seeds: Seeds | None, tally: Tally) -> tuple[Any, int]:
        """The batch, and how many samples are in it. Raises StopIteration at the end of a stream."""
        patches.install()
        fetch = Fetch(self._store, tally, self._surveyor)
        # Another thread's draws could come between a generator's state and the steps that it stands for.
        alone = threading.active_count() <= (2 if self._stacker else 1)
        fetch.shares_draws = alone or bool(seeds and seeds.common)
        if self._store:
            self._store.refresh()
        try:
            with fetch:
                if self._recipe.batched and type(indices) is list:
                    self._prepare(fetch, len(indices))
                samples = (
                    self._from_stream(indices)
                    if self._recipe.is_stream
                    else self._from_map(indices, seeds, fetch)
                )
                count = _count(samples, indices) if self._recipe.batched else 1
                if seeds:
                    seed_all(seeds.batch ^ 1)
                return self._recipe.collate_fn(samples), count
        finally:
            if self._stacker:
                self._stacker.expect(0)
            self._report(fetch)

    def _report(self, fetch: Fetch) -> None:
        store, tally = self._store, fetch.tally
        if self._surveyor.changed:
            self._surveyor.changed = False
            tally.chains = self._surveyor.notes(store.plan if store else None)
            if time.monotonic() >= self._survey_at:
                self._survey_at = time.monotonic() + _SURVEY_S
                fetch.send_survey(wait=False)
        if store and (tally.decoded or tally.reused):
            store.report(
                Report(0, tally.decoded, tally.reused, dict(tally.hits), tally.sightings[:_MOST_SIGHTINGS])
            )

    def _prepare(self, fetch: Fetch, size: int) -> None:
        if not (chains := sealed_chains(self._dataset, fetch)) or not collate.is_default(
            self._recipe.collate_fn
        ):
            return
        fetch.sealed_chains, fetch.skips_headers = chains, self._store is not None and opens_plainly()
        if self._stacker:
            self._stacker.expect(size)
            fetch.outlet = self._stacker.next_row

    def _from_map(self, indices: Any, seeds: Seeds | None, fetch: Fetch) -> Any:
        dataset = self._dataset
        if not self._recipe.batched:
            return self._each(dataset, [indices], seeds, fetch)[0]
        while seeds and _is_plain_subset(dataset):  # Its `__getitems__` is only a loop.
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if getattr(dataset, "__getitems__", None):
            if seeds:
                seed_all(seeds.batch)
            return dataset.__getitems__(indices)
        return self._each(dataset, indices, seeds, fetch)

    def _each(self, dataset: Any, indices: Iterable[Any], seeds: Seeds | None, fetch: Fetch) -> list[Any]:
        fetch.reseeds = seeds is not None
        seed = seed_torch if fetch.sealed_chains else seed_all  # Such chains draw from nothing else.
        samples = []
        for place, index in enumerate(indices):
            if self.cancelled:
                raise Cancelled
            if seeds:
                seed(seeds.samples[place])
                fetch.sample = seeds.witnesses.get(place)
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


def _is_plain_subset(dataset: Any) -> bool:
    own = getattr(dataset, "__getitems__", None)
    return isinstance(dataset, Subset) and getattr(own, "__func__", None) is Subset.__getitems__


def _count(samples: Any, indices: Any) -> int:
    """`__getitems__` may return anything, and a batch sampler may yield any iterable."""
    if type(samples) is list and (type(indices) is not list or not indices or indices[0] is None):
        return len(samples)
    try:
        return len(indices)
    except TypeError:
        return 1

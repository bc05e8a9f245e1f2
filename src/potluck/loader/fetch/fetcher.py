"""Turning indices into a batch by running the user's dataset, with the seams switched on."""

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from potluck.client.store import PoolStore, Ticket
from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch
from potluck.loader.batches.stacking import Stacker
from potluck.loader.epoch.failures import Skips, shown
from potluck.loader.epoch.replacements import Replacements
from potluck.loader.epoch.seeding import Seeds, seed_all, seed_torch
from potluck.loader.fetch import gather
from potluck.loader.fetch.environment import environment
from potluck.loader.fetch.skipping import SampleSkipper, item_at
from potluck.loader.fetch.timing import BatchTimer
from potluck.loader.state.checkpoints import CheckpointTracker, WorkerCheckpoint
from potluck.loader.state.generators import capture, restore
from potluck.loader.state.loaded_states import NOTHING, LoadedState
from potluck.loader.state.own_states import is_stateful
from potluck.patches import registry
from potluck.pipeline.sealing import opens_jpeg_plainly, seal
from potluck.pipeline.state import PipelineState
from potluck.pipeline.subsets import unwrapped, within
from potluck.protocol.messages import Report

WHOLE = -1  # The place of a task that is in none of its samples, as while it collates.

_SURVEY_S = 0.5
_MOST_SIGHTINGS = 256


@dataclass(frozen=True)
class FetchOptions:
    is_stream: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    ranks: tuple[int, int]  # How many there are, and which one this is.
    skips: bool = False
    collates: bool = True


class Cancelled(BaseException):
    """Nobody wants the batch any more."""


class Fetcher:
    def __init__(self, dataset: Any, recipe: FetchOptions, stacker: Stacker | None = None) -> None:
        self._dataset = dataset
        self._recipe = recipe
        self._stacker = stacker
        self._ticket: Ticket | None = None
        self._store: PoolStore | None = None
        self.cancelled = False  # Set from another thread; takes effect between two samples.
        self.history = DecodeHistory()
        self.place: Any = [WHOLE]  # Of the sample in hand. A worker puts its slate's word here.
        self.trail = CheckpointTracker(dataset, recipe.is_stream)
        self.loaded: LoadedState | None = None  # The stream's, if it was resumed.
        self.rescue: SampleSkipper | None = None  # The last batch's, if a sample raised.
        self.premade: dict[int, Any] = {}  # Samples of the next batch that need no loading, by position.
        self._may_be_spent = self._may_refuse = False
        self._refusal: str | None = None
        self.clock = BatchTimer(owns_process=stacker is not None)
        self._gathers = recipe.batched and recipe.collates and gather.applies_to(dataset)

    @property
    def note(self) -> str | None:
        return self.rescue.note if self.rescue else None

    @property
    def skips(self) -> Skips | None:
        return self.rescue.skips if self.rescue else None

    def use_pool(self, ticket: Ticket | None) -> None:
        if ticket != self._ticket or self._store is None:
            if self._store is not None:
                self._store.close()
            self._ticket, self._store = ticket, environment.open_store(ticket)

    def sweep(self) -> None:
        if store := self._store:
            store.sweep()

    def start_epoch(self) -> None:
        self._profiler, self._survey_at = environment.new_profiler(), 0.0
        self.history.start_epoch()
        if self._recipe.is_stream:
            opening = (capture(),)
            self._open_stream()
            self.trail.begin(self._stream, opening)

    def _open_stream(self) -> None:
        if self.loaded:
            self.loaded.begin_pass()
        self._stream, self._position, self._is_unread = iter(self._dataset), 0, True
        self.trail.follow(self._stream)

    def resume(self, mark: WorkerCheckpoint | None) -> None:
        """Start the first epoch, from the mark if there is one."""
        mark = mark or WorkerCheckpoint()
        try:
            self._resume(mark)
        except Exception as error:
            if not (mark.is_optional and mark.own):
                raise
            self._note_refusal(error)
            self.start_epoch()

    def _note_refusal(self, error: Exception) -> None:
        self._refusal = (
            f"the dataset starts from its beginning, as with torch's loader, because it refuses its saved "
            f"state ({type(error).__name__}: {error})."
        )

    def _resume(self, mark: WorkerCheckpoint) -> None:
        own = pickle.loads(mark.own) if mark.own else {}
        if self.trail.dataset is None:
            own.pop("dataset", None)
        if "dataset" in own and self._recipe.is_stream:
            self.loaded = LoadedState(self._dataset, own["dataset"], mark.fetches > 0, self.loaded)
            self._may_be_spent, self._may_refuse = not mark.fetches, mark.is_optional
        elif "dataset" in own:
            self._dataset.load_state_dict(own["dataset"])
        if mark.opening or mark.fetches:
            self._resume_stream(mark, own)
            mark.restore_generators()
        else:
            mark.restore_generators()
            self.start_epoch()

    def _resume_stream(self, mark: WorkerCheckpoint, own: dict[str, Any]) -> None:
        """Go to the stream's own state, or else to its beginning, and read on from there to the mark."""
        for generators in mark.opening[:1]:
            restore(generators)
        self.start_epoch()
        if "stream" in own and is_stateful(self._stream):
            self._stream.load_state_dict(own["stream"])
        if own:
            self.trail.resume(mark)
            self._position = self.trail.fetches * mark.width
        for generators in filter(None, [mark.at_own] if own else mark.opening[1:]):
            restore(generators)
        for _ in range(mark.fetches - self.trail.fetches):
            with contextlib.suppress(Exception):  # It was raised in its time.
                self.fetch([None] * mark.width, None, None, Counters())

    def fetch(
        self, indices: Any, seeds: Seeds | None, spares: Replacements | None, counters: Counters
    ) -> tuple[Any, int]:
        """The batch, and how many samples are in it. Raises StopIteration at the end of a stream."""
        self.rescue, self._spares = None, spares
        if self._gathers and (batch := self._gather(indices)) is not None:
            counters.fused += len(indices)
            return batch, len(indices)
        registry.install()
        fetch = self._new_fetch(indices, seeds, counters)
        try:
            with fetch:
                samples = (
                    self._from_stream(indices, fetch)
                    if self._recipe.is_stream
                    else self._from_map(indices, seeds, fetch)
                )
                count = _count(samples, indices) if self._recipe.batched else 1
                if seeds:
                    seed_all(seeds.batch ^ 1)
                return self._recipe.collate_fn(samples) if self._recipe.collates else samples, count
        finally:
            if self._stacker:
                self._stacker.expect(0)
            if self.rescue:
                self.rescue.close()
            self._report(fetch)

    def _new_fetch(self, indices: Any, seeds: Seeds | None, counters: Counters) -> Fetch:
        is_list = self._recipe.batched and type(indices) is list
        state = PipelineState(len(indices) if is_list else 0)
        sealed = is_list and seal(self._dataset, self._recipe.collate_fn, state)
        # Another thread's draws could come between a generator's state and the steps that it stands for.
        alone = environment.count_threads() <= (2 if self._stacker else 1)
        fetch = Fetch(
            self._store,
            counters,
            self._profiler,
            self.history,
            shares_draws=alone or bool(seeds and seeds.common),
            skips_headers=sealed and self._store is not None and opens_jpeg_plainly(),
            reseeds=sealed and seeds is not None and not hasattr(unwrapped(self._dataset)[1], "__getitems__"),
        )
        fetch.layers[PipelineState] = state
        if self._store:
            self._store.refresh()
        if sealed and self._stacker and not self.premade:
            self._stacker.expect(len(indices))
            state.slot = self._stacker.next_row
        return fetch

    def _gather(self, indices: Any) -> Any:
        if self.cancelled:
            raise Cancelled
        allocate = self._stacker.allocate if self._stacker else None
        return gather.batch_of(self._dataset, indices, self._recipe.collate_fn, allocate)

    def _report(self, fetch: Fetch) -> None:
        store, counters = self._store, fetch.counters
        if self._refusal:
            counters.warn(self._refusal)
            self._refusal = None
        if self._profiler.changed:
            self._profiler.changed = False
            counters.chains = self._profiler.notes(store.plan if store else None)
            if time.monotonic() >= self._survey_at:
                self._survey_at = time.monotonic() + _SURVEY_S
                fetch.send_profile(wait=False)
        if store and (counters.decoded or counters.reused):
            store.report(
                Report(
                    0,
                    counters.decoded,
                    counters.reused,
                    dict(counters.hits),
                    counters.sightings[:_MOST_SIGHTINGS],
                )
            )

    def _from_map(self, indices: Any, seeds: Seeds | None, fetch: Fetch) -> Any:
        if WHOLE in self.premade:
            return self.premade[WHOLE]
        if not self._recipe.batched:
            return self._each([], self._dataset, [indices], seeds, fetch)[0]
        subsets, dataset = unwrapped(self._dataset)
        if getattr(dataset, "__getitems__", None):
            return self._together(subsets, dataset, indices, seeds, fetch)
        return self._each(subsets, dataset, indices, seeds, fetch)

    def _each(
        self, subsets: list[Any], dataset: Any, indices: Any, seeds: Seeds | None, fetch: Fetch
    ) -> list[Any]:
        seed = seed_torch if fetch.layers[PipelineState].draws_only_from_torch else seed_all

        def load_instead(place: int, index: Any, attempt: int) -> Any:
            self._begin_another(fetch)
            if seeds:
                seed(seeds.samples[place] ^ attempt << 1)
            return dataset[within(subsets, index)]

        samples, at, premade = [], self.place, self.premade
        for place, index in enumerate(self.clock.each(indices, fetch)):
            at[0] = place
            if self.cancelled:
                raise Cancelled
            if seeds:
                if place in premade:
                    samples.append(premade[place])
                    continue
                seed(seeds.samples[place])
                fetch.sample = seeds.witnesses.get(place)
            fetch.last_file = None
            try:
                samples.append(dataset[within(subsets, index) if subsets else index])
            except Exception as error:
                rescue = self._blame(f"index {shown(index)}", error, fetch)
                if self._spares is None:
                    raise
                load = functools.partial(load_instead, place)
                samples.append(rescue.replace(error, place, list(indices), load)[1])
        at[0] = WHOLE
        return samples

    def _together(
        self, subsets: list[Any], dataset: Any, indices: Any, seeds: Seeds | None, fetch: Fetch
    ) -> Any:
        """`__getitems__` may return anything, so it is asked for a whole batch again once that is mended."""

        def load(some: Any) -> Any:
            self._begin_another(fetch)
            if seeds:
                seed_all(seeds.batch)
            try:
                return dataset.__getitems__([within(subsets, index) for index in some] if subsets else some)
            except Exception as error:
                self._blame(f"one of the indices {shown(some)}", error, fetch)
                raise

        try:
            return load(indices)
        except Exception:
            if self._spares is None or self.rescue is None:
                raise
            rescue, batch, mended = self.rescue, list(indices), list(indices)
        for place, index in enumerate(batch):
            try:
                load([index])
            except Exception as error:
                mended[place] = rescue.replace(error, place, batch, lambda other, _: load([other]))[0]
        rescue.note = None
        return load(mended)

    def _begin_another(self, fetch: Fetch) -> None:
        if self.cancelled:
            raise Cancelled
        fetch.last_file = fetch.sample = None

    def _blame(self, sample: str, error: Exception, fetch: Fetch) -> SampleSkipper:
        self.rescue = self.rescue or SampleSkipper(fetch, self._spares)
        self.rescue.blame(sample, error)
        return self.rescue

    def _from_stream(self, places: Any, fetch: Fetch) -> Any:
        trail = self.trail
        trail.note_fetch(len(places) if self._recipe.batched else 1)
        if trail.ended:
            raise StopIteration
        if not self._recipe.batched:
            return self._next_item(fetch)
        samples = []
        try:
            for _ in self.clock.each(places, fetch):
                if self.cancelled:
                    raise Cancelled
                samples.append(self._next_item(fetch))
        except StopIteration:
            trail.ended = True
            if not samples or self._recipe.drop_last:
                raise StopIteration from None
        return samples

    def _next_item(self, fetch: Fetch) -> Any:
        position, fetch.last_file = self._position, None
        self._position += 1
        try:
            return self._first_item(self.loaded) if self.loaded and self._is_unread else next(self._stream)
        except StopIteration:
            raise
        except Exception as error:
            rescue = self._blame(item_at(position), error, fetch)
            if not self._recipe.skips:
                raise
            item, failed = rescue.next_of(self._stream, position, error)
            self._position += failed
            return item

    def _first_item(self, loaded: LoadedState) -> Any:
        """A pass's first item. The resumed stream is opened again if its state is in the way."""
        may_be_spent, may_refuse = self._may_be_spent, self._may_refuse
        self._is_unread = self._may_be_spent = self._may_refuse = False
        generators = capture()
        try:
            item = next(self._stream, NOTHING)
        except Exception as error:
            if not may_refuse:
                raise
            self._note_refusal(error)  # It may look at its state only once it is read.
        else:
            if loaded.rewind_if_stuck(item is NOTHING):
                restore(generators)
            elif item is not NOTHING:
                return item
            elif not may_be_spent:  # A state from between two epochs may say "all done" of the last one.
                raise StopIteration
        self._open_stream()
        self._position = 1
        return self._first_item(loaded)


def _count(samples: Any, indices: Any) -> int:
    """`__getitems__` may return anything, and a batch sampler may yield any iterable."""
    if type(samples) is list and (type(indices) is not list or not indices or indices[0] is None):
        return len(samples)
    try:
        return len(indices)
    except TypeError:
        return 1

"""The fetcher, which turns indices into a batch by running the user's dataset with the patches active."""

import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from potluck.ahead.reader import ReadAhead
from potluck.client.store import PoolStore, Ticket
from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch
from potluck.context.originals import is_default_collate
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
from potluck.pipeline.folder_source import FolderSource
from potluck.pipeline.sealing import is_folder, seal
from potluck.pipeline.state import PipelineState
from potluck.pipeline.subsets import is_concatenation, is_subset, unwrapped, within
from potluck.protocol.messages import Report

WHOLE = -1  # The place of a task that is in none of its samples, as while it collates.

_PROFILE_INTERVAL_S = 0.5
_MOST_DIGESTS, _MOST_SIGHTINGS = 256, 4096


@dataclass(frozen=True)
class FetchOptions:
    """The loader's arguments that decide how a batch is fetched."""

    is_stream: bool
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    ranks: tuple[int, int]  # The world size and this rank.
    skips: bool = False
    collates: bool = True
    read_ahead: int = 0  # The bytes that may be read ahead.


class Cancelled(BaseException):
    """Raised between two samples once the fetcher has been cancelled."""


class Fetcher:
    """Fetches the batches of one worker, or of a loader without workers, from a map or a stream."""

    def __init__(self, dataset: Any, options: FetchOptions, stacker: Stacker | None = None) -> None:
        self._dataset = dataset
        self._options = options
        self._stacker = stacker
        self._ticket: Ticket | None = None
        self._store: PoolStore | None = None
        self.cancelled = False  # Set from another thread; takes effect between two samples.
        self.history = DecodeHistory()
        self.place: Any = [WHOLE]  # The current sample's place. A worker shares it through its status.
        self.tracker = CheckpointTracker(dataset, options.is_stream)
        self.loaded: LoadedState | None = None  # The stream's saved state, if it was resumed.
        self.skipper: SampleSkipper | None = None  # The last batch's, if a sample raised.
        self.premade: dict[int, Any] = {}  # Samples of the next batch that need no loading, by position.
        self._may_be_spent = self._may_refuse = False
        self._refusal: str | None = None
        self.clock = BatchTimer(owns_process=stacker is not None)
        self.ahead = ReadAhead(dataset, options.read_ahead)
        self._gathers = options.batched and options.collates and gather.applies_to(dataset)
        self._may_seal = options.batched and _may_be_sealed(dataset)

    @property
    def note(self) -> str | None:
        return self.skipper.note if self.skipper else None

    @property
    def skips(self) -> Skips | None:
        return self.skipper.skips if self.skipper else None

    def use_pool(self, ticket: Ticket | None) -> None:
        if ticket != self._ticket or self._store is None:
            if self._store is not None:
                self._store.close()
            self._ticket, self._store = ticket, environment.open_store(ticket)

    def sweep(self) -> None:
        if store := self._store:
            store.sweep()

    def start_epoch(self) -> None:
        self._profiler, self._profile_due = environment.new_profiler(), 0.0
        self._fetched_at = time.monotonic()
        self.history.start_epoch()
        self.ahead.forget_tasks()
        if self._options.is_stream:
            opening = (capture(),)
            self._open_stream()
            self.tracker.begin(self._stream, opening)

    def _open_stream(self) -> None:
        if self.loaded:
            self.loaded.begin_pass()
        self._stream, self._position, self._is_unread = iter(self._dataset), 0, True
        self.tracker.follow(self._stream)

    def resume(self, checkpoint: WorkerCheckpoint | None) -> None:
        """Start the first epoch, from the checkpoint if there is one."""
        checkpoint = checkpoint or WorkerCheckpoint()
        try:
            self._resume(checkpoint)
        except Exception as error:
            if not (checkpoint.is_optional and checkpoint.own):
                raise
            self._note_refusal(error)
            self.start_epoch()

    def _note_refusal(self, error: Exception) -> None:
        self._refusal = (
            f"the dataset starts from its beginning, as with torch's loader, because it refuses its saved "
            f"state ({type(error).__name__}: {error})."
        )

    def _resume(self, checkpoint: WorkerCheckpoint) -> None:
        own = pickle.loads(checkpoint.own) if checkpoint.own else {}
        if self.tracker.dataset is None:
            own.pop("dataset", None)
        if "dataset" in own and self._options.is_stream:
            self.loaded = LoadedState(self._dataset, own["dataset"], checkpoint.fetches > 0, self.loaded)
            self._may_be_spent, self._may_refuse = not checkpoint.fetches, checkpoint.is_optional
        elif "dataset" in own:
            self._dataset.load_state_dict(own["dataset"])
        if checkpoint.opening or checkpoint.fetches:
            self._resume_stream(checkpoint, own)
            checkpoint.restore_generators()
        else:
            checkpoint.restore_generators()
            self.start_epoch()

    def _resume_stream(self, checkpoint: WorkerCheckpoint, own: dict[str, Any]) -> None:
        """Load the stream's own state, or else start it afresh, and read on to the checkpoint."""
        for generators in checkpoint.opening[:1]:
            restore(generators)
        self.start_epoch()
        if "stream" in own and is_stateful(self._stream):
            self._stream.load_state_dict(own["stream"])
        if own:
            self.tracker.resume(checkpoint)
            self._position = self.tracker.fetches * checkpoint.width
        for generators in filter(None, [checkpoint.at_own] if own else checkpoint.opening[1:]):
            restore(generators)
        for _ in range(checkpoint.fetches - self.tracker.fetches):
            with contextlib.suppress(Exception):  # The original run has already raised it.
                self.fetch([None] * checkpoint.width, None, None, Counters())

    def fetch(
        self, indices: Any, seeds: Seeds | None, replacements: Replacements | None, counters: Counters
    ) -> tuple[Any, int]:
        """Return the batch and its number of samples. Raise StopIteration at the end of a stream."""
        self.skipper, self._replacements = None, replacements
        if self._gathers and (batch := self._gather(indices)) is not None:
            counters.fused += len(indices)
            return batch, len(indices)
        if not registry.waiting.keys().isdisjoint(sys.modules.keys()):
            registry.install()
        fetch = self._new_fetch(indices, counters)
        try:
            with fetch:
                return self._make_batch(indices, seeds, fetch)
        finally:
            self.ahead.end_batch()
            if self._stacker:
                self._stacker.expect(0)
            if self.skipper:
                self.skipper.close()
            self._report(fetch)
            self._fetched_at = time.monotonic()

    def _make_batch(self, indices: Any, seeds: Seeds | None, fetch: Fetch) -> tuple[Any, int]:
        """The samples go when this returns, so the fetch's end doesn't compute images that only they hold."""
        if self._options.is_stream:
            samples = self._from_stream(indices, fetch)
        else:
            samples = self._from_map(indices, seeds, fetch)
        count = _count(samples, indices) if self._options.batched else 1
        if seeds:
            seed_all(seeds.batch ^ 1)
        return self._options.collate_fn(samples) if self._options.collates else samples, count

    def _new_fetch(self, indices: Any, counters: Counters) -> Fetch:
        if self._store:
            self._store.refresh()
            if self._stacker:  # Without workers, the time between two batches is the trainer's.
                self._store.note_idle_time(time.monotonic() - self._fetched_at)
        state = PipelineState() if self._may_seal and type(indices) is list else None
        fetch = Fetch(self._store, counters, self._profiler, self.history)
        if not (state and seal(self._dataset, self._options.collate_fn, state)):
            return fetch
        fetch.layers[PipelineState] = state
        if self._stacker and not self.premade:
            self._stacker.expect(len(indices))
            state.slot = self._stacker.next_row
        return fetch

    def _gather(self, indices: Any) -> Any:
        if self.cancelled:
            raise Cancelled
        allocate = self._stacker.allocate if self._stacker else None
        return gather.batch_of(self._dataset, indices, self._options.collate_fn, allocate)

    def _report(self, fetch: Fetch) -> None:
        store, counters = self._store, fetch.counters
        if self._refusal:
            counters.warn(self._refusal)
            self._refusal = None
        if self._profiler.changed:
            self._profiler.changed = False
            counters.chains = self._profiler.notes(store.plan if store else None)
            if time.monotonic() >= self._profile_due:
                self._profile_due = time.monotonic() + _PROFILE_INTERVAL_S
                fetch.send_profile(wait=False)
        if store and (counters.decoded or counters.reused):
            digests = counters.sample_digests[:_MOST_DIGESTS]
            sightings = [(*where, operations) for where, operations in counters.sightings.items()][
                :_MOST_SIGHTINGS
            ]
            store.report(
                Report(0, counters.decoded, counters.reused, dict(counters.hits), digests, sightings)
            )

    def _from_map(self, indices: Any, seeds: Seeds | None, fetch: Fetch) -> Any:
        if WHOLE in self.premade:
            return self.premade[WHOLE]
        if not self._options.batched:
            return self._load_each([], self._dataset, [indices], seeds, fetch)[0]
        subsets, dataset = unwrapped(self._dataset)
        if getattr(dataset, "__getitems__", None):
            return self._load_together(subsets, dataset, indices, seeds, fetch)
        return self._load_each(subsets, dataset, indices, seeds, fetch)

    def _load_each(
        self, subsets: list[Any], dataset: Any, indices: Any, seeds: Seeds | None, fetch: Fetch
    ) -> list[Any]:
        seed = seed_torch if seeds and fetch.layers[PipelineState].draws_only_from_torch else seed_all

        def load_instead(place: int, index: Any, attempt: int) -> Any:
            self._begin_attempt(fetch)
            if seeds:
                seed(seeds.samples[place] ^ attempt << 1)
            return dataset[within(subsets, index)]

        samples, at, premade = [], self.place, self.premade
        stacker = None if premade or not self._stacker else self._early_stacker(indices)
        each = indices if premade else self._each(subsets, dataset, indices, fetch)
        for place, index in enumerate(self.clock.each(each, fetch)):
            at[0] = place
            if self.cancelled:
                raise Cancelled
            if seeds:
                if place in premade:
                    samples.append(premade[place])
                    continue
                seed(seeds.samples[place])
                fetch.sample = seeds.digested.get(place)
            fetch.last_file = None
            try:
                samples.append(dataset[within(subsets, index) if subsets else index])
            except Exception as error:
                skipper = self._note_failure(f"index {shown(index)}", error, fetch)
                if self._replacements is None:
                    raise
                load = functools.partial(load_instead, place)
                samples.append(skipper.replace(error, place, list(indices), load)[1])
            if stacker and not stacker.move_in(samples, place, len(indices)):
                stacker = None
        at[0] = WHOLE
        return samples

    def _each(self, subsets: list[Any], dataset: Any, indices: Any, fetch: Fetch) -> Any:
        """Return the indices, through what gets their files ready: reading ahead, or a folder's groups."""
        is_sealed = self._may_seal and fetch.layers[PipelineState].is_sealed
        each = self.ahead.each(indices, fetch, is_sealed)
        if is_sealed and each is indices and is_folder(dataset):
            return fetch.layers[FolderSource].in_groups(dataset, subsets, indices, self.place)
        return each

    def _early_stacker(self, indices: Any) -> Stacker | None:
        """Return the stacker if samples may move into the batch one by one: no user code collates."""
        options = self._options
        several = self._stacker and options.collates and type(indices) is list and len(indices) > 1
        return self._stacker if several and is_default_collate(options.collate_fn) else None

    def _load_together(
        self, subsets: list[Any], dataset: Any, indices: Any, seeds: Seeds | None, fetch: Fetch
    ) -> Any:
        """Call `__getitems__`. It may return anything, so after a skip it gets the whole batch again."""

        def load(some: Any) -> Any:
            self._begin_attempt(fetch)
            if seeds:
                seed_all(seeds.batch)
            try:
                return dataset.__getitems__([within(subsets, index) for index in some] if subsets else some)
            except Exception as error:
                self._note_failure(f"one of the indices {shown(some)}", error, fetch)
                raise

        try:
            return load(indices)
        except Exception:
            if self._replacements is None or self.skipper is None:
                raise
            skipper, batch, replaced = self.skipper, list(indices), list(indices)
        for place, index in enumerate(batch):
            try:
                load([index])
            except Exception as error:
                replaced[place] = skipper.replace(error, place, batch, lambda other, _: load([other]))[0]
        skipper.note = None
        return load(replaced)

    def _begin_attempt(self, fetch: Fetch) -> None:
        if self.cancelled:
            raise Cancelled
        fetch.last_file = fetch.sample = None

    def _note_failure(self, sample: str, error: Exception, fetch: Fetch) -> SampleSkipper:
        self.skipper = self.skipper or SampleSkipper(fetch, self._replacements)
        self.skipper.note_failure(sample, error)
        return self.skipper

    def _from_stream(self, places: Any, fetch: Fetch) -> Any:
        tracker = self.tracker
        tracker.note_fetch(len(places) if self._options.batched else 1)
        if tracker.ended:
            raise StopIteration
        if not self._options.batched:
            return self._next_item(fetch)
        samples = []
        # A stream that is shorter than one batch must not get the memory for a whole one.
        stacker = self._early_stacker(places) if self._position else None
        try:
            for _ in self.clock.each(places, fetch):
                if self.cancelled:
                    raise Cancelled
                samples.append(self._next_item(fetch))
                # One behind, since a generator refers to its last item until it has made the next.
                if (
                    stacker
                    and len(samples) > 1
                    and not stacker.move_in(samples, len(samples) - 2, len(places))
                ):
                    stacker = None
        except StopIteration:
            tracker.ended = True
            if not samples or self._options.drop_last:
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
            skipper = self._note_failure(item_at(position), error, fetch)
            if not self._options.skips:
                raise
            item, failed = skipper.next_of(self._stream, position, error)
            self._position += failed
            return item

    def _first_item(self, loaded: LoadedState) -> Any:
        """Return a pass's first item. Reopen a resumed stream whose state is refused, stuck or used up."""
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


def _may_be_sealed(dataset: Any) -> bool:
    """Return whether it is worth asking `seal` for each batch."""
    is_torchvisions = any(str(cls.__module__).startswith("torchvision.") for cls in type(dataset).__mro__)
    return is_torchvisions or is_subset(dataset) or is_concatenation(dataset)


def _count(samples: Any, indices: Any) -> int:
    """Count a batch's samples, although `__getitems__` and batch samplers may give objects of any kind."""
    if type(samples) is list and (type(indices) is not list or not indices or indices[0] is None):
        return len(samples)
    try:
        return len(indices)
    except TypeError:
        return 1

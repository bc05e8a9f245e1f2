"""A loader's totals, and its job on the server."""

import time
import weakref
from collections.abc import Iterator
from typing import Any

from potluck.client.home import Home
from potluck.client.job import Job
from potluck.client.store import Ticket
from potluck.context.counters import Counters, Note
from potluck.context.decode_history import DecodeHistory
from potluck.loader.autoscale.autoscaler import Autoscaler
from potluck.loader.batches.transfer import Transfer, resolved
from potluck.loader.config.options import checked_device, checked_share, is_tuned
from potluck.loader.epoch.failures import SkippedSamples
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.epoch.plan import Epoch, Seed
from potluck.loader.epoch.progress import Progress
from potluck.loader.profile.explain import Explanation, explain, merge
from potluck.loader.profile.recorder import ProfileRecorder
from potluck.loader.remote import TaskSender
from potluck.loader.state.loaded_states import LoadedState, is_hugging_face
from potluck.loader.state.saved import EpochPosition, LoaderState
from potluck.loader.workers.deaths import WorkerDeath
from potluck.machine import forks
from potluck.machine.notices import say_once
from potluck.machine.sizes import Size
from potluck.protocol.profile import Profile

_TICK_S, _PROFILE_S = 0.25, 1.0


class Account:
    """A copy of a loader, pickled or forked, is a job of its own."""

    def __init__(self, home: Home, memory: Size | None) -> None:
        self._home, self.memory = home, memory
        self._job: Job | None = None
        self._samples: SampleNumbering | None = None
        self._numbering: SampleNumbering | None = None
        self._transfer: Transfer | None = None
        self._autoscaler: Autoscaler | None = None
        self.sender: TaskSender | None = None  # The latest iterator's, with `cluster=`.
        self._chains: dict[bytes, tuple[Note, ...]] = {}
        self._outdated = self._pooled = False
        self._uses = 0  # Of the pool, before the latest epoch.
        self._keeps_order: str | None = None
        self.counters = Counters()
        self.decode_history = DecodeHistory()  # For the epochs without workers.
        self.seed: Seed | None = None
        self.progress: Progress | None = None  # Of the epoch that a state would describe.
        self._interrupted: Progress | None = None  # An epoch that was running when that one took over.
        self.loaded: LoadedState | None = None  # A resumed stream's, for the epochs without workers.
        self.loaded_sampler: LoadedState | None = None
        self.resumption: LoaderState | None = None  # Loaded, for the next iterator.
        self.losses = SkippedSamples()
        self.samples = self.replaced = 0
        self.death: WorkerDeath | None = None  # Of the last worker that was replaced.
        self.waited_s = 0.0
        self.recorder = ProfileRecorder(self.counters, self.losses)
        self.delivered_at = self._tick_at = self._profile_at = self._ending_at = 0.0
        self._counted = 0  # The samples that the job knows of.
        self._share = "none"
        self._fixed: tuple[int, int] | None = (0, 0)  # The epoch's workers and prefetch, unless tuned.

    def __reduce__(self) -> tuple[Any, ...]:
        return Account, (self._home, self.memory)

    def disown(self) -> None:
        self._job = None

    @property
    def job(self) -> Job | None:
        return self._job

    def autoscaler(self, loader: Any) -> Autoscaler:
        if self._autoscaler is None:
            self._autoscaler = Autoscaler(self._home.folder, max(1, loader.prefetch_factor))
        return self._autoscaler

    def numbering(self, dataset: Any) -> SampleNumbering:
        """Routing asks for it too, which must not change how `share="none"` counts its samples."""
        self._numbering = self._numbering or SampleNumbering(dataset)
        return self._numbering

    def transfer(self, loader: Any) -> Transfer | None:
        if (device := checked_device(loader.device)) is None:
            return None
        device = resolved(device)
        if self._transfer is None or self._transfer.device != device:
            self._transfer = Transfer(device)
        return self._transfer

    def setting(self, loader: Any) -> tuple[int, int | None]:
        """The workers and the prefetch factor, as they are now."""
        if self._autoscaler is None or not is_tuned(loader):
            return int(loader.num_workers), loader.prefetch_factor
        return self._autoscaler.workers, self._autoscaler.controller.prefetch

    def begin_epoch(
        self, loader: Any, base_seed: int, rank: int, tuned: bool = False
    ) -> tuple[Epoch, Ticket | None]:
        share = checked_share(loader.share)
        pooled = share != "none" and not (self.memory and not self.memory.amount)
        if share != "none":
            self._samples = self.numbering(loader.dataset)
        seed = self.seed = self.seed or Seed(base_seed)
        seed.epoch += 1
        samples = self._samples or SampleNumbering(())
        tuned_depth = self.autoscaler(loader).controller.depth if tuned else None
        epoch = Epoch(loader, share, samples, seed, base_seed, rank, tuned_depth)
        self._keeps_order, self._outdated = epoch.keeps_order, True
        if not pooled:
            self._job = None
        elif self._job is None:
            self._job = Job(self._home, samples.hint, self.memory)
            forks.disown_in_children(self)
        counters = self.counters
        last, self._uses = self._uses, counters.decoded + counters.reused + counters.computed
        ticket = self._job.begin_epoch(epoch.announcement(), last == self._uses) if self._job else None
        self._pooled = ticket is not None
        self._advance()
        self.recorder.begin_epoch(loader, samples.length)  # Only now, as a server is started once at most.
        self._share, self._tick_at = share, 0.0
        self._fixed = None if tuned else (int(loader.num_workers), int(loader.prefetch_factor or 0))
        return epoch, ticket

    def start(self, epoch: Epoch, indices: Iterator[Any], place: EpochPosition | None) -> None:
        epoch.start(indices, self._job, self.counters, place)
        if self.seed and self.resumption:
            self.seed.epoch += self.resumption.peeks

    def follow(self, iterator: Any, progress: Progress) -> None:
        """Make this the epoch that a state describes, since it has begun or has handed out a batch."""
        if (last := self.progress) and last.is_running:
            self._interrupted = last
            if last.trail and is_hugging_face(last.trail.dataset):
                last.trail.dataset = None  # Its state is that of its newest iterator.
        self.progress, progress.iterator = progress, weakref.ref(iterator, self._note_drop)

    def _note_drop(self, iterator: weakref.ref[Any]) -> None:
        """Go back to the running epoch after a peek: an iterator that is dropped before it has got as far."""
        if (peek := self.progress) and peek.iterator is iterator:
            running, self._interrupted = self._interrupted, None
            if running and running.is_running and not peek.finished:
                self.progress = running if peek.delivered <= max(running.delivered, 1) else peek

    def explain(self, share: str) -> Explanation:
        heading = [f"share={share!r}" + ("" if self._pooled or self.seed is None else ", with no pool")]
        if share in ("order", "all") and self.seed is not None:
            kept = f"The order is the sampler's, because {self._keeps_order}."
            heading.append(
                kept if self._keeps_order else f"{self.counters.reordered:,} samples have been reordered."
            )
        # Steps are in the table. These are decodes and chains that were left to the libraries.
        listed = {note.step.name for chain in self._chains.values() for note in chain}
        others = [
            (why, n) for why, n in self.counters.left_alone.items() if why.partition(":")[0] not in listed
        ]
        heading += [f"Left alone {count:,} times: {why}." for why, count in others]
        return explain(heading, self._chains.values(), self.counters.hits, self._pooled)

    def add(self, counters: Counters) -> None:
        self.counters.add(counters)
        if counters.timing:
            self.recorder.add(counters.timing)
        if counters.chains:
            self._chains, self._outdated = merge(self._chains, counters.chains, self._outdated), False
        for text in counters.warnings:
            say_once(text, text)

    def count(self, samples: int, now: float) -> None:
        self.samples += samples
        self.delivered_at = now
        if now >= self._tick_at:
            self._tick(now, describes=now >= self._profile_at)

    def finish_epoch(self) -> None:
        self.delivered_at = now = time.monotonic()
        self._tick(now, describes := now >= self._ending_at)
        if describes:  # Not for each of many short epochs.
            self._ending_at = now + _TICK_S
        if job := self._job:
            job.finish_epoch()

    def profile(self) -> Profile | None:
        """None before its first epoch in this process."""
        if not self.recorder.has_begun:
            return None
        self._advance()
        facts = {"share": self._share, "is_pooled": self._pooled, "prefetch_factor": self._at_work()[1]}
        return self.recorder.profile(self._chains.values(), **facts)

    def _at_work(self) -> tuple[int, int]:
        if self._fixed is None and self._autoscaler:
            return self._autoscaler.workers, self._autoscaler.controller.prefetch
        return self._fixed or (0, 0)

    def _advance(self) -> None:
        self.recorder.advance(self.delivered_at, self.samples, self.waited_s, self._at_work()[0])

    def _tick(self, now: float, describes: bool) -> None:
        self._advance()
        if job := self._job:
            job.count(self.samples - self._counted)
        self._counted = self.samples
        self._tick_at = time.monotonic() + _TICK_S
        if job and describes and (profile := self.profile()):
            job.describe(profile)
            self._profile_at = now + _PROFILE_S

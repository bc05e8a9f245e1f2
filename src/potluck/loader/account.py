"""A loader's totals, and its job on the server."""

from collections.abc import Iterator
from typing import Any

from potluck.client.home import Home
from potluck.client.job import Job
from potluck.client.store import Ticket
from potluck.loader.epoch import Epoch, Seed
from potluck.loader.explain import Explanation, explain, merge
from potluck.loader.failures import Losses
from potluck.loader.options import checked_device, checked_share, is_tuned
from potluck.loader.progress import Progress
from potluck.loader.samples import Samples
from potluck.loader.state import Place, State
from potluck.loader.steering import Steering
from potluck.loader.transfer import Transfer, resolved
from potluck.machine import forks
from potluck.machine.notices import say_once
from potluck.machine.sizes import Size
from potluck.steps.surveyor import Streak
from potluck.steps.tally import Note, Tally


class Account:
    """A copy of a loader, pickled or forked, is a job of its own."""

    def __init__(self, home: Home, memory: Size | None) -> None:
        self._home, self._memory = home, memory
        self._job: Job | None = None
        self._samples: Samples | None = None
        self._transfer: Transfer | None = None
        self._steering: Steering | None = None
        self._chains: dict[bytes, tuple[Note, ...]] = {}
        self._outdated = self._pooled = False
        self._uses = 0  # Of the pool, before the latest epoch.
        self._keeps_order: str | None = None
        self.tally = Tally()
        self.streaks: dict[str, Streak] = {}  # For the epochs without workers.
        self.seed: Seed | None = None
        self.progress: Progress | None = None  # Of the latest epoch.
        self.resumption: State | None = None  # Loaded, for the next iterator.
        self.losses = Losses()
        self.samples = self.replaced = 0
        self.waited_s = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Account, (self._home, self._memory)

    def disown(self) -> None:
        self._job = None

    @property
    def job(self) -> Job | None:
        return self._job

    def steering(self, loader: Any) -> Steering:
        if self._steering is None:
            self._steering = Steering(self._home.folder, max(1, loader.prefetch_factor))
        return self._steering

    def transfer(self, loader: Any) -> Transfer | None:
        if (device := checked_device(loader.device)) is None:
            return None
        device = resolved(device)
        if self._transfer is None or self._transfer.device != device:
            self._transfer = Transfer(device)
        return self._transfer

    def setting(self, loader: Any) -> tuple[int, int | None]:
        """The workers and the prefetch factor, as they are now."""
        if self._steering is None or not is_tuned(loader):
            return int(loader.num_workers), loader.prefetch_factor
        return self._steering.workers, self._steering.controller.prefetch

    def begin_epoch(
        self, loader: Any, base_seed: int, rank: int, tuned: bool = False
    ) -> tuple[Epoch, Ticket | None]:
        share = checked_share(loader.share)
        pooled = share != "none" and not (self._memory and not self._memory.amount)
        if self._samples is None and share != "none":
            self._samples = Samples(loader.dataset)
        seed = self.seed = self.seed or Seed(base_seed)
        seed.epoch += 1
        samples = self._samples or Samples(())
        tuned_depth = self.steering(loader).controller.depth if tuned else None
        epoch = Epoch(loader, share, samples, seed, base_seed, rank, tuned_depth)
        self._keeps_order, self._outdated = epoch.keeps_order, True
        if not pooled:
            self._job = None
        elif self._job is None:
            self._job = Job(self._home, samples.hint, self._memory)
            forks.disown_in_children(self)
        tally = self.tally
        last, self._uses = self._uses, tally.decoded + tally.reused + tally.computed
        ticket = self._job.begin_epoch(epoch.announcement(), last == self._uses) if self._job else None
        self._pooled = ticket is not None
        return epoch, ticket

    def start(self, epoch: Epoch, indices: Iterator[Any], place: Place | None) -> None:
        epoch.start(indices, self._job, self.tally, place)

    def explain(self, share: str) -> Explanation:
        heading = [f"share={share!r}" + ("" if self._pooled or self.seed is None else ", with no pool")]
        if share in ("order", "all") and self.seed is not None:
            kept = f"The order is the sampler's, because {self._keeps_order}."
            heading.append(
                kept if self._keeps_order else f"{self.tally.reordered:,} samples have been reordered."
            )
        # Steps are in the table. These are decodes and chains that were left to the libraries.
        listed = {note.step.name for chain in self._chains.values() for note in chain}
        others = [(why, n) for why, n in self.tally.left_alone.items() if why.partition(":")[0] not in listed]
        heading += [f"Left alone {count:,} times: {why}." for why, count in others]
        return explain(heading, self._chains.values(), self.tally.hits, self._pooled)

    def add(self, tally: Tally) -> None:
        self.tally.add(tally)
        if tally.chains:
            self._chains, self._outdated = merge(self._chains, tally.chains, self._outdated), False
        for text in tally.warnings:
            say_once(text, text)

    def count(self, samples: int) -> None:
        self.samples += samples
        if job := self._job:
            job.count(samples)

    def finish_epoch(self) -> None:
        if job := self._job:
            job.finish_epoch()

"""What a loader counts, and the `Stats` in which users see it.

To add a statistic, give `Stats` a field, count it in `LoaderMetrics`, and fill it in `LoaderMetrics.stats`.
One counted inside a fetch also needs a field of `Counters` (`context/counters.py`) and a line in its `add`.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from potluck.context.counters import Counters
from potluck.loader.autoscale.autoscaler import Autoscaler
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.options import is_tuned
from potluck.loader.epoch.failures import SkippedSamples
from potluck.loader.epoch.plan import Epoch
from potluck.loader.epoch.progress import Progress
from potluck.loader.profile.explain import Chains, Explanation, explain, merge
from potluck.loader.profile.recorder import ProfileRecorder
from potluck.loader.remote import TaskSender
from potluck.loader.workers.deaths import WorkerDeath
from potluck.machine.notices import say_once
from potluck.machine.timeouts import timeouts
from potluck.protocol.chains import DECODE
from potluck.protocol.profile import Profile


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made. Decodes count when a worker returns them, so they can run ahead."""

    samples: int  # Handed to the caller.
    skipped: int  # Samples that raised, and were replaced under `on_error="skip"`.
    decoded: int  # Files that this job decoded.
    reused: int  # Files that the pool spared it from decoding, and calls of shared functions likewise.
    fused: int  # Runs of steps that a kernel carried out, and rows gathered from a `TensorDataset`.
    steps_reused: int  # Results of steps after the decode that it took from the pool.
    reordered: int  # Samples that shared order moved to another batch.
    computed: int  # Calls of `potluck.shared` functions that ran.
    rechecked: int  # Further calls of them, made to check a result from the pool.
    workers: int
    prefetch_factor: int | None
    waited_s: float  # Time that the caller spent waiting for batches.
    left_alone: dict[str, int]  # How often the libraries' own code ran, by step and reason.
    workers_replaced: int = 0  # Workers that died or got stuck, and whose batches another made.
    elapsed_s: float = 0.0  # Time within epochs, each from its start to its latest batch.
    remote_samples: int = 0  # Made by a cluster's other nodes. The other counts include their work.
    remote_workers: int = 0  # At work now.
    read_ahead: int = 0  # Files that were read ahead of their samples, because the storage is slow.

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Return only numbers, under names that any logger accepts. `dict(stats)` is the same, unprefixed."""
        numbers = {
            name: 0 if value is None else value for name, value in vars(self).items() if name != "left_alone"
        }
        numbers["samples_per_s"] = self.samples / self.elapsed_s if self.elapsed_s else 0.0
        numbers["waited_share"] = min(self.waited_s / self.elapsed_s, 1.0) if self.elapsed_s else 0.0
        numbers["left_alone"] = sum(self.left_alone.values())
        for label, count in self.left_alone.items():
            name = "left_alone/" + re.sub(r"\W+", "_", label.partition(": ")[0], flags=re.ASCII).strip("_")
            numbers[name] = numbers.get(name, 0) + count
        return {prefix + name: value for name, value in numbers.items()}

    def __iter__(self) -> Iterator[tuple[str, float]]:
        return iter(self.as_dict().items())


class LoaderMetrics:
    """A loader's running totals, from which `stats()`, `explain()` and its profile are made.

    It does not refer to the loader or to its job on the server, so it may be kept after they have gone.
    """

    def __init__(self) -> None:
        self.counters = Counters()  # The sum of those of all batches.
        self.skipped = SkippedSamples()
        self.samples = self._workers_replaced = 0
        self.waited_s = 0.0
        self.last_death: WorkerDeath | None = None  # Of the last worker that was replaced.
        self._recorder = ProfileRecorder(self.counters, self.skipped)
        self._delivered_at = self._update_at = 0.0
        self._chains: Chains = {}
        self._chains_are_old = False  # Whether they are from an earlier epoch.
        # Of the latest epoch:
        self._share: str | None = None
        self._is_pooled = False
        self._why_own_order: str | None = None
        self._fixed_setting = 0, 0
        self._autoscaler: Autoscaler | None = None

    def stats(self, loader: DataLoader[Any], sender: TaskSender | None) -> Stats:
        counters, workers, prefetch_factor = self.counters, int(loader.num_workers), loader.prefetch_factor
        if self._autoscaler and is_tuned(loader):
            workers, prefetch_factor = self._setting()
        return Stats(
            samples=self.samples,
            skipped=self.skipped.count,
            decoded=counters.decoded,
            reused=counters.reused,
            fused=counters.fused,
            steps_reused=sum(count for node, count in counters.hits.items() if not node.startswith(DECODE)),
            reordered=counters.reordered,
            computed=counters.computed,
            rechecked=counters.rechecked,
            read_ahead=counters.read_ahead,
            workers=workers,
            workers_replaced=self._workers_replaced,
            prefetch_factor=prefetch_factor,
            waited_s=self.waited_s,
            left_alone=dict(counters.left_alone),
            elapsed_s=self._recorder.seconds(self._delivered_at),
            remote_samples=sender.samples if sender else 0,
            remote_workers=sender.workers if sender else 0,
        )

    def explain(self, share: str) -> Explanation:
        heading = [f"share={share!r}" + (", with no pool" if self._share and not self._is_pooled else "")]
        if share in ("order", "all") and self._share:
            why, moved = self._why_own_order, f"{self.counters.reordered:,} samples have been reordered."
            heading.append(f"The order is the sampler's, because {why}." if why else moved)
        return explain(heading, self._chains, self.counters, self.profile())

    def profile(self) -> Profile | None:
        """Return the profile for `potluck report`, or None before the first epoch in this process."""
        if not self._recorder.has_begun:
            return None
        self._advance_recorder()
        facts = {"share": self._share, "is_pooled": self._is_pooled, "prefetch_factor": self._setting()[1]}
        return self._recorder.profile(self._chains.values(), **facts)

    def begin_epoch(
        self, config: LoaderConfig, epoch: Epoch, is_pooled: bool, autoscaler: Autoscaler | None
    ) -> None:
        self._advance_recorder()
        self._recorder.begin_epoch(config, epoch)
        self._share, self._is_pooled, self._why_own_order = epoch.asked_share, is_pooled, epoch.why_own_order
        self._fixed_setting, self._autoscaler = (config.num_workers, int(config.prefetch_factor)), autoscaler
        self._chains_are_old, self._update_at = True, 0.0

    def follow(self, progress: Progress, samples_before: int) -> None:
        """Follow an epoch whose workers have started. A resumed one has handed out samples before."""
        self.skipped.begin_epoch(samples_before)
        self._recorder.start(progress)

    def add_counters(self, counters: Counters) -> None:
        """Add what a fetch has counted, and log its warnings."""
        self.counters.add(counters)
        if counters.timing:
            self._recorder.add(counters.timing)
        if counters.chains:
            self._chains = merge(self._chains, counters.chains, replacing=self._chains_are_old)
            self._chains_are_old = False
        for text in counters.warnings:
            say_once(text, text)

    def count_batch(self, samples: int, asked_at: float) -> bool:
        """Count a batch that is handed out now. Return whether `update` is due."""
        self._delivered_at = now = time.monotonic()
        self.waited_s += now - asked_at
        self.samples += samples
        self.skipped.loaded += samples
        return now >= self._update_at

    def count_wait(self, asked_at: float) -> None:
        """Count a wait that ends now without a batch."""
        self.waited_s += time.monotonic() - asked_at

    def count_replacement(self, death: WorkerDeath) -> None:
        self._workers_replaced += 1
        self.last_death = death

    def finish_epoch(self) -> None:
        self._delivered_at = time.monotonic()

    def update(self) -> None:
        """Give the profile recorder the totals, which costs too much to do for every batch."""
        self._advance_recorder()
        self._update_at = time.monotonic() + timeouts.metrics_update_s

    def _advance_recorder(self) -> None:
        self._recorder.advance(self._delivered_at, self.samples, self.waited_s, self._setting()[0])

    def _setting(self) -> tuple[int, int]:
        """Return the latest epoch's workers and prefetch factor."""
        autoscaler = self._autoscaler
        return (autoscaler.workers, autoscaler.controller.prefetch) if autoscaler else self._fixed_setting

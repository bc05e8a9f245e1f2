"""Giving every trial the same conditions, so that neither the page cache nor the pool favours a later one.

Where the dataset is large enough, each trial gets samples that no earlier trial has read, and no pool. Where
it is not, part of it is read first, and all trials go round that part, as in a later epoch. A Potluck loader
then has a pool, if the whole dataset would fit one, on a server of its own that no other job sees.
So it is for a large dataset too, if its files can be read ahead only once the pool has noted them.
"""

import dataclasses
import math
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from potluck.client import control
from potluck.client.home import Home
from potluck.loader import DataLoader
from potluck.loader.epoch.numbering import length_of
from potluck.machine.memory import memory_limit
from potluck.stored.tunings import Setting, Traits
from potluck.tuning.search.history import Trial, setting_of
from potluck.tuning.search.space import SearchSpace
from potluck.tuning.trials import copies
from potluck.tuning.trials.isolation import DeadlockError
from potluck.tuning.trials.measure import TrialPlan
from potluck.tuning.trials.runner import TrialError, TrialRun, TrialRunner
from potluck.tuning.trials.trainer import Trainer

_EXAMPLES = 2
# In trial lengths.
_PROBE, _WARM_UP = 0.5, 3.0
_POOL_FULL = 0.9
_SMALLEST_POOL = 16 << 20
_FASTER_THAN_PROBED = 1.5


class TrialConditions:
    """Runs the trials of one search, and decides which samples and which pool each gets."""

    def __init__(self, loader: TorchLoader[Any], trainer: Trainer, cap: int | None, seconds: float) -> None:
        self.loader, self.trainer, self._seconds = loader, trainer, seconds
        self._runner = TrialRunner(loader, trainer, cap)
        self._scratch = tempfile.TemporaryDirectory(prefix="potluck-tune-")
        self.pool: Home | None = None
        self._pool_bytes: int | None = None
        self._cycle: int | None = None
        self._cursor = 0
        self.epoch_batches = None if copies.is_stream(loader) else length_of(loader._index_sampler)
        self.growth: dict[Setting, float] = {}
        self.needs_workers: str | None = None  # How the loader failed without them.

    def close(self) -> None:
        try:
            self._drop_pool()
        finally:
            self._scratch.cleanup()

    def prepare(self, space: SearchSpace, total_s: float, say: Callable[[str], None]) -> None:
        """Measure the dataset and the step, and warm the caches for what `total_s` of trials would reread."""
        self._probe_first(space)
        measured, may_pool = self.probe.measured, getattr(self.loader, "share", "none") != "none"
        learns_paths = may_pool and 2 * measured.unforeseen > measured.samples
        if learns_paths or not self._is_large(space, total_s):
            say("Reading ahead, so that no trial finds the caches warmer than another.")
            self._warm_up(space, learns_paths)
            self._probe(self.probe.trial.setting)
        examples = [pickle.loads(example) for example in self.probe.measured.examples]
        self.step_s = self.trainer.warm_up(examples) / self.batch_samples

    def run(self, setting: Setting, deadline: float) -> Trial:
        sleep_s, waits = self.trainer.sleep_s, self.trainer.takes_batches
        plan = TrialPlan(setting, self._seconds, sleep_s=sleep_s, waits_for_trainer=waits)
        run = self._run(plan, deadline)
        self.growth[setting] = run.growth
        return run.trial

    @property
    def batch_samples(self) -> float:
        return self.probe.measured.samples / self.probe.measured.batches

    @property
    def traits(self) -> Traits:
        measured, workers = self.probe.measured, self.probe.trial.num_workers
        idle = max(1, workers) - measured.cpu - (0 if workers else measured.queued)
        return Traits(measured.cpu / measured.rate, max(0.0, idle) / measured.rate, self._runner.batch_bytes)

    def describe(self) -> str:
        if copies.is_stream(self.loader):
            return "Every trial read the start of the stream, which had been read before."
        if self._cycle:
            pool = ", with a pool of their own" if self.pool else ""
            return f"Trials went round {self._cycle:,} batches that had been read before{pool}."
        if self._cursor > (self._distinct_batches() or math.inf):
            return "Trials read the dataset in turn, and went through it more than once."
        return "Each trial went on through the epoch from where the last had stopped."

    def _run(self, plan: TrialPlan, deadline: float = math.inf) -> TrialRun:
        plan = dataclasses.replace(
            plan, skip=self._cursor, cycle=self._cycle, pool=self.pool, pool_bytes=self._pool_bytes
        )
        run = self._runner.run(plan, deadline)
        self._cursor += run.issued
        return run

    def _probe_first(self, space: SearchSpace) -> None:
        """Make a first short run without workers, unless the dataset depends on them."""
        try:
            self._probe(setting_of(space.fewest_workers, 1))
        except (TrialError, DeadlockError) as error:
            if space.fewest_workers or not space.most_workers or not self.loader.num_workers:
                raise
            self.needs_workers = str(error)
        if self.needs_workers:
            self._probe(Setting(1, 1))

    def _probe(self, setting: Setting) -> None:
        examples = _EXAMPLES if self.trainer.takes_batches else 0
        self.probe = self._run(TrialPlan(setting, _PROBE * self._seconds, examples=examples))
        if self.probe.trial.stopped:
            raise nothing_fits(self.probe.trial)
        self._runner.batch_bytes = max(self._runner.batch_bytes, self.probe.measured.batch_bytes)

    def _distinct_batches(self) -> int | None:
        """Return how many batches hold new samples: under an epoch's if the sampler repeats or never ends."""
        if copies.is_stream(self.loader) or not (samples := length_of(self.loader.dataset)):
            return self.epoch_batches
        return min(math.ceil(samples / self.batch_samples), self.epoch_batches or samples)

    def _is_large(self, space: SearchSpace, total_s: float) -> bool:
        if copies.is_stream(self.loader):
            return False
        if (batches := self._distinct_batches()) is None:
            return True
        measured, traits = self.probe.measured, self.traits
        if measured.bytes_read / measured.batches * batches > memory_limit():
            return True  # By the time that it comes round again, the page cache has lost it.
        busy = min(max(1, space.most_workers), space.cpus * (1 + traits.wait_s / max(traits.cpu_s, 1e-9)))
        rate = _FASTER_THAN_PROBED * busy / (traits.cpu_s + traits.wait_s)
        batch_s = max(self.batch_samples / rate, self.trainer.sleep_s)
        return batches * batch_s > total_s

    def _warm_up(self, space: SearchSpace, learns_paths: bool) -> None:
        is_stream = copies.is_stream(self.loader)
        if isinstance(self.loader, DataLoader) and self.loader.share != "none" and not is_stream:
            self.pool = Home(Path(self._scratch.name))
        setting = space.guess(self.traits) if space.most_workers else self.probe.trial.setting
        batches, setting = self._read(self._distinct_batches() or sys.maxsize, setting, space)
        self._cycle = None if is_stream else batches
        if self.pool and self._pool_pays(batches, learns_paths):
            # The first pass told the server which steps to keep. A slower second one pools less.
            self._cycle, _ = self._read(batches, setting, space)

    def _read(self, batches: int, setting: Setting, space: SearchSpace) -> tuple[int, Setting]:
        """Read from the start for a limited time. Return the count of batches, and the setting that fit."""
        while True:
            self._cursor = 0
            run = self._run(TrialPlan(setting, _WARM_UP * self._seconds, most_batches=batches))
            if not run.trial.stopped:
                return run.measured.batches, setting
            fewer = space.nearest(max(self.probe.trial.num_workers, setting.workers // 4), 1)
            if fewer == setting:
                raise nothing_fits(run.trial)
            setting = fewer

    def _pool_pays(self, batches: int, learns_paths: bool) -> bool:
        """Whether to keep a pool. One that holds the cycle but not the dataset overrates each trial.

        If it is needed for the files' paths, it gives way to one that holds as much of the cycle as the
        usual one does of the dataset.
        """
        status = control.status(self.pool) if self.pool else None
        share = batches / (self._distinct_batches() or batches)
        if status and status.pool_used_bytes < _POOL_FULL * share * status.pool_bytes:
            return status.pool_used_bytes > 0
        self._drop_pool()
        if status and learns_paths:
            self.pool = Home(Path(self._scratch.name, "smaller"))
            self._pool_bytes = max(int(share * status.pool_bytes), _SMALLEST_POOL)
        return self.pool is not None

    def _drop_pool(self) -> None:
        pool, self.pool = self.pool, None
        if pool and pool.path("sock").exists():
            control.stop(pool)


def nothing_fits(trial: Trial) -> TrialError:
    return TrialError(
        f"Even with num_workers={trial.num_workers} the loader nears the limit on {trial.stopped}. "
        "Lower batch_size, or raise the limit."
    )

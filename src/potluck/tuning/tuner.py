"""`potluck.tune`: a search, joined to the trials that it asks for."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from potluck.client.home import Home
from potluck.loader import DataLoader
from potluck.loader.autoscale.host import this_machine
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.requirements import unmet
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.profile.recorder import identity_of
from potluck.stored.heat_maps import HeatMap, HeatMapFile
from potluck.stored.tunings import Setting, StoredResults
from potluck.tuning import notes, result
from potluck.tuning.options import Options
from potluck.tuning.result import Tuning
from potluck.tuning.search import strategies
from potluck.tuning.search.history import Trial, TrialHistory
from potluck.tuning.search.space import MOST_PREFETCH, most_useful_workers, workers_to_fill
from potluck.tuning.trials import copies
from potluck.tuning.trials.conditions import TrialConditions, nothing_fits
from potluck.tuning.trials.rounds import TRIAL_S
from potluck.tuning.trials.runner import OutOfTimeError
from potluck.tuning.trials.trainer import Step, Trainer

_ALWAYS_FINISHED = 2  # The first guess and the baseline, without which there would be nothing to report.
_MOST_FAST_TRIALS = 40
_TRIAL_OVERHEAD = 1.5


def tune(
    loader: torch.utils.data.DataLoader[Any],
    search: str = "fast",
    *,
    step: Step = None,
    device: torch.device | str | int | None = None,
    memory: int | str | None = None,
    seconds: float | None = None,
    trial_seconds: float = TRIAL_S,
    max_workers: int | None = None,
    max_prefetch: int = MOST_PREFETCH,
    progress: bool = True,
) -> Tuning:
    """Find the cheapest `num_workers` and `prefetch_factor` that are as fast as any, by trying them.

    The loader, its dataset, its sampler and the random generators are left as they were. Ctrl-C returns the
    best so far. `print` the result for a table, or call its `loader()` for the tuned loader.

    Args:
        loader: Potluck's or torch's. An `IterableDataset` keeps its number of workers.
        search: `"fast"` needs few trials. `"grid"` tries every setting up to the maximums.
        step: The training step, as a function of a batch or as seconds for each batch. The result is then the
            fewest workers that keep it fed. A function is called many times on the same few batches.
        device: Where batches go, by default the loader's own. The transfer counts in each trial's time.
        memory: A cap on the workers and their batches: bytes, or a size such as `"8GiB"` or `"25%"`. The
            machine's and the cgroup's limits always apply.
        seconds: The time budget. By default 25 for `"fast"`, and none for `"grid"`.
        trial_seconds: How long each trial is timed, after start-up. Unsteady ones get twice that.
        max_workers: By default the usable cores for `"grid"`, and 16 times that for `"fast"`.
        max_prefetch: The largest prefetch factor to try.
        progress: Whether to print each trial to standard error as it ends.

    Raises:
        ValueError: An argument is wrong, or the loader has no batches.
        RuntimeError: The dataset raised, or no setting fits in memory.
    """
    copies.check(loader)
    options = Options(search, memory, seconds, trial_seconds, max_workers, max_prefetch)
    if reason := unmet(1, loader.multiprocessing_context):
        raise RuntimeError(f"tune() can't run here: {reason}.")
    own = loader.device if isinstance(loader, DataLoader) else None
    trainer = Trainer(step, own if device is None else device, loader.pin_memory)
    bench = TrialConditions(loader, trainer, options.cap(), trial_seconds)
    with contextlib.closing(bench), trainer.generators_kept():
        return _Tuner(loader, options, trainer, bench, progress).run()


class _Tuner:
    def __init__(
        self, loader: Any, options: Options, trainer: Trainer, bench: TrialConditions, progress: bool
    ) -> None:
        self._began = time.monotonic()
        self._loader, self._options, self._trainer, self._bench = loader, options, trainer, bench
        self._progress = progress
        self._machine = this_machine()
        self._space = options.space(self._machine, bench.epoch_batches)
        if copies.is_stream(loader):
            workers = int(loader.num_workers)
            self._space = dataclasses.replace(self._space, fewest_workers=workers, most_workers=workers)
        self._record = TrialHistory()
        self._store = StoredResults(Home.from_environment().folder)
        self._stored: Setting | None = None

    def run(self) -> Tuning:
        self._prepare()
        interrupted = False
        try:
            self._search()
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            if self._record.best() is None:
                raise
            interrupted = True
        if (best := self._record.best()) is None:
            raise nothing_fits(self._record.summaries()[0])
        if not interrupted and self._holds_in_general(best):
            self._store.remember(self._machine, self._bench.traits, best.setting)
        self._keep_rates(best)
        return self._result(best, interrupted)

    def _prepare(self) -> None:
        options, bench = self._options, self._bench
        trials = len(self._space.grid()) if options.search == "grid" else _MOST_FAST_TRIALS
        total_s = min(options.budget_s, trials * options.trial_seconds * _TRIAL_OVERHEAD)
        self._say(f"Tuning for up to about {total_s:,.0f} s. Ctrl-C stops with the best so far.")
        bench.prepare(self._space, total_s, self._say)
        if bench.needs_workers:
            self._space = dataclasses.replace(self._space, fewest_workers=1)
        self._say(result.heading())

    def _search(self) -> None:
        for number, setting in enumerate(self._settings()):
            may_stop = number >= _ALWAYS_FINISHED and self._record.best() is not None
            deadline = self._began + self._options.budget_s if may_stop else math.inf
            if time.monotonic() >= deadline:
                return
            self._record.add(trial := self._bench.run(setting, deadline))
            self._say(result.row(trial, self._record.runs(setting)))

    def _settings(self) -> Iterator[Setting]:
        if self._options.search == "grid":
            return strategies.grid(self._space, self._record)
        traits = self._bench.traits
        if self._is_for_full_speed():
            self._stored = self._store.recall(self._machine, traits)
        guess = self._space.guess(traits, self._bench.step_s)
        return strategies.fast(self._space, self._record, guess, self._stored)

    def _is_for_full_speed(self) -> bool:
        return not self._trainer.has_step and not copies.is_stream(self._loader)

    def _holds_in_general(self, best: Trial) -> bool:
        """Not if a limit of this call, or of this dataset, may have kept the search from a better setting."""
        space, cpus = self._space, self._machine.cpus
        wanted = min(most_useful_workers(cpus), round(workers_to_fill(cpus, self._bench.traits)))
        return (
            self._is_for_full_speed()
            and self._record.explored
            and not any(trial.stopped for trial in self._record.trials)
            and space.most_workers >= wanted
            and not best.prefetch_factor == space.most_prefetch < MOST_PREFETCH
        )

    def _keep_rates(self, best: Trial) -> None:
        key = identity_of(LoaderConfig.of(self._loader), SampleNumbering(self._loader.dataset).length)
        heat_map = HeatMap(key, time.time(), self._record.cells(best.setting))
        HeatMapFile(Home.from_environment().folder).add(heat_map)

    def _result(self, best: Trial, interrupted: bool) -> Tuning:
        record = self._record
        remarks = list(notes.about(best, self._loader, self._bench, self._trainer.has_step))
        if record.confirmed:
            remarks.append("A stored answer for a similar dataset was confirmed.")
        if interrupted or not record.explored:
            remarks.append(f"{'Ctrl-C' if interrupted else 'The time budget'} ended the search early.")
        return Tuning(
            best=best,
            baseline=record.summary(self._space.baseline),
            trials=tuple(record.trials),
            search=self._options.search,
            seconds=time.monotonic() - self._began,
            complete=record.explored and not interrupted,
            interrupted=interrupted,
            confirmed=record.confirmed,
            machine=self._machine,
            traits=self._bench.traits,
            notes=tuple(remarks),
            _original=self._loader,
        )

    def _say(self, line: str) -> None:
        if self._progress and sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)

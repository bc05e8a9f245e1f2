"""`potluck.tune`: a search, joined to the trials that it asks for."""

import contextlib
import dataclasses
import math
import multiprocessing
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader as TorchLoader

from potluck.client.home import Home
from potluck.loader import DataLoader
from potluck.loader.autoscale.host import this_machine
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.options import is_tuned
from potluck.loader.config.requirements import unmet
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.epoch.seeding import generators_restored
from potluck.loader.profile.recorder import identity_of
from potluck.machine.sizes import format_size
from potluck.stored.heat_maps import HeatMap, store_heat_map
from potluck.stored.tunings import Setting, StoredResults
from potluck.tuning import result
from potluck.tuning.options import TuneOptions
from potluck.tuning.result import Tuning
from potluck.tuning.search import strategies
from potluck.tuning.search.history import Trial, TrialHistory, setting_of
from potluck.tuning.search.space import MOST_PREFETCH, most_useful_workers, workers_to_fill
from potluck.tuning.trials import copies
from potluck.tuning.trials.conditions import TrialConditions, nothing_fits
from potluck.tuning.trials.rounds import TRIAL_S
from potluck.tuning.trials.runner import OutOfTimeError
from potluck.tuning.trials.trainer import Step, Trainer

_MOST_FAST_TRIALS = 40
_TRIAL_OVERHEAD = 1.5
_MOST_STARTING_S = 60.0
_GROWING = 20e6  # Bytes a second for each worker.
_COSTLY_START = 0.1  # Of an epoch.
_STARVED = 0.1  # Of the trainer's time.


def tune(
    loader: TorchLoader[Any],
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

    The best setting has measured no slower than the loader's own, nor than the baseline of half of the cores.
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
        RuntimeError: The dataset raised or hung, or no setting fits in memory.
    """
    copies.check(loader)
    options = TuneOptions(search, memory, seconds, trial_seconds, max_workers, max_prefetch)
    if reason := unmet(1, loader.multiprocessing_context):
        raise RuntimeError(f"tune() can't run here: {reason}.")
    own = loader.device if isinstance(loader, DataLoader) else None
    trainer = Trainer(step, own if device is None else device, loader.pin_memory)
    conditions = TrialConditions(loader, trainer, options.cap(), trial_seconds)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.closing(conditions), generators_restored(), torch.random.fork_rng(gpus, bool(gpus)):
        return _Tuner(conditions, options, progress).run()


class _Tuner:
    def __init__(self, conditions: TrialConditions, options: TuneOptions, progress: bool) -> None:
        self._began = time.monotonic()
        self._conditions, self._options, self._progress = conditions, options, progress
        self._loader, self._trainer = conditions.loader, conditions.trainer
        self._machine = this_machine()
        workers = int(self._loader.num_workers)
        own = setting_of(workers, self._loader.prefetch_factor)
        if is_stream := copies.is_stream(self._loader):
            options = dataclasses.replace(options, max_workers=workers)
        is_tried = not is_tuned(self._loader) and options.admits(own)
        self._space = options.space(self._machine, conditions.epoch_batches, own if is_tried else None)
        if is_stream:
            self._space = dataclasses.replace(self._space, fewest_workers=workers)
        self._history = TrialHistory(has_step=self._trainer.has_step)
        self._store = StoredResults(Home.from_environment().folder)

    def run(self) -> Tuning:
        self._prepare()
        interrupted = False
        try:
            self._search()
        except OutOfTimeError:
            pass
        except KeyboardInterrupt:
            if self._history.best() is None:
                raise
            interrupted = True
        if (best := self._history.best()) is None:
            raise nothing_fits(self._history.summaries()[0])
        if not interrupted and self._is_worth_storing(best):
            self._store.remember(self._machine, self._conditions.traits, best.setting)
        self._store_heat_map(best)
        return self._result(best, interrupted)

    def _prepare(self) -> None:
        options, conditions = self._options, self._conditions
        trials = len(self._space.grid()) if options.search == "grid" else _MOST_FAST_TRIALS
        total_s = min(options.budget_s, trials * options.trial_seconds * _TRIAL_OVERHEAD)
        self._say(f"Tuning for up to about {total_s:,.0f} s. Ctrl-C stops with the best so far.")
        conditions.prepare(self._space, total_s, self._say)
        if conditions.needs_workers:
            self._space = dataclasses.replace(self._space, fewest_workers=1)
        self._say(result.HEADING)

    def _search(self) -> None:
        for setting in self._settings():
            is_needed = setting in self._history.references and not self._history.runs(setting)
            may_stop = not is_needed and self._history.best() is not None
            deadline = self._began + self._budget_s() if may_stop else math.inf
            if time.monotonic() >= deadline:
                return
            self._history.add(trial := self._conditions.run(setting, deadline))
            self._say(result.row(trial, self._history.runs(setting)))

    def _budget_s(self) -> float:
        """Return the time budget. Spawned workers take seconds to start, which would use up the default."""
        budget_s, context = self._options.budget_s, self._loader.multiprocessing_context or multiprocessing
        method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        if self._options.seconds or method == "fork":
            return budget_s
        return budget_s + min(sum(trial.startup_s for trial in self._history.trials), _MOST_STARTING_S)

    def _settings(self) -> Iterator[Setting]:
        if self._options.search == "grid":
            return strategies.grid(self._space, self._history)
        traits = self._conditions.traits
        stored = self._store.recall(self._machine, traits) if self._is_for_full_speed() else None
        guess = self._space.guess(traits, self._conditions.step_s)
        return strategies.fast(self._space, self._history, guess, stored)

    def _is_for_full_speed(self) -> bool:
        return not self._trainer.has_step and not copies.is_stream(self._loader)

    def _is_worth_storing(self, best: Trial) -> bool:
        """Whether the search was for full speed, and no limit may have kept it from a better setting."""
        space, cpus = self._space, self._machine.cpus
        wanted = min(most_useful_workers(cpus), round(workers_to_fill(cpus, self._conditions.traits)))
        return (
            self._is_for_full_speed()
            and self._history.explored
            and not any(trial.stopped for trial in self._history.trials)
            and space.most_workers >= wanted
            and not best.prefetch_factor == space.most_prefetch < MOST_PREFETCH
        )

    def _store_heat_map(self, best: Trial) -> None:
        key = identity_of(LoaderConfig.of(self._loader), SampleNumbering(self._loader.dataset).length)
        heat_map = HeatMap(key, time.time(), self._history.cells(best.setting))
        store_heat_map(Home.from_environment().folder, heat_map)

    def _result(self, best: Trial, interrupted: bool) -> Tuning:
        history = self._history
        remarks = list(notes_about(best, self._loader, self._conditions, self._trainer.has_step))
        if (own := self._space.own) is None:
            why = 'is "auto"' if is_tuned(self._loader) else "exceeds max_workers or max_prefetch"
            remarks.append(f"Your own setting was not timed, because it {why}.")
        if history.confirmed:
            remarks.append("A stored answer for a similar dataset was confirmed.")
        if interrupted or not history.explored:
            remarks.append(f"{'Ctrl-C' if interrupted else 'The time budget'} ended the search early.")
        return Tuning(
            best=best,
            baseline=history.summary(self._space.baseline),
            own=history.summary(own) if own else None,
            trials=tuple(history.trials),
            search=self._options.search,
            seconds=time.monotonic() - self._began,
            complete=history.explored and not interrupted,
            interrupted=interrupted,
            confirmed=history.confirmed,
            machine=self._machine,
            traits=self._conditions.traits,
            notes=tuple(remarks),
            _original=self._loader,
        )

    def _say(self, line: str) -> None:
        if self._progress and sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)


def notes_about(
    best: Trial, loader: TorchLoader[Any], conditions: TrialConditions, has_step: bool
) -> Iterator[str]:
    """Yield what a user should know about a result, beyond its figures."""
    yield conditions.describe()
    if copies.is_stream(loader):
        yield "An IterableDataset's output depends on the number of workers, so that was left as it is."
    if conditions.needs_workers:
        yield f"It was only tried with workers. {conditions.needs_workers}"
    if dropped := copies.dropped_arguments(loader, best.setting):
        yield f"Without workers, leave out {', '.join(['prefetch_factor', *dropped])}."
    if has_step and best.waited > _STARVED:
        yield f"No setting kept the step fed: it still waits for {best.waited:.0%} of the time."
    if (growth := conditions.growth.get(best.setting, 0.0)) > _GROWING * max(1, best.num_workers):
        yield (
            f"Memory was still growing by {format_size(growth)} a second when the trial ended, so an "
            "epoch may need more. Longer trials would show where it stops."
        )
    if best.num_workers and conditions.epoch_batches and not loader.persistent_workers:
        epoch_s = conditions.epoch_batches * conditions.batch_samples / best.rate
        first_batch_s = best.num_workers * conditions.batch_samples / best.rate
        if best.startup_s - first_batch_s > _COSTLY_START * epoch_s:
            yield f"An epoch takes {epoch_s:.2g} s, so start-up matters. Try persistent_workers=True."

"""The trials so far, and what follows from them."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from potluck.stored.heat_maps import Cell
from potluck.stored.tunings import Setting

TIE = 0.025  # Half of the 5% that a search may lose; noise gets the other half.

_FED = 0.02  # Of its time, what a step that is kept fed may spend waiting.
_UNSTEADY = 0.04  # A relative spread above which the CPU used says more than the rate does.
_CAUTION = 0.1  # In standard errors.


@dataclass(frozen=True)
class Trial:
    """One run of one setting. A trial that was `stopped` has no rate."""

    num_workers: int
    prefetch_factor: int | None
    rate: float = 0.0  # Samples a second, after start-up.
    spread: float = 0.0  # The rate's standard error.
    startup_s: float = 0.0  # Until the first batch.
    peak_memory: int = 0  # Bytes of private memory in all its processes, and of batches in flight.
    cpu: float = 0.0  # Cores that loading kept busy.
    waited: float = 1.0  # The share of the time that the trainer waited for batches.
    stopped: str | None = None  # What was running out: "memory", "shared memory" or "open files".

    @property
    def setting(self) -> Setting:
        return Setting(self.num_workers, self.prefetch_factor)

    @property
    def is_unsteady(self) -> bool:
        return self.spread > _UNSTEADY * self.rate

    @property
    def is_fed(self) -> bool:
        return self.waited <= _FED


def setting_of(workers: int, prefetch_factor: int | None) -> Setting:
    return Setting(workers, prefetch_factor if workers else None)


def cost(setting: Setting) -> tuple[int, int]:
    """Return the key that sorts settings with the cheapest first."""
    return setting.workers, setting.prefetch_factor or 0


class TrialHistory:
    """Every trial of a search, with a summary for each setting and their ranking."""

    def __init__(self, trials: Iterable[Trial] = (), has_step: bool = False) -> None:
        self.trials: list[Trial] = []
        self.references: list[Setting] = []  # The best setting may be no slower than any of these.
        self._has_step = has_step
        self.explored = False  # Whether the search has nothing left to do but repeat close calls.
        self.confirmed = False  # Whether it ended by confirming a stored answer.
        self._runs: dict[Setting, list[Trial]] = {}
        self._summaries: dict[Setting, Trial] = {}
        self._stopped: list[Setting] = []
        self._cpu_s = 0.0  # For a sample, in the typical trial.
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        runs = self._runs.setdefault(trial.setting, [])
        runs.append(trial)
        self._summaries[trial.setting] = _summary(runs)
        if trial.stopped:
            self._stopped.append(trial.setting)
        elif trial.rate:
            self._cpu_s = statistics.median(run.cpu / run.rate for run in self.trials if run.rate)

    def runs(self, setting: Setting) -> int:
        return len(self._runs.get(setting, ()))

    def summary(self, setting: Setting) -> Trial | None:
        """Return all of a setting's runs, averaged into one trial."""
        return self._summaries.get(setting)

    def summaries(self) -> list[Trial]:
        return [self._summaries[setting] for setting in sorted(self._summaries, key=cost)]

    def cells(self, chosen: Setting) -> list[Cell]:
        """Return each setting's rate, for a heat map."""
        return [
            Cell(int(one.num_workers), int(one.prefetch_factor or 0), float(one.rate), one.setting == chosen)
            for one in self.summaries()
        ]

    def rate(self, setting: Setting) -> float:
        """Return a setting's rate, or zero if it is too large or has not run."""
        summary = self.summary(setting)
        return summary.rate if summary and not self.is_too_large(setting) else 0.0

    def is_too_large(self, setting: Setting) -> bool:
        """Whether this setting, or one that is larger in neither respect, was stopped."""
        workers, prefetch = cost(setting)
        return any(w <= workers and p <= prefetch for w, p in map(cost, self._stopped))

    def usable(self) -> list[Trial]:
        """Return the summaries that have a rate, the cheapest first."""
        return [summary for summary in self.summaries() if self.rate(summary.setting)]

    def score(self, trial: Trial) -> float:
        """Return the rate by which settings are ranked.

        Batches held up behind a slow one make a short trial's rate unsteady, but not the work that was done.
        So such a rate is moved, within its error, to what its CPU use implies, and then counted a little low.
        """
        if not trial.is_unsteady:
            return trial.rate
        implied = trial.cpu / self._cpu_s if self._cpu_s else trial.rate
        low, high = trial.rate - 2 * trial.spread, trial.rate + 2 * trial.spread
        return max(low, min(high, implied)) - _CAUTION * trial.spread

    def fastest(self) -> Trial | None:
        return max(self.usable(), key=self.score, default=None)

    def tie_score(self) -> float:
        """Return the lowest score that ties with the fastest setting's."""
        fastest = self.fastest()
        return self.score(fastest) - TIE * fastest.rate if fastest else math.inf

    def best(self) -> Trial | None:
        """Return the answer: the cheapest tie among the settings that measured no slower than a reference.

        A step that is kept fed sets the rate itself, so any setting that feeds it will do.
        """
        least = max(map(self.rate, self.references), default=0.0)
        good = [one for one in self.usable() if one.rate >= least or (self._has_step and one.is_fed)]
        return self.cheapest_tie(good) or max(good, key=self.score, default=None)

    def cheapest_tie(self, among: list[Trial] | None = None) -> Trial | None:
        """Return the cheapest of the settings that tie or, if its rate is unsteady, the middle one.

        A short trial overrates a setting that only just copes with slow samples: its queue starts empty.
        """
        tie_score = self.tie_score()
        ties = [summary for summary in among or self.usable() if self.score(summary) >= tie_score]
        return ties[len(ties) // 2 if ties[0].is_unsteady else 0] if ties else None


def _summary(runs: list[Trial]) -> Trial:
    if stopped := next((run for run in runs if run.stopped), None):
        return stopped
    rates = [run.rate for run in runs]
    within = math.hypot(*(run.spread for run in runs)) / len(runs)
    between = statistics.stdev(rates) / math.sqrt(len(runs)) if len(runs) > 1 else 0.0
    return Trial(
        runs[0].num_workers,
        runs[0].prefetch_factor,
        rate=statistics.fmean(rates),
        spread=max(within, between),
        startup_s=statistics.median(run.startup_s for run in runs),
        peak_memory=max(run.peak_memory for run in runs),
        cpu=statistics.fmean(run.cpu for run in runs),
        waited=statistics.fmean(run.waited for run in runs),
    )

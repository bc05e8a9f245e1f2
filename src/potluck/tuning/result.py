"""What `tune` returns."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from potluck.machine.sizes import format_size
from potluck.stored.tunings import Machine, Traits
from potluck.tuning.search.history import Trial, TrialHistory
from potluck.tuning.trials import copies

FORMAT = 1

_NAMES = ("workers", "prefetch", "samples/s", "±", "start-up", "memory", "CPUs", "runs")
_WIDTHS = (7, 8, 11, 6, 8, 8, 5, 4)
HEADING = "  ".join(map(str.rjust, _NAMES, _WIDTHS))


@dataclass(frozen=True, repr=False)
class Tuning:
    """The setting that `tune` chose, and the trials behind it. It prints as a table.

    Attributes:
        best: The chosen setting's runs, as one.
        baseline: Likewise for half of the cores with a prefetch factor of 2. None if it was never reached.
        own: Likewise for the loader's own setting. None if it was not timed.
        trials: Every run, in order.
        complete: False if Ctrl-C or the time budget ended the search early.
        confirmed: Whether a stored answer was confirmed, so that no full search was needed.
    """

    best: Trial
    baseline: Trial | None
    own: Trial | None
    trials: tuple[Trial, ...]
    search: str
    seconds: float
    complete: bool
    interrupted: bool
    confirmed: bool
    machine: Machine
    traits: Traits
    notes: tuple[str, ...]
    _original: TorchLoader[Any] = field(compare=False)

    @property
    def num_workers(self) -> int:
        return self.best.num_workers

    @property
    def prefetch_factor(self) -> int | None:
        return self.best.prefetch_factor

    @property
    def gain(self) -> float | None:
        """The chosen setting's rate over the baseline's. None if the baseline has no rate."""
        return self.best.rate / self.baseline.rate if self.baseline and self.baseline.rate else None

    @property
    def own_gain(self) -> float | None:
        """The chosen setting's rate over that of the loader's own. None if that has no rate."""
        return self.best.rate / self.own.rate if self.own and self.own.rate else None

    @property
    def arguments(self) -> str:
        """What to paste into the call of `DataLoader`."""
        prefetch = f", prefetch_factor={self.prefetch_factor}" if self.num_workers else ""
        return f"num_workers={self.num_workers}{prefetch}"

    def loader(self) -> Any:
        """Return a new loader with the original's class, dataset, sampler and options, and this setting."""
        return copies.with_setting(self._original, self.best.setting)

    def to_json(self) -> str:
        head = {name: getattr(self, name) for name in ("num_workers", "prefetch_factor", "gain", "own_gain")}
        rest = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.compare}
        return json.dumps({"format": FORMAT} | head | rest, default=dataclasses.asdict)

    def __str__(self) -> str:
        history = TrialHistory(self.trials)
        rows = [
            row(trial, history.runs(trial.setting)) + self._labels(trial) for trial in history.summaries()
        ]
        gains = {"your own setting": self.own_gain, "the baseline": self.gain}
        times = "".join(f", {gain:.2f} times {name}" for name, gain in gains.items() if gain)
        best = f"{self._title.capitalize()}: {format_rate(self.best.rate)} samples/s{times}, with"
        return "\n".join([HEADING, *rows, "", *self.notes, "", best, f"    {self.arguments}"])

    __repr__ = __str__

    @property
    def _title(self) -> str:
        """What to call the choice. One that keeps a step fed may have measured a little slower."""
        return "best" if min(self.gain or 1, self.own_gain or 1) >= 1 else "enough"

    def _labels(self, trial: Trial) -> str:
        named = {self._title: self.best, "yours": self.own, "baseline": self.baseline}
        labels = [name for name, one in named.items() if one == trial]
        return f"  <- {', '.join(labels)}" if labels else ""


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def row(trial: Trial, runs: int) -> str:
    setting = (str(trial.num_workers), str(trial.prefetch_factor or "-"))
    if trial.stopped:
        return f"{_line(setting)}  stopped at {format_size(trial.peak_memory)}: short of {trial.stopped}"
    speed = (format_rate(trial.rate), f"{trial.spread / trial.rate:.1%}", f"{trial.startup_s:.2f} s")
    return _line((*setting, *speed, format_size(trial.peak_memory), f"{trial.cpu:.1f}", str(runs)))


def _line(cells: tuple[str, ...]) -> str:
    return "  ".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=False))

"""The arguments of `tune`, checked before anything runs."""

import math
from dataclasses import dataclass

from potluck.machine.memory import available_memory
from potluck.machine.sizes import parse_size
from potluck.stored.tunings import Machine, Setting
from potluck.tuning.search.space import MOST_PREFETCH, SearchSpace, most_useful_workers

FAST_S = 25.0


@dataclass(frozen=True)
class TuneOptions:
    """The limits and the kind of a search."""

    search: str
    memory: int | str | None
    seconds: float | None
    trial_seconds: float
    max_workers: int | None
    max_prefetch: int

    def __post_init__(self) -> None:
        if self.search not in ("fast", "grid"):
            raise ValueError(f"search must be 'fast' or 'grid', but got {self.search!r}.")
        if self.seconds is not None:
            _check_time("seconds", self.seconds)
        _check_time("trial_seconds", self.trial_seconds)
        if self.max_workers is not None:
            _check_count("max_workers", self.max_workers, 0)
        _check_count("max_prefetch", self.max_prefetch, 1)

    @property
    def budget_s(self) -> float:
        return self.seconds or (FAST_S if self.search == "fast" else math.inf)

    def cap(self) -> int | None:
        if self.memory is None:
            return None
        text = f"{self.memory:.0f}" if isinstance(self.memory, float) else str(self.memory)
        if not (cap := parse_size(text, "memory").of(available_memory())):
            raise ValueError(f"memory={self.memory!r} leaves no room for a loader.")
        return cap

    def space(self, machine: Machine, epoch_batches: int | None, own: Setting | None) -> SearchSpace:
        most = self.max_workers
        if most is None:
            most = most_useful_workers(machine.cpus) if self.search == "fast" else math.ceil(machine.cpus)
        most = min(most, epoch_batches or most)  # Any more would have nothing to do.
        return SearchSpace(machine.cpus, most, self.max_prefetch, gpus=len(machine.devices), own=own)

    def admits(self, setting: Setting) -> bool:
        """Whether a setting is within the limits that the user has given. The default ones don't count."""
        is_too_deep = (setting.prefetch_factor or 0) > self.max_prefetch != MOST_PREFETCH
        return not is_too_deep and (self.max_workers is None or setting.workers <= self.max_workers)


def _check_time(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, but got {value!r}.")


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, but got {value!r}.")

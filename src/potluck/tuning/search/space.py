"""The settings that a search may try, and where the dataset's traits say it should start."""

import math
from dataclasses import dataclass

from potluck.stored.tunings import Setting, Traits
from potluck.tuning.search.history import cost, setting_of

USUAL_PREFETCH = 2
MOST_PREFETCH = 8

_MOST_WORKERS_A_CPU = 16
_MOST_WORKERS = 512


def most_useful_workers(cpus: float) -> int:
    """Return the most workers that a search tries, unless it is told otherwise."""
    return max(math.ceil(cpus), min(_MOST_WORKERS, math.ceil(cpus) * _MOST_WORKERS_A_CPU))


def workers_to_fill(cpus: float, traits: Traits) -> float:
    """Return how many workers keep the CPUs busy, given that each spends part of its time waiting."""
    return cpus * (traits.cpu_s + traits.wait_s) / max(traits.cpu_s, 1e-9)


@dataclass(frozen=True)
class SearchSpace:
    """The bounds of a search on one machine."""

    cpus: float
    most_workers: int
    most_prefetch: int = MOST_PREFETCH
    fewest_workers: int = 0
    gpus: int = 0
    own: Setting | None = None  # The loader's own setting, unless the user's limits rule it out.

    def nearest(self, workers: float, prefetch_factor: int | None = None) -> Setting:
        count = round(max(self.fewest_workers, min(self.most_workers, workers)))
        return setting_of(count, min(self.most_prefetch, prefetch_factor or USUAL_PREFETCH))

    @property
    def baseline(self) -> Setting:
        """The setting to compare with, as in DPT: half of the cores, and a prefetch factor of 2."""
        return self.nearest(max(1, self.cpus // 2))

    @property
    def references(self) -> list[Setting]:
        """The settings that every search tries, and that its answer must not be slower than."""
        return sorted({self.baseline, self.own or self.baseline}, key=cost)

    def grid(self) -> list[Setting]:
        """Return every setting, the cheapest first, so that running out of memory rules out what follows."""
        stride = max(1, self.gpus)
        counts = {*range(0, self.most_workers + 1, stride), self.fewest_workers, self.most_workers}
        return [
            setting_of(workers, prefetch)
            for workers in sorted(counts)
            if workers >= self.fewest_workers
            for prefetch in (range(1, self.most_prefetch + 1) if workers else [None])
        ]

    def guess(self, traits: Traits, step_s: float = 0.0) -> Setting:
        """Return the setting to start from. `step_s` is the training step's time for each sample."""
        workers = workers_to_fill(self.cpus, traits)
        if step_s:
            workers = min(workers, math.ceil((traits.cpu_s + traits.wait_s) / step_s))
        return self.nearest(max(1, workers))

"""What the controller measures, window by window, and what follows from it by Little's law. Pure."""

import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from potluck.stored.tunings import Traits

_SHORTEST_WINDOW_S = 0.5
_FEWEST = 2  # Batches, and steps, in a window.
_MOST_OF_A_ROUND = 0.75  # The first batches to come in are the quickest, and would give a false median.
_LONG_BATCH_S = 1.0  # Beside this, being cold makes little difference, and another round is long to wait.
_NEW_COST, _NEW_STEP = 1.5, 5.0  # The factors at which the load has changed, and is not just noisy.
_OVERLAP = 0.2  # A batch that began this little of a typical one before a change counts as after it.
_INSTANT_S = 1e-6


class BatchCost(NamedTuple):
    """The time and the memory that one batch took in its worker."""

    began: float  # By `perf_counter`, which on Linux is the clock of the controller's `monotonic`.
    wall_s: float
    cpu_s: float
    queued_s: float  # Ready to run, with no CPU free. More workers only add to this.
    samples: int
    batch_bytes: int
    cold: bool  # The worker's first of the epoch, which also pays for imports, handles and page faults.

    @property
    def service_s(self) -> float:
        """The time that the batch would have taken with a CPU to itself."""
        return max(self.wall_s - self.queued_s, self.cpu_s, _INSTANT_S)


@dataclass(frozen=True)
class Load:
    """The mean cost of a batch and of a training step, over one or more windows."""

    batches: int
    steps: int
    cpu_s: float
    wait_s: float  # Off the CPU and not for one: storage, locks, sleep.
    queued_s: float
    samples: float
    step_s: float  # How long the trainer takes over a batch.
    # These are the last window's.
    typical_s: float  # The median service time, which a rare slow sample doesn't move.
    starved: float  # The share of its time that the trainer waited.
    busy: float  # How many workers were at work, on average.

    @staticmethod
    def pooled(loads: Sequence["Load"], recent: int) -> "Load":
        """Average the costs over all the windows, to include rare ones, and the rest over the `recent`."""
        latest = loads[-recent:]
        return replace(
            loads[-1],
            cpu_s=_mean((load.cpu_s, load.batches) for load in loads),
            wait_s=_mean((load.wait_s, load.batches) for load in loads),
            samples=_mean((load.samples, load.batches) for load in loads),
            queued_s=_mean((load.queued_s, load.batches) for load in latest),
            step_s=_mean((load.step_s, load.steps) for load in latest),
        )

    @property
    def wall_s(self) -> float:
        return self.service_s + self.queued_s

    @property
    def service_s(self) -> float:
        return self.cpu_s + self.wait_s

    def is_unlike(self, other: "Load") -> bool:
        same_cost = are_alike(self.typical_s, other.typical_s)
        return not (same_cost and are_alike(self.step_s, other.step_s, _NEW_STEP))

    @property
    def workers_to_feed(self) -> float:
        """How many workers must be at work, on average, for the trainer never to wait."""
        return self.wall_s / self.step_s

    def rate(self, workers: int) -> float:
        """Return the batches a second, if the prefetch depth is no obstacle."""
        return min(1 / self.step_s, workers / self.wall_s)

    def traits(self, batch_bytes: int) -> Traits:
        return Traits(self.cpu_s / self.samples, self.wait_s / self.samples, batch_bytes)


def are_alike(one_s: float, other_s: float, factor: float = _NEW_COST) -> bool:
    return 1 / factor < one_s / other_s < factor


def _mean(weighted: Iterable[tuple[float, int]]) -> float:
    values, weights = zip(*weighted, strict=True)
    return float(sum(map(operator.mul, values, weights)) / sum(weights))


@dataclass
class Window:
    """The measurements of one period. It spans a round of the workers, so that bursts don't skew it."""

    costs: list[BatchCost] = field(default_factory=list)
    epochs: int = 0
    steps: int = 0
    step_s: float = 0.0
    waited_s: float = 0.0
    elapsed_s: float = 0.0  # In epochs. Unlike the two above, it includes start-up and pauses.

    def load(self, since: float, last: Load | None) -> Load | None:
        """Return the window's load, or None until it has seen enough. The workers last changed at `since`."""
        if self.elapsed_s < _SHORTEST_WINDOW_S or self.steps < _FEWEST:
            return None
        long = last is not None and last.typical_s > _LONG_BATCH_S
        costs = [cost for cost in self.costs if long or not cost.cold]
        if len(costs) < _FEWEST and self.epochs >= _FEWEST:  # So short that no worker makes two batches.
            costs = self.costs
        lead_s = _OVERLAP * last.typical_s if last else 0
        current = [cost.service_s for cost in costs if cost.began >= since - lead_s]
        if len(current) < _FEWEST:
            return None
        load = self._load(costs, statistics.median(current))
        enough = self.elapsed_s >= load.typical_s and len(current) >= _MOST_OF_A_ROUND * load.busy
        return load if enough else None

    def _load(self, costs: list[BatchCost], typical_s: float) -> Load:
        count, active_s = len(costs), max(self.step_s + self.waited_s, _INSTANT_S)
        cpu_s = sum(cost.cpu_s for cost in costs) / count
        return Load(
            batches=count,
            steps=self.steps,
            cpu_s=max(cpu_s, _INSTANT_S),
            wait_s=max(sum(cost.service_s for cost in costs) / count - cpu_s, 0),
            queued_s=sum(max(cost.wall_s - cost.service_s, 0) for cost in costs) / count,
            samples=max(sum(cost.samples for cost in costs) / count, 1),
            step_s=max(self.step_s / self.steps, _INSTANT_S),
            typical_s=typical_s,
            starved=self.waited_s / active_s,
            busy=sum(cost.wall_s for cost in self.costs) / active_s,
        )

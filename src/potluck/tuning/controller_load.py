"""What the controller measures, window by window, and what follows from it by Little's law. Pure."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from potluck.tuning.stored import Traits

_SHORTEST_WINDOW_S = 0.5
_FEWEST = 2  # Batches, and steps, in a window.
_PLENTY = 16  # Batches for a median.
_INSTANT_S = 1e-6


class Effort(NamedTuple):
    """What one batch took of its worker."""

    began: float
    wall_s: float
    cpu_s: float
    queued_s: float  # Ready to run, with no CPU free. More workers only add to this.
    samples: int
    batch_bytes: int
    cold: bool  # The worker's first of the epoch, which also pays for imports, handles and page faults.

    @property
    def service_s(self) -> float:
        """What it would have taken with a CPU to itself."""
        return max(self.wall_s - self.queued_s, self.cpu_s, _INSTANT_S)


@dataclass(frozen=True)
class Load:
    """Means for one batch, over some windows."""

    batches: int
    steps: int
    wall_s: float
    cpu_s: float
    wait_s: float  # Off the CPU and not for one: storage, locks, sleep.
    samples: float
    step_s: float  # How long the trainer takes over a batch.
    # These are the last window's.
    typical_s: float  # The median service time, which a rare slow sample doesn't move.
    starved: float  # The share of its time that the trainer waited.
    busy: float  # How many workers were at work, on average.

    @staticmethod
    def pooled(loads: Sequence["Load"], recent: int) -> "Load":
        """Costs need a long memory, to include the rare ones. The step is that of the `recent` windows."""
        batches, steps = sum(load.batches for load in loads), sum(load.steps for load in loads[-recent:])
        wall_s, cpu_s, wait_s, samples = (
            sum(getattr(load, name) * load.batches for load in loads) / batches
            for name in ("wall_s", "cpu_s", "wait_s", "samples")
        )
        step_s, last = sum(load.step_s * load.steps for load in loads[-recent:]) / steps, loads[-1]
        return Load(
            batches, steps, wall_s, cpu_s, wait_s, samples, step_s, last.typical_s, last.starved, last.busy
        )

    @property
    def workers_to_feed(self) -> float:
        """How many must be at work, on average, for the trainer never to wait."""
        return self.wall_s / self.step_s

    @property
    def waiting_per_cpu(self) -> float:
        return self.wait_s / self.cpu_s

    def rate(self, workers: int) -> float:
        """Batches a second, if the prefetch depth is no obstacle."""
        return min(1 / self.step_s, workers / self.wall_s)

    def traits(self, batch_bytes: int) -> Traits:
        return Traits(self.cpu_s / self.samples, self.wait_s / self.samples, batch_bytes)


@dataclass
class Window:
    """Lasts at least one round of the workers, so it is the same whether batches come evenly or in bursts."""

    efforts: list[Effort] = field(default_factory=list)
    epochs: int = 0
    steps: int = 0
    step_s: float = 0.0
    waited_s: float = 0.0
    elapsed_s: float = 0.0  # In epochs. Unlike the two above, it includes start-up and pauses.

    def load(self, since: float) -> Load | None:
        """None until it has seen enough. The workers last changed at `since`."""
        if self.elapsed_s < _SHORTEST_WINDOW_S or self.steps < _FEWEST:
            return None
        efforts = [effort for effort in self.efforts if not effort.cold]
        if len(efforts) < _FEWEST and self.epochs >= _FEWEST:  # So short that no worker makes two batches.
            efforts = self.efforts
        current = [effort.service_s for effort in efforts if effort.began >= since]
        if len(current) < _FEWEST:
            return None
        load = self._load(efforts, statistics.median(current))
        enough = self.elapsed_s >= load.typical_s and len(current) >= min(load.busy / 2, _PLENTY)
        return load if enough else None

    def _load(self, efforts: list[Effort], typical_s: float) -> Load:
        count, active_s = len(efforts), max(self.step_s + self.waited_s, _INSTANT_S)
        cpu_s = sum(effort.cpu_s for effort in efforts) / count
        return Load(
            batches=count,
            steps=self.steps,
            wall_s=max(sum(effort.wall_s for effort in efforts) / count, _INSTANT_S),
            cpu_s=max(cpu_s, _INSTANT_S),
            wait_s=max(sum(effort.service_s for effort in efforts) / count - cpu_s, 0),
            samples=max(sum(effort.samples for effort in efforts) / count, 1),
            step_s=max(self.step_s / self.steps, _INSTANT_S),
            typical_s=typical_s,
            starved=self.waited_s / active_s,
            busy=sum(effort.wall_s for effort in self.efforts) / active_s,
        )

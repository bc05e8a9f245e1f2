"""Choosing workers and prefetch depth while a job trains. Pure: time and limits come in as arguments.

It wants enough workers to feed the trainer, but no more than keep its CPUs busy, fit its memory and repay
their start; and enough depth for the others to carry on through the slowest batch. It grows as soon as the
trainer waits, and shrinks only when several windows in a row agree.
"""

import math
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from potluck.loader.autoscale.contention import ContentionDetector
from potluck.loader.autoscale.footprints import Footprints
from potluck.loader.autoscale.load import BatchCost, Load, Window
from potluck.loader.config.limits import MOST_DEPTH
from potluck.stored.tunings import Setting, Traits

_MOST_PREFETCH = 64
_IN_USE = 2  # Batches that the trainer holds.
_STARVED = 0.02
_BUSY = 0.5  # With fewer of the workers at work, it is not for want of them that the trainer waits.
_COST_WINDOWS, _STEP_WINDOWS, _SLOWEST_WINDOWS = 20, 3, 60
_PATIENCE, _MOST_PATIENCE = 4, 24  # Windows before shrinking.
_SETTLED_WINDOWS = 10
_DEPTH_MARGIN = 1.25
_ROOM_TO_GROW = 0.96  # Of the memory. The rest keeps a new worker from being retired at once.
_CROWDED_S = 1.0
_MOST_IN_FLIGHT = 0.25  # Of the memory, for batches beyond two a worker.


class _Slack(NamedTuple):
    spare_share: float  # Workers beyond those that feed the trainer, as a share of them
    most_spare: float  # and at most.
    per_cpu: float  # Workers for each CPU, if they never wait.
    per_waiting: float  # For each worker that waits on average,
    per_deviation: float  # and for its spread: waits come at random, and would leave a CPU idle now and then.


# It grows to the first and shrinks to the second. Between them it stays, so noise doesn't move it.
_ENOUGH, _PLENTY = _Slack(0.1, 0.25, 1.0, 1.2, 2.0), _Slack(0.2, 0.55, 1.15, 1.8, 3.0)
_NEGLIGIBLE_CPUS, _NEGLIGIBLE_COVER = 0.2, 0.6  # Not worth rounding up to another worker.


class Limits(NamedTuple):
    """The most CPUs, memory and workers that the controller may use."""

    cpus: float
    memory: float  # For the workers and their batches, including what they hold.
    workers: int


class Controller:
    """Chooses `workers` and `prefetch` from measurements. What it learns lasts across a loader's epochs."""

    def __init__(self, workers: int, prefetch: int, recall: Callable[[Traits], Setting | None]) -> None:
        """`prefetch` is also the least that it chooses, memory permitting."""
        self.workers, self.prefetch = workers, prefetch
        self.footprints = Footprints()
        self.spare_depth = math.inf  # Batches beyond `depth` that would fit in memory.
        self.start_s = 0.0  # What it costs to start a worker.
        self.epoch_batches: int | None = None  # If known.
        self.restarts = False  # Whether each epoch starts its own workers.
        self._least_prefetch = self._wanted_prefetch = prefetch
        self._recall: Callable[[Traits], Setting | None] | None = recall
        self._window, self._contention = Window(), ContentionDetector()
        self._loads: list[Load] = []
        self._load: Load | None = None
        self._slowest: deque[float] = deque(maxlen=_SLOWEST_WINDOWS)
        self._batch_bytes = self._pinned_bytes = 0
        self._most_pinned = 0  # Batches that have been pinned at one time.
        self._since: float | None = -math.inf  # None while workers are starting or leaving.
        self._surplus: list[int] = []  # What would have done, in each of the last windows.
        self._patience, self._has_shrunk = _PATIENCE, False
        self._crowded_at = math.inf  # Since when fewer workers seem to fit.
        self._steady = 0  # Windows at full speed with no change.

    @property
    def depth(self) -> int:
        return min(self.workers * self.prefetch, MOST_DEPTH)

    @property
    def _batch_memory(self) -> int:
        """The memory of a batch in flight. While the trainer pauses, a pinned one keeps its buffer too."""
        return self._batch_bytes + self._pinned_bytes

    def record_batch(self, cost: BatchCost) -> None:
        self._window.costs.append(cost)
        self._batch_bytes = max(cost.batch_bytes, self._batch_bytes * 63 // 64)

    def record_pinned(self, size: int, waiting: int) -> None:
        """Record that a batch took `size` bytes of page-locked memory, where `waiting` batches now are.

        torch never frees those blocks. As many as the depth can use are memory that the loader holds.
        """
        self._pinned_bytes = max(size, self._pinned_bytes * 63 // 64)
        self._most_pinned = max(self._most_pinned, waiting)
        self.footprints.pinned = min(self._most_pinned, self.depth) * self._pinned_bytes

    def record_step(self, step_s: float) -> None:
        """Record the trainer's time between two batches of an epoch.

        Workers gain nothing from a pause once they have filled the queue, so it counts only up to then.
        """
        window = self._window
        wall_s = self._load.wall_s if self._load else window.costs[-1].wall_s if window.costs else step_s
        window.steps += 1
        window.step_s += min(step_s, wall_s * max(self.prefetch, 2))
        window.elapsed_s += step_s

    def record_wait(self, waited_s: float, first: bool) -> None:
        """Record a wait for a batch. That for an epoch's `first` is start-up, which no setting removes."""
        self._window.elapsed_s += waited_s
        self._window.epochs += first
        self._window.waited_s += 0 if first else waited_s

    def decide(self, now: float, limits: Limits, is_applied: bool) -> None:
        """Update the choices. Call it often. `is_applied` says that just the chosen workers are at work."""
        if self._since is None and is_applied:
            self._since = now
        if self._since is not None and (load := self._window.load(self._since, self._load)):
            self._choose(now, self._learn(now, load), limits)
        elif len(self._window.costs) > 8 * MOST_DEPTH and self._since is None:
            self._window = Window()  # A worker's start is taking very long.
        self._resize(max(1, min(self.workers, limits.workers, self._affordable(now, limits.memory))))
        fitting = self._fitting_prefetch(now, limits.memory)
        self.prefetch = int(min(self._wanted_prefetch, fitting))
        self.spare_depth = self.workers * (fitting - self.prefetch)

    def to_recycle(self, active: Collection[int], limits: Limits) -> list[int]:
        """Return the workers to replace for their memory, allowing for the full queue that a pause brings."""
        return self.footprints.to_recycle(active, limits.memory, self.depth + _IN_USE, self._batch_memory)

    def wants(self, now: float, most_workers: int) -> tuple[float, int] | None:
        """Return the CPUs and memory that the job would use if it were alone. None until it has measured."""
        if (load := self._load) is None:
            return None
        workers = min(1.1 * load.workers_to_feed, most_workers, self._worthwhile(load))
        each = self.footprints.size(now) + (self._wanted_prefetch + 1) * self._batch_memory
        memory = math.ceil(min(workers, 2 * self.workers)) * each
        cpus = min(1.1 / load.step_s, workers / load.service_s) * load.cpu_s
        return cpus, int(max(memory, self.footprints.held))

    def settled_setting(self) -> tuple[Traits, Setting] | None:
        """Return the load's traits and the setting for full speed within its CPUs, once that has settled."""
        if self._load is None or self._steady < _SETTLED_WINDOWS:
            return None
        return self._load.traits(self._batch_bytes), Setting(self.workers, self.prefetch)

    def _learn(self, now: float, load: Load) -> Load:
        window, self._window = self._window, Window()
        self._slowest.append(max((cost.wall_s for cost in window.costs if not cost.cold), default=0))
        if self._loads and load.is_unlike(self._loads[-1]):
            self._loads.clear()
        self._loads = [*self._loads, load][-_COST_WINDOWS:]
        self._contention.record_window(now, self.workers, load.typical_s)
        self._load = Load.pooled(self._loads, _STEP_WINDOWS)
        return self._load

    def _choose(self, now: float, load: Load, limits: Limits) -> None:
        before, starved = self.workers, load.starved > _STARVED
        size = self.footprints.size_to_come(now, load.wall_s)
        room = min(limits.workers, max(before, self._fitting(_ROOM_TO_GROW * limits.memory, size)))
        enough = self._workers_for(load, limits.cpus, _ENOUGH)
        recall, self._recall = self._recall, None  # Only after the first window.
        if stored := recall(load.traits(self._batch_bytes)) if recall else None:
            self._resize(max(1, min(stored.workers, room, self._workers_for(load, limits.cpus, _PLENTY))))
        elif min(enough, room) > before and starved and load.busy > _BUSY * before:
            self._grow(min(enough, room), limits.cpus)
        else:
            self._consider_shrinking(self._workers_for(load, limits.cpus, _PLENTY))
        self._choose_prefetch(load, (stored and stored.prefetch_factor) or 1)
        unhindered = min(enough, limits.workers) <= before == self.workers < self._most_for_epoch(load)
        self._steady = self._steady + 1 if unhindered and load.workers_to_feed > 1.5 * before else 0

    def _workers_for(self, load: Load, cpus: float, slack: _Slack) -> int:
        feeding = load.workers_to_feed + min(slack.spare_share * load.workers_to_feed, slack.most_spare)
        waiting = cpus * (load.wait_s / load.cpu_s)
        cover = slack.per_waiting * waiting + slack.per_deviation * math.sqrt(waiting)
        filling = slack.per_cpu * cpus - _NEGLIGIBLE_CPUS + max(0, cover - _NEGLIGIBLE_COVER)
        return max(1, math.ceil(min(feeding, filling, self._worthwhile(load))))

    def _worthwhile(self, load: Load) -> float:
        return min(self._contention.most_workers, self._most_for_epoch(load))

    def _most_for_epoch(self, load: Load) -> float:
        """Return the workers that make an epoch shortest. It takes `workers * start + work / workers`."""
        if (batches := self.epoch_batches) is None:
            return math.inf
        if not (self.restarts and self.start_s):
            return batches
        return min(batches, math.sqrt(batches * load.service_s / self.start_s))

    def _grow(self, workers: int, cpus: float) -> None:
        """Double the workers once the last growth has paid. Add more for idle CPUs, or if growth was free."""
        self._surplus.clear()
        if self._contention.is_undecided:
            return
        if self._has_shrunk:
            self._patience, self._has_shrunk = min(2 * self._patience, _MOST_PATIENCE), False
        longest = 4 * self.workers if self._contention.is_free else min(4 * self.workers, math.ceil(cpus))
        self._contention.record_growth()
        self._resize(min(workers, max(2 * self.workers, longest)))

    def _consider_shrinking(self, plenty: int) -> None:
        if plenty >= self.workers:
            self._surplus.clear()
            return
        self._surplus.append(plenty)
        far_too_many = 2 * max(self._surplus[-_PATIENCE:]) < self.workers
        patience = min(self._patience, 2 * _PATIENCE) if far_too_many else self._patience
        if self._contention.most_workers < self.workers:
            self._resize(plenty)
        elif len(self._surplus) >= patience:
            self._resize(max(self._surplus[-_PATIENCE:]))
            self._has_shrunk = True

    def _resize(self, workers: int) -> None:
        if workers != self.workers:
            self.workers, self._since, self._steady = workers, None, 0
            self._surplus.clear()

    def _choose_prefetch(self, load: Load, stored: int) -> None:
        """Keep in flight all that the trainer could use during the slowest batch: they come in order."""
        needed = (_DEPTH_MARGIN * load.rate(self.workers) * max(self._slowest) + 1) / self.workers
        if not self._wanted_prefetch / 2 < needed <= self._wanted_prefetch or stored > self._wanted_prefetch:
            most = min(_MOST_PREFETCH, max(1, MOST_DEPTH // self.workers))
            self._wanted_prefetch = max(self._least_prefetch, min(max(math.ceil(needed), stored), most))

    def _affordable(self, now: float, memory: float) -> int:
        """Return how many workers may stay. Unreported memory looks lost, so only a real lack is urgent."""
        fitting = self._fitting(memory, self.footprints.size(now))
        self._crowded_at = min(self._crowded_at, now) if fitting < self.workers else math.inf
        lasting = now - self._crowded_at > _CROWDED_S + (self._load.typical_s if self._load else 0)
        lacking = self.footprints.held + self.footprints.growth * self.depth > memory
        return fitting if lasting or lacking else self.workers

    def _fitting(self, memory: float, size: float) -> int:
        """Return how many workers of this size fit, each with two batches in flight and one in the making."""
        each = max(size + 3 * (self._batch_memory + self.footprints.growth), 1)
        return int(min((memory - _IN_USE * self._batch_memory) / each, MOST_DEPTH)) if size else self.workers

    def _fitting_prefetch(self, now: float, memory: float) -> float:
        if not (each := self.workers * (self._batch_memory + self.footprints.growth)):
            return math.inf
        left = memory - self.workers * self.footprints.size(now) - _IN_USE * self._batch_memory - each
        return max(1, min(left / each, 2 + _MOST_IN_FLIGHT * memory / each, MOST_DEPTH))

"""Choosing how many of a cluster's workers a job borrows, and how much of the work stays local. Pure.

It borrows only once the local workers are busy, have stopped growing, and still leave the trainer waiting.
"""

import math
from dataclasses import dataclass

_WINDOW_S, _WINDOW_BATCHES = 0.5, 3
_STARVED = 0.05
_BUSY, _IDLE = 0.6, 0.35  # Of the workers' time.
_ENOUGH, _PLENTY = 1.1, 1.25  # Of the trainer's demand. It grows to the first and shrinks to the second.
_STRIDE = 4  # An actor takes seconds to start, so few rounds must do.
_SHORT_WINDOWS, _HARMFUL_WINDOWS = 2, 6
_PATIENCE, _MOST_PATIENCE = 6, 200  # Windows before giving actors back.
_HOLD_OFF = 120  # Windows before borrowing again, after it did no good.
_WORTH_MOVING = 0.03  # Of the rate. For less, a new weight would move samples between pools in vain.
_LEAST_OWN = 0.02  # Of the samples. With none, nothing would tell what the local workers can do.


@dataclass
class ClusterWindow:
    """The measurements since the last decision."""

    elapsed_s: float = 0.0
    waited_s: float = 0.0
    batches: int = 0
    delivered: int = 0
    local_samples: int = 0  # That the local workers made themselves.
    local_busy_s: float = 0.0  # Including their time for the others.
    remote_samples: int = 0
    remote_busy_s: float = 0.0

    @property
    def is_full(self) -> bool:
        return self.elapsed_s >= _WINDOW_S and self.batches >= _WINDOW_BATCHES and self.local_busy_s > 0

    @property
    def is_starved(self) -> bool:
        return self.waited_s > _STARVED * self.elapsed_s

    @property
    def rate(self) -> float:
        return self.delivered / self.elapsed_s

    @property
    def demand(self) -> float:
        """The samples a second that the trainer would take if it never waited."""
        return self.delivered / max(self.elapsed_s - self.waited_s, 1e-6)


def _loss(weight: float, worth: float, actors: int) -> float:
    """Return the share of the best rate that a wrong weight costs. Too high a weight holds up every actor."""
    return 1 - (weight + actors) / (worth + actors) * min(worth / weight, 1)


class Borrowing:
    """The controller that sets `actors` and `own_weight`. It lasts as long as its loader."""

    def __init__(self) -> None:
        self.actors = 0
        self.own_weight = 1.0  # How many actors the local workers are worth.
        self.window = ClusterWindow()
        self._counts = 0, 0  # The workers and the ready actors at the last decision.
        self._most_workers = 1  # That this machine is known to afford.
        self._alone = 0.0  # The rate before borrowing.
        self._short = self._harmful = 0  # Windows in a row.
        self._surplus: list[int] = []
        self._patience, self._has_shrunk = _PATIENCE, False

    def decide(self, workers: int, ready: int, available: int) -> None:
        """Adjust the actors and the weight if the window is full. Called after each batch."""
        if not (window := self.window).is_full:
            return
        is_steady = self._counts == (workers, ready)
        self._counts, self.window = (workers, ready), ClusterWindow()
        if not is_steady:
            self._short = min(self._short, 0)
            return
        self._most_workers = workers if window.is_starved else max(self._most_workers, workers)
        if not self.actors:
            self._consider_borrowing(window, workers, available)
        elif window.remote_busy_s and ready:
            self._adjust(window, ready, available)
        else:  # They are still starting, or the cluster is full.
            self._consider_giving_back(self.actors if window.is_starved else 0)

    def _consider_borrowing(self, window: ClusterWindow, workers: int, available: int) -> None:
        is_short = window.is_starved and window.local_busy_s > _BUSY * workers * window.elapsed_s
        self._short = self._short + 1 if is_short or self._short < 0 else 0
        if self._short >= _SHORT_WINDOWS and available:
            self._short, self._alone, self.own_weight = 0, window.rate, workers
            lacking = workers * (_ENOUGH * window.demand / max(window.rate, 1e-6) - 1)
            self._grow(min(math.ceil(lacking), _STRIDE * max(workers, 2), available))

    def _adjust(self, window: ClusterWindow, ready: int, available: int) -> None:
        is_harmful = not window.remote_samples or (window.is_starved and window.rate < 0.9 * self._alone)
        busy = window.remote_busy_s / window.elapsed_s  # Actors at work, on average.
        cost_s = window.remote_busy_s / max(window.remote_samples, 1)
        local_rate = self._most_workers * window.local_samples / window.local_busy_s
        self._harmful = self._harmful + 1 if is_harmful else 0
        if self._harmful >= _HARMFUL_WINDOWS:
            self.actors, self._harmful, self._short = 0, 0, -_HOLD_OFF
            return
        worth = local_rate * cost_s
        if _loss(self.own_weight, worth, ready) > _WORTH_MOVING:
            self.own_weight = max((self.own_weight + worth) / 2, _LEAST_OWN * ready)

        def needed(slack: float) -> int:
            return max(0, math.ceil((slack * window.demand - local_rate) * cost_s))

        if window.is_starved and busy > _BUSY * ready and available > ready >= self.actors:
            self._grow(min(max(needed(_ENOUGH), ready + 1), _STRIDE * ready, available))
        elif window.is_starved:  # If the actors idle, the local workers can't take more from them.
            self._consider_giving_back(math.ceil(busy / _BUSY) if busy < _IDLE * ready else self.actors)
        else:
            self._consider_giving_back(needed(_PLENTY))

    def _grow(self, actors: int) -> None:
        self.actors = actors
        self._surplus.clear()
        if self._has_shrunk:
            self._patience, self._has_shrunk = min(2 * self._patience, _MOST_PATIENCE), False

    def _consider_giving_back(self, plenty: int) -> None:
        self._surplus = [*self._surplus, plenty] if plenty < self.actors else []
        if len(self._surplus) >= self._patience:
            self.actors, self._surplus, self._has_shrunk = max(self._surplus), [], True

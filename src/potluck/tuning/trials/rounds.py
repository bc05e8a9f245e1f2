"""Timing a loader by whole rounds, in each of which every worker delivers one batch.

Batches arrive in bursts: with N workers every Nth is slow, and after a slow sample come all that were
prefetched behind it. A clock that starts or stops inside a burst gives a wrong rate.
"""

import itertools
import math
import statistics
from typing import NamedTuple

TRIAL_S = 0.75  # With start-up and a margin for unsteady rates, some twenty trials fit in 25 seconds.

_WARM_UP = 0.15  # Of the trial's length, after the first round.
_PARTS = 5
_STEADY = 0.02  # A relative error above which a trial goes on, up to twice its length.
_BURST, _STALL = 0.25, 2.0  # A round's time, relative to the mean.


class RoundEnd(NamedTuple):
    """The totals at the end of a round."""

    time: float
    samples: int
    waited_s: float


class RoundTimer:
    """Measures a trial's rate, and says when it has enough. Times count from the call of `iter`."""

    def __init__(self, workers: int, prefetch_factor: int | None, seconds: float) -> None:
        self._round = max(1, workers)
        self._backlog = prefetch_factor or 0  # The most rounds that can be ready ahead of their turn.
        self._seconds = self._goal_s = seconds
        self._batches = self._samples = self._overtime = 0
        self._waited_s = 0.0
        self._warm_at = math.inf
        self._ends: list[RoundEnd] = []
        self._extended = False
        self.startup_s = 0.0

    @property
    def started_at(self) -> float | None:
        """When the timed part began. It begins once more if the loader turns out to have been warming up."""
        return self._ends[0].time if self._ends else None

    def tick(self, now: float, samples: int, waited_s: float) -> bool:
        """Note a batch. True once enough has been timed."""
        self.startup_s = self.startup_s if self._batches else now
        self._batches += 1
        self._samples += samples
        self._waited_s += waited_s
        if self._batches % self._round:
            return False
        if self._batches == self._round:
            # After a long first round, a second one would add nothing but its cost.
            self._warm_at = now if now > self._seconds else now + _WARM_UP * self._seconds
        if now >= self._warm_at:
            self._ends.append(RoundEnd(now, self._samples, self._waited_s))
        return self._has_enough()

    def rate(self) -> tuple[float, float]:
        """Return the samples a second, and their standard error."""
        return _rate(self._timed())

    def waited(self) -> float:
        first, *_, last = self._timed()
        return (last.waited_s - first.waited_s) / (last.time - first.time)

    def _has_enough(self) -> bool:
        ends = self._ends
        # One round is enough only if it is a long one.
        if len(ends) < 2 or ends[-1].time - ends[0].time < (self._goal_s if ends[2:] else 2 * self._seconds):
            return False
        if self._overtime < self._backlog and not _BURST <= self._relative_time(len(ends) - 1) <= _STALL:
            self._overtime += 1
            return False
        rate, error = self.rate()
        if error <= _STEADY * rate or self._extended:
            return True
        self._extended, self._overtime = True, 0
        if _was_warming_up(ends):
            del ends[:-1]
            return False
        self._goal_s = 2 * self._seconds
        return ends[-1].time - ends[0].time >= self._goal_s

    def _timed(self) -> list[RoundEnd]:
        """Return the ends of the rounds, without those that were ready before the clock started."""
        most = min(self._backlog, len(self._ends) - 2)
        first = next((n for n in range(most) if self._relative_time(n + 1) >= _BURST), most)
        return self._ends[first:]

    def _relative_time(self, number: int) -> float:
        ends = self._ends
        mean = (ends[-1].time - ends[0].time) / (len(ends) - 1)
        return (ends[number].time - ends[number - 1].time) / mean


def _rate(ends: list[RoundEnd]) -> tuple[float, float]:
    parts = min(_PARTS, len(ends) - 1)
    edges = [ends[part * (len(ends) - 1) // parts] for part in range(parts + 1)]
    paces = [(b.time - a.time) / max(1, b.samples - a.samples) for a, b in itertools.pairwise(edges)]
    error = statistics.stdev(paces) / statistics.fmean(paces) / math.sqrt(parts) if parts > 1 else 0.0
    rate = (ends[-1].samples - ends[0].samples) / (ends[-1].time - ends[0].time)
    return rate, rate * error


def _was_warming_up(ends: list[RoundEnd]) -> bool:
    """Whether the rate was low at first, and has since been steady."""
    if len(later := ends[len(ends) // 2 :]) < 3:
        return False
    rate, error = _rate(later)
    return error <= _STEADY * rate and rate > (1 + 2 * _STEADY) * _rate(ends)[0]

"""Noticing that more workers only queue for the same disk, link or lock. Pure.

There each batch slows in step with the worker count, which to Little's law looks like a need for still more.
"""

import math
import statistics
from typing import NamedTuple

_TELLING_GROWTH = 1.4  # What smaller steps gain is lost in the noise.
_LEAST_GAIN = 0.1  # Of a doubling.
_NO_SLOWDOWN = 1.15
_STRIKES = 2
_TRIAL_WINDOWS = 6  # After so many without growth, a slowdown is no longer put down to it.
_CHANGED = 1.5
_FIRST_HOLD_S, _LONGEST_HOLD_S = 20.0, 640.0


class _Rung(NamedTuple):
    workers: int
    typical_s: float

    def is_as_good_as(self, higher: "_Rung") -> bool:
        growth, slowdown = higher.workers / self.workers, higher.typical_s / self.typical_s
        return growth >= _TELLING_GROWTH and growth / slowdown < 1 + _LEAST_GAIN * min(growth - 1, 1)


def _are_alike(one_s: float, other_s: float) -> bool:
    return 1 / _CHANGED < one_s / other_s < _CHANGED


class ContentionDetector:
    def __init__(self) -> None:
        self._rungs: list[_Rung] = []  # What the current spell of growth has come through, lowest first.
        self._workers = 0
        self._typicals: list[float] = []  # Of the last windows with that many workers and this load.
        self._strikes = 0
        self._held: _Rung | None = None
        self._held_until, self._hold_s = 0.0, _FIRST_HOLD_S

    @property
    def in_doubt(self) -> bool:
        """Whether another window must pass before the last growth is judged."""
        return self._strikes > 0

    @property
    def is_free(self) -> bool:
        """Whether growth has slowed nothing down so far."""
        if not self._rungs:
            return self._hold_s == _FIRST_HOLD_S
        return self._here.typical_s < _NO_SLOWDOWN * self._rungs[-1].typical_s

    @property
    def most_workers(self) -> float:
        return self._held.workers if self._held else math.inf

    @property
    def _here(self) -> _Rung:
        return _Rung(self._workers, statistics.median(self._typicals))

    def record_growth(self) -> None:
        """From the worker count of the last window."""
        self._rungs = [*(rung for rung in self._rungs if rung.workers < self._workers), self._here]

    def record_window(self, now: float, workers: int, typical_s: float) -> None:
        alike = workers == self._workers and _are_alike(typical_s, self._here.typical_s)
        earlier = self._typicals[-_TRIAL_WINDOWS:] if alike else []
        self._workers, self._typicals = workers, [*earlier, typical_s]
        if self._held:
            self._consider_releasing(now, self._held)
        elif len(self._typicals) > _TRIAL_WINDOWS:
            self._rungs, self._strikes = [], 0
        else:
            self._judge(now)

    def _judge(self, now: float) -> None:
        rung = next((rung for rung in self._rungs if rung.is_as_good_as(self._here)), None)
        self._strikes = self._strikes + 1 if rung else 0
        if self._strikes == _STRIKES:
            self._held, self._held_until, self._rungs, self._strikes = rung, now + self._hold_s, [], 0

    def _consider_releasing(self, now: float, held: _Rung) -> None:
        """A batch time unlike the one before shows that the load has changed, perhaps during the trial."""
        comparable = self._workers == held.workers and len(self._typicals) > _STRIKES
        if comparable and not _are_alike(self._here.typical_s, held.typical_s):
            self._held, self._hold_s = None, _FIRST_HOLD_S
        elif now >= self._held_until:
            self._held, self._hold_s = None, min(2 * self._hold_s, _LONGEST_HOLD_S)

"""Noticing that more workers only queue for the same disk, link or lock. Pure.

There each batch slows in step with the worker count, which to Little's law looks like a need for still more.
"""

import math
import statistics
from typing import NamedTuple

from potluck.loader.autoscale.load import are_alike

_LEAST_GROWTH = 1.4  # What smaller steps gain is lost in the noise.
_LEAST_GAIN = 0.1  # Of a doubling.
_NO_SLOWDOWN = 1.15
_BAD_WINDOWS = 2  # In a row, before growth is undone.
_WATCHED_WINDOWS = 6  # After so many without growth, a slowdown is no longer put down to it.
_FIRST_CAP_S, _LONGEST_CAP_S = 20.0, 640.0


class _Level(NamedTuple):
    workers: int
    typical_s: float

    def is_as_good_as(self, higher: "_Level") -> bool:
        growth, slowdown = higher.workers / self.workers, higher.typical_s / self.typical_s
        return growth >= _LEAST_GROWTH and growth / slowdown < 1 + _LEAST_GAIN * min(growth - 1, 1)


class ContentionDetector:
    """Caps the workers for a while at the last count from which adding more gained nothing."""

    def __init__(self) -> None:
        self._levels: list[_Level] = []  # The worker counts that this growth has passed, lowest first.
        self._workers = 0
        self._typicals: list[float] = []  # Of the last windows with that many workers and this load.
        self._bad_windows = 0
        self._cap: _Level | None = None
        self._cap_until, self._cap_s = 0.0, _FIRST_CAP_S

    @property
    def is_undecided(self) -> bool:
        """Whether another window must pass before the last growth is judged."""
        return self._bad_windows > 0

    @property
    def is_free(self) -> bool:
        """Whether growth has slowed nothing down so far."""
        if not self._levels:
            return self._cap_s == _FIRST_CAP_S
        return self._current.typical_s < _NO_SLOWDOWN * self._levels[-1].typical_s

    @property
    def most_workers(self) -> float:
        return self._cap.workers if self._cap else math.inf

    @property
    def _current(self) -> _Level:
        return _Level(self._workers, statistics.median(self._typicals))

    def record_growth(self) -> None:
        """Record that workers are being added to those of the last window."""
        self._levels = [*(level for level in self._levels if level.workers < self._workers), self._current]

    def record_window(self, now: float, workers: int, typical_s: float) -> None:
        alike = workers == self._workers and are_alike(typical_s, self._current.typical_s)
        earlier = self._typicals[-_WATCHED_WINDOWS:] if alike else []
        self._workers, self._typicals = workers, [*earlier, typical_s]
        if self._cap:
            self._consider_lifting(now, self._cap)
        elif len(self._typicals) > _WATCHED_WINDOWS:
            self._levels, self._bad_windows = [], 0
        else:
            self._judge(now)

    def _judge(self, now: float) -> None:
        level = next((level for level in self._levels if level.is_as_good_as(self._current)), None)
        self._bad_windows = self._bad_windows + 1 if level else 0
        if self._bad_windows == _BAD_WINDOWS:
            self._cap, self._cap_until, self._levels, self._bad_windows = level, now + self._cap_s, [], 0

    def _consider_lifting(self, now: float, cap: _Level) -> None:
        """Lift the cap once its time is up, or once another batch time shows that the load has changed."""
        comparable = self._workers == cap.workers and len(self._typicals) > _BAD_WINDOWS
        if comparable and not are_alike(self._current.typical_s, cap.typical_s):
            self._cap, self._cap_s = None, _FIRST_CAP_S
        elif now >= self._cap_until:
            self._cap, self._cap_s = None, min(2 * self._cap_s, _LONGEST_CAP_S)

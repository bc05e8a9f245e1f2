"""How much more memory the pool may take, and how much it must give back, under each limit. Pure.

A page of the pool is charged to the cgroups of the worker that first wrote it, its *payers*, and stays so
until it is freed. The machine counts as one more payer. The kernel can't reclaim such pages and gives an
ordinary user no way to hold a job up, so they must be gone before the job needs them. There are two rules:

1. Under every limit, the pool leaves a reserve free.
2. Under the limits of a job that has not chosen the pool's size, the pool keeps to an *allowance*: a share so
   small that it fits beside a job at 90% of the limit, plus what the server can free in the time that the
   fastest allocation would need to get there. Small limits leave no such time, and get only the share.
"""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from potluck.machine.cgroups import Room

Payers = frozenset[str]

# With less than the reserve free, the pool shrinks until twice as much is. It grows only above that.
_RESERVE, _LARGEST_RESERVE = 0.05, 4 << 30
_UNLIMITED = 1 << 60

_JOBS_SHARE, _SAFE_SHARE = 0.9, 0.08
_SERVER_SIZE = 16 << 20  # It may be under the same limit.
_GROWTH = 7 / 8  # Of the allowance. The rest absorbs the changes in the job's own size.

# Bytes a second. One core was measured to fill 2 GB/s of small pages and 17 GB/s of huge ones, and to free
# 3.5 and 90 GB/s of the pool's. The memory's bandwidth bounds what many cores fill together.
_FILL_RATE = min(max(8e9 * (os.cpu_count() or 1), 16e9), 128e9)
_SMALL_FREE_RATE, _HUGE_FREE_RATE = 2e9, 30e9
_LATENESS_S = 0.03  # For so long the server may be waiting for a CPU, or answering a job.
SHORTEST_TICK_S, LONGEST_TICK_S = 0.01, 0.25  # Between two readings of the free memory.


@dataclass
class Holding:
    """The bytes of the pool that one payer pays for, and how many of them are in huge pages."""

    size: int = 0
    huge: int = 0

    @property
    def free_rate(self) -> float:
        huge = min(self.huge / max(self.size, 1), 1)
        return 1 / (huge / _HUGE_FREE_RATE + (1 - huge) / _SMALL_FREE_RATE)


@dataclass
class _LimitState:
    limit: int
    free: int
    held: int
    free_rate: float
    fill_rate: float

    @property
    def reserve(self) -> int:
        return min(int(self.limit * _RESERVE), _LARGEST_RESERVE)

    @property
    def safe(self) -> int:
        return max(0, int(self.limit * _SAFE_SHARE) - _SERVER_SIZE)

    @property
    def time_s(self) -> float:
        """How long the server would have to free memory, if the job began to allocate now."""
        own = self.limit - self.free - self.held
        return (self.limit * _JOBS_SHARE - own) / self.fill_rate - _LATENESS_S

    def allowance(self, after_s: float = 0) -> int:
        return self.safe + int(max(0, self.time_s - after_s) * self.free_rate)

    @property
    def target(self) -> int:
        return int(_GROWTH * self.allowance(SHORTEST_TICK_S))


class Pressure:
    """The last reading of each memory limit, and what has been allocated and freed under it since."""

    def __init__(self, fill_rate: float = _FILL_RATE) -> None:
        self._fill_rate = fill_rate
        self._limits: dict[str, _LimitState] = {}
        self.cautious: set[str] = set()  # The payers to which the allowance applies.

    def record(self, rooms: Iterable[Room], holdings: Mapping[str, Holding], can_free: bool) -> None:
        self._limits = {}
        for name, limit, free in rooms:
            holding = holdings.get(name, Holding())
            free_rate = holding.free_rate * can_free
            self._limits[name] = _LimitState(limit, free, holding.size, free_rate, self._fill_rate)
        self.cautious &= self._limits.keys()

    @property
    def payers(self) -> Payers:
        return frozenset(self._limits)

    def spare(self, payers: Payers) -> int:
        return max(0, min(map(self._spare, payers), default=_UNLIMITED))

    def short_of(self, size: int, payers: Payers) -> Payers:
        return frozenset(name for name in payers if self._spare(name) < size)

    def most_open(self, payers: Payers) -> int:
        """Return how much may lie in segments that are being filled, which the server can't evict."""
        cautious = payers & self.cautious & self._limits.keys()
        return min((self._limits[name].safe // 2 for name in cautious), default=_UNLIMITED)

    def shortfalls(self) -> dict[str, int]:
        """Return the bytes that must be freed now, by payer."""
        return {
            name: -self._spare(name)
            for name, state in self._limits.items()
            if state.free < state.reserve or (name in self.cautious and state.held > state.allowance())
        }

    def tick_s(self) -> float:
        """Return how long after the last reading the next is due."""
        at_risk = (a for a in self._limits.values() if a.held > a.safe and a.free_rate)
        slack_s = min((a.time_s - (a.held - a.safe) / a.free_rate for a in at_risk), default=math.inf)
        return min(max(slack_s, SHORTEST_TICK_S), LONGEST_TICK_S)

    def charge(self, payers: Payers, size: int) -> None:
        """Count bytes against the payers until the next reading. A negative size is a refund."""
        for name in payers & self._limits.keys():
            self._limits[name].free -= size
            self._limits[name].held += size

    def _spare(self, name: str) -> int:
        if (state := self._limits.get(name)) is None:
            return _UNLIMITED
        allowed = state.target - state.held if name in self.cautious else _UNLIMITED
        return min(state.free - 2 * state.reserve, allowed)

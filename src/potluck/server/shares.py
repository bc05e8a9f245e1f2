"""Dividing a machine's CPUs and memory among the jobs with `num_workers="auto"`. Pure.

Shares are max-min fair: they rise together, and a job drops out when it has what it wants or when a limit
that it is under is used up. So a starved job gets whatever a fed one doesn't need.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from potluck.protocol.messages import Demand, Grant

LAPSE_S = 3.0  # A job that is paused, validating or between epochs falls silent, and others get its CPUs.

# The rest is for growth between two looks, for the trainer and for the page cache.
_USABLE_MEMORY = 0.92
_LEAST_RESERVE = 32 << 20


class _Limit(NamedTuple):
    amount: float
    members: frozenset[int]  # Places among the demands.


class Demands:
    """The latest demand of each job."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, Demand]] = {}

    def grant(self, job: str, demand: Demand, now: float) -> Grant:
        self.drop(job)
        # The newest first, since what they saw free is the nearest to the truth.
        others = [other for at, other in reversed(self._latest.values()) if now - at < LAPSE_S]
        self._latest[job] = now, demand
        return share_of(demand, others)

    def drop(self, job: str) -> None:
        self._latest.pop(job, None)


def share_of(demand: Demand, others: Iterable[Demand] = ()) -> Grant:
    """Return the most that a job may take: its share if it wanted all, and the others their demands."""
    demands = [demand, *others]
    cpus = _divide([math.inf, *(other.cpus for other in demands[1:])], _cpu_limits(demands))[0]
    memory = _divide([math.inf, *(other.memory for other in demands[1:])], _memory_limits(demands))[0]
    return Grant(cpus, int(memory) if demand.free else 0)


def _cpu_limits(demands: Sequence[Demand]) -> list[_Limit]:
    masks = {frozenset(demand.mask) for demand in demands}
    # Jobs whose masks overlap can't use more than their union between them.
    unions = {mask.union(*(other for other in masks if other & mask)) for mask in masks}
    limits = [
        _Limit(len(cpus), frozenset(n for n, demand in enumerate(demands) if cpus.issuperset(demand.mask)))
        for cpus in masks | unions | {frozenset().union(*masks)}
    ]
    return limits + _named_limits([demand.quotas for demand in demands])


def _memory_limits(demands: Sequence[Demand]) -> list[_Limit]:
    return [
        _Limit(max(0, _USABLE_MEMORY * (free + sum(demands[n].held for n in jobs)) - _LEAST_RESERVE), jobs)
        for free, jobs in _named_limits([demand.free for demand in demands])
    ]


def _named_limits(reports: Sequence[Mapping[str, float]]) -> list[_Limit]:
    """Return, for each limit, its amount in the first report that has it, and which reports have it."""
    amounts = {name: amount for report in reversed(reports) for name, amount in report.items()}
    return [
        _Limit(amount, frozenset(n for n, report in enumerate(reports) if name in report))
        for name, amount in amounts.items()
    ]


def _divide(wants: Sequence[float], limits: Sequence[_Limit]) -> list[float]:
    shares = [0.0] * len(wants)
    rising = set(range(len(wants)))
    while rising:
        levels = [
            ((amount - sum(shares[n] for n in members - rising)) / len(sharing), sharing)
            for amount, members in limits
            if (sharing := members & rising)
        ]
        levels += [(wants[n], frozenset([n])) for n in rising]
        level, done = min(levels, key=lambda pair: pair[0])
        for n in done:
            shares[n] = max(0.0, level)
        rising -= done
    return shares

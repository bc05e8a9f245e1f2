"""Dividing a machine's CPUs and memory among the jobs that tune themselves. Pure.

Shares are max-min fair: they rise together, and a job drops out when it has what it wants or when a limit
that it is under is used up. So a starved job gets whatever a fed one doesn't need.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The rest is for growth between two looks, for the trainer and for the page cache.
_USABLE_MEMORY = 0.92
_LEAST_RESERVE = 32 << 20


@dataclass(frozen=True)
class JobDemand:
    cpus: float  # Wanted.
    memory: int  # Wanted.
    held: int
    mask: frozenset[int]
    quotas: Mapping[str, float]  # CPUs, by cgroup.
    free: Mapping[str, int]  # Bytes, by cgroup, and for the machine.


class Allowance(NamedTuple):
    cpus: float
    memory: int


class _Limit(NamedTuple):
    amount: float
    members: frozenset[int]  # Places among the claims.


def share_of(claim: JobDemand, others: Iterable[JobDemand] = ()) -> Allowance:
    """The most that the job may take: its share if it wanted everything, and the others what they want."""
    claims = [claim, *others]
    cpus = _divide([math.inf, *(other.cpus for other in claims[1:])], _cpu_limits(claims))[0]
    memory = _divide([math.inf, *(other.memory for other in claims[1:])], _memory_limits(claims))[0]
    return Allowance(cpus, int(memory) if claim.free else 0)


def _cpu_limits(claims: Sequence[JobDemand]) -> list[_Limit]:
    masks = {claim.mask for claim in claims}
    # Jobs whose masks overlap can't use more than their union between them.
    unions = {mask.union(*(other for other in masks if other & mask)) for mask in masks}
    limits = [
        _Limit(len(cpus), frozenset(n for n, claim in enumerate(claims) if claim.mask <= cpus))
        for cpus in masks | unions | {frozenset().union(*masks)}
    ]
    return limits + [_Limit(*group) for group in _groups([claim.quotas for claim in claims])]


def _memory_limits(claims: Sequence[JobDemand]) -> list[_Limit]:
    return [
        _Limit(
            max(0, _USABLE_MEMORY * (free + sum(claims[n].held for n in members)) - _LEAST_RESERVE), members
        )
        for free, members in _groups([claim.free for claim in claims])
    ]


def _groups(reports: Sequence[Mapping[str, float]]) -> list[tuple[float, frozenset[int]]]:
    """For each name, its amount in the first report that has it, and which reports have it."""
    amounts = {name: amount for report in reversed(reports) for name, amount in report.items()}
    return [
        (amount, frozenset(n for n, report in enumerate(reports) if name in report))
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

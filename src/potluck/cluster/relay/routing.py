"""Which node makes which sample, and how many actors a job has on each. Pure.

Routing is by weighted rendezvous hashing: it depends only on the sample's name and the nodes' names and
weights, so jobs agree without talking, and a node that comes or goes moves no samples but its own.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

_SNAP = 1.3


def _uniform(names: NDArray[np.uint64], node: str) -> NDArray[np.float64]:
    """Hash each name with the node to a number within (0, 1), by SplitMix64's finaliser."""
    mixed = names * np.uint64(0x9E3779B97F4A7C15) + np.uint64(xxhash.xxh3_64_intdigest(node.encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52


def route(names: Sequence[int], weights: Mapping[str, float]) -> dict[str, list[int]]:
    """Return, for each node that gets any samples, their positions."""
    numbers = np.array(names, np.uint64)
    scores = [-np.log(_uniform(numbers, node)) / weight for node, weight in weights.items()]
    winners = np.argmin(scores, axis=0)
    positions = {node: np.flatnonzero(winners == number).tolist() for number, node in enumerate(weights)}
    return {node: some for node, some in positions.items() if some}


def own_weight(measured: float, own_cpus: int, actors: int, their_cpus: int) -> float:
    """Return the weight that other nodes' jobs give this node, if that is near the measured weight."""
    agreed = own_cpus * actors / their_cpus
    return agreed if 1 / _SNAP < agreed / measured < _SNAP else measured


def allowance(cpus: int, others: Sequence[int]) -> int:
    """Return the most actors on one node, given those that other jobs have there or are waiting for."""
    return max(1, cpus // (len(others) + 1), cpus - sum(others))


def spread(actors: int, allowances: Mapping[str, int]) -> dict[str, int]:
    """Divide actors among the nodes in proportion, rounding up so that all jobs weigh the nodes alike."""
    if actors < len(allowances):
        return dict.fromkeys(sorted(allowances)[:actors], 1)
    total = sum(allowances.values())
    return {node: min(most, math.ceil(actors * most / total)) for node, most in allowances.items()}

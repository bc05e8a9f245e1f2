"""Potluck: torch's dataset and arguments, with the other class."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.jobs import JobSpec
from benchmarks.peers.with_torch import arguments, prepare
from potluck import DataLoader

__all__ = ["epochs", "prepare"]


def epochs(spec: JobSpec, dataset: Any) -> Iterator[Iterable[Any]]:
    return itertools.repeat(DataLoader(dataset, share=spec.extras["share"], **arguments(spec)))

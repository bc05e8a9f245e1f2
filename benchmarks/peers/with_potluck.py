"""Potluck: torch's dataset and arguments, with the other class."""

from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.jobs import JobSpec
from benchmarks.peers.with_torch import arguments, epochs_of, prepare
from potluck import DataLoader

__all__ = ["epochs", "prepare"]


def epochs(spec: JobSpec, dataset: Any) -> Iterator[Iterable[Any]]:
    device = {"device": "cuda", "pin_memory": False} if spec.extras.get("gpu") == "device" else {}
    return epochs_of(spec, DataLoader(dataset, share=spec.extras["share"], **arguments(spec) | device))

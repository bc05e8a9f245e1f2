"""Potluck: torch's dataset and arguments, with the other class."""

from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.peers.with_torch import arguments, epochs_of, prepare
from potluck import DataLoader
from potluck.cli.demo.race import Heat

__all__ = ["epochs", "prepare"]


def epochs(heat: Heat, dataset: Any) -> Iterator[Iterable[Any]]:
    device = {"device": "cuda", "pin_memory": False} if heat.extras.get("gpu") == "device" else {}
    return epochs_of(heat, DataLoader(dataset, share=heat.extras["share"], **arguments(heat) | device))

"""A job of the comparison. Each heat runs in a new fork of a process that has only imported torch.

So no loader meets another's threads or patches, and each pays for its own first use. `with_<library>.py` has
`prepare(heat)`, which runs before the clock starts, and `epochs(heat, prepared)`, which yields iterables of
batches. An epoch is reported as two laps: up to its first batch, and the rest.
"""

import importlib
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import xxhash

from benchmarks.peers.recipe import MEAN, SIDE, STD
from potluck.cli.demo.race import Heat, TimedEpoch, Update, now, usable_cores


def serve() -> None:
    importlib.import_module("benchmarks.peers.data")  # Not at the top, which Grain's workers run again.
    warnings.simplefilter("ignore")
    orders, updates = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # What a library prints must not be taken for an update.
    _say(updates, Update(waiting=True))
    for line in sys.stdin.buffer:
        heat = msgspec.json.decode(line, type=Heat)
        process = multiprocessing.get_context("fork").Process(target=_run, args=(heat, orders, updates))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)
        _say(updates, Update(waiting=True))


def _say(updates: int, update: Update) -> None:
    os.write(updates, msgspec.json.encode(update) + b"\n")


def _run(heat: Heat, orders: int, updates: int) -> None:
    import torch

    os.environ.update(heat.environment)
    if heat.extras["jobs"] > 1:
        torch.set_num_threads(max(1, usable_cores() // heat.extras["jobs"]))
    torch.manual_seed(heat.seed)
    library = importlib.import_module(f"benchmarks.peers.with_{heat.extras['library']}")
    prepared = library.prepare(heat)
    _say(updates, Update(waiting=True))
    os.read(orders, len(b"go\n"))
    began = now()
    for lap in _time(heat, library.epochs(heat, prepared), began):
        _say(updates, Update(lap=lap))


def _time(heat: Heat, epochs: Iterator[Iterable[Any]], began: float) -> list[TimedEpoch]:
    laps: list[TimedEpoch] = []
    untimed = 2 * heat.extras["untimed_epochs"]
    while (
        len(laps) < untimed + 2 * heat.epochs or laps[-1].ended < laps[untimed].began + heat.extras["seconds"]
    ):
        laps += _epoch(heat, next(epochs), laps[-1].ended if laps else began)
    return laps


def _epoch(heat: Heat, batches: Iterable[Any], began: float) -> list[TimedEpoch]:
    laps, samples, digest = [], 0, xxhash.xxh3_128()
    for batch in batches:
        samples += len(batch[0])
        if heat.digest:
            _check(heat, batch, digest)
        if not laps:
            laps.append(TimedEpoch(began, now(), samples, 0, 0, ""))
            samples = 0
    return [*laps, TimedEpoch(laps[0].ended, now(), samples, 0, 0, digest.hexdigest())]


def _check(heat: Heat, batch: Any, digest: Any) -> None:
    images = batch[0]
    if heat.extras["photos"]:
        lowest, highest = -max(MEAN) / min(STD), (1 - min(MEAN)) / min(STD)
        found = (
            str(images.dtype),
            tuple(images.shape[1:]),
            lowest <= images.min() < 0 < images.max() <= highest,
        )
        if found != ("torch.float32", (3, SIDE, SIDE), True):
            raise ValueError(
                f"{heat.extras['library']} gave a batch whose type, shape and range are {found}."
            )
    for tensor in batch:
        digest.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
        digest.update(tensor.cpu().contiguous().numpy())


if __name__ == "__main__":
    serve()

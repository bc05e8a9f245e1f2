"""A job of the comparison. Each spec runs in a new fork of a process that has only imported torch.

So no loader meets another's threads or patches, and each pays for its own first use. `with_<library>.py` has
`prepare(spec)`, which runs before the clock starts, and `epochs(spec, prepared)`, which yields iterables of
batches. An epoch is reported as two timings: up to its first batch, and the rest.
"""

import importlib
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import xxhash

from benchmarks.jobs import JobSpec, say
from benchmarks.peers.recipe import MEAN, SIDE, STD
from potluck.cli.demo.job_group import TimedEpoch, Update
from potluck.machine.cpus import allowed_cpus


def serve() -> None:
    importlib.import_module("benchmarks.peers.data")  # Not at the top, which Grain's workers run again.
    warnings.simplefilter("ignore")
    orders, updates = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # What a library prints must not be taken for an update.
    say(Update(waiting=True), updates)
    for line in sys.stdin.buffer:
        spec = msgspec.json.decode(line, type=JobSpec)
        process = multiprocessing.get_context("fork").Process(target=_run, args=(spec, orders, updates))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)
        say(Update(waiting=True), updates)


def _run(spec: JobSpec, orders: int, updates: int) -> None:
    import torch

    os.environ.update(spec.environment)
    if spec.extras["jobs"] > 1:
        torch.set_num_threads(max(1, len(allowed_cpus()) // spec.extras["jobs"]))
    torch.manual_seed(spec.seed)
    library = importlib.import_module(f"benchmarks.peers.with_{spec.extras['library']}")
    prepared = library.prepare(spec)
    say(Update(waiting=True), updates)
    os.read(orders, len(b"go\n"))
    began = time.monotonic()
    for timing in _time(spec, library.epochs(spec, prepared), began):
        say(Update(timing=timing), updates)


def _time(spec: JobSpec, epochs: Iterator[Iterable[Any]], began: float) -> list[TimedEpoch]:
    timings: list[TimedEpoch] = []
    untimed = 2 * spec.extras["untimed_epochs"]
    while (
        len(timings) < untimed + 2 * spec.epochs
        or timings[-1].ended < timings[untimed].began + spec.extras["seconds"]
    ):
        timings += _epoch(spec, next(epochs), timings[-1].ended if timings else began)
    return timings


def _epoch(spec: JobSpec, batches: Iterable[Any], began: float) -> list[TimedEpoch]:
    timings, samples, digest = [], 0, xxhash.xxh3_128()
    for batch in batches:
        samples += len(batch[0])
        if spec.digest:
            _check(spec, batch, digest)
        if not timings:
            timings.append(TimedEpoch(began, time.monotonic(), samples, 0, 0, ""))
            samples = 0
    return [*timings, TimedEpoch(timings[0].ended, time.monotonic(), samples, 0, 0, digest.hexdigest())]


def _check(spec: JobSpec, batch: Any, digest: Any) -> None:
    images = batch[0]
    if spec.extras["photos"]:
        lowest, highest = -max(MEAN) / min(STD), (1 - min(MEAN)) / min(STD)
        found = (
            str(images.dtype),
            tuple(images.shape[1:]),
            lowest <= images.min() < 0 < images.max() <= highest,
        )
        if found != ("torch.float32", (3, SIDE, SIDE), True):
            raise ValueError(
                f"{spec.extras['library']} gave a batch whose type, shape and range are {found}."
            )
    for tensor in batch:
        digest.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
        digest.update(tensor.cpu().contiguous().numpy())


if __name__ == "__main__":
    serve()

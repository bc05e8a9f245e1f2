"""Timing one recipe under torch's loader and under Potluck's, and checking that their batches are equal."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

import potluck
from benchmarks.common import Files
from benchmarks.recipes import RECIPES
from potluck.cli.demo.job_group import private_server
from potluck.client import control
from potluck.client.home import Home
from potluck.machine.timeouts import timeouts
from tests.support.parity import describe, seed_everything

POOLS = {"large": 0.1, "pooled": 3}  # In sizes of the decoded photos. Masks and steps' results need room too.

_WORKERS = 2
_TIMED_EPOCH = 2
_CHECKED_SHARE = 0.2  # Of the epoch after the timed one.


class Speed(NamedTuple):
    """One timed epoch."""

    rate: float  # Samples a second.
    cpu_us: float  # For each sample, in the trainer, its workers and the server.


def _cpu_seconds(server: int | None) -> float:
    trainer = psutil.Process()
    processes = {trainer, *trainer.children(recursive=True), *([psutil.Process(server)] if server else [])}
    while True:  # Until two readings agree on the children that have ended, whose time moves to the trainer.
        ended, total = os.times()[2:4], 0.0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        if ended == os.times()[2:4]:
            return total


def _run_epoch(loader: Any, epoch: int) -> None:
    seed_everything(epoch)
    for _ in loader:
        pass


def _time_epoch(loader: Any, samples: int, server: int | None = None) -> Speed:
    cpu_before, began = _cpu_seconds(server), time.perf_counter()
    _run_epoch(loader, _TIMED_EPOCH)
    seconds = time.perf_counter() - began
    return Speed(samples / seconds, (_cpu_seconds(server) - cpu_before) / samples * 1e6)


def _digests(loader: Any, samples: int) -> list[Any]:
    seed_everything(_TIMED_EPOCH + 1)
    batches = max(int(samples * _CHECKED_SHARE / loader.batch_size), _WORKERS)
    return [describe(batch) for batch in islice(loader, batches)]


def compare(name: str, files: Files, pools: Sequence[str]) -> dict[str, Speed]:
    """Return the speed of "torch" and of each pool. Call it in a process that Potluck has not yet patched."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as scratch:
        dataset, arguments = RECIPES[name].build(Path(files.folder), Path(scratch))
        os.sync()
        settled_at = time.monotonic() + timeouts.file_settle_s
        loader = torch.utils.data.DataLoader(dataset, num_workers=_WORKERS, **arguments)
        expected = _digests(loader, files.count)
        speeds = {"torch": _time_epoch(loader, files.count)}
        time.sleep(max(0, settled_at - time.monotonic()))
        for pool in pools:
            with private_server(int(files.decoded_bytes * POOLS[pool])) as environment:
                os.environ.update(environment)
                loader = potluck.DataLoader(dataset, num_workers=_WORKERS, **arguments)
                for epoch in range(_TIMED_EPOCH):
                    _run_epoch(loader, epoch)
                status = control.status(Home(Path(environment["POTLUCK_HOME"])))
                speeds[pool] = _time_epoch(loader, files.count, status and status.server_pid)
                assert _digests(loader, files.count) == expected, f"{name}, {pool}: the batches differ"
                del loader
        return speeds

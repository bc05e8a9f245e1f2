"""The tuning benchmark's jobs: each a process of its own, with a clock that owes nothing to the tuner's."""

import contextlib
import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil

import potluck
from benchmarks.memory import in_use
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Load, collate
from potluck.cli.demo.job_group import private_server
from potluck.machine import memory

STAND_IN = (
    "The cap is not a real cgroup. The job is told of it as of a cgroup's limit, and a watcher kills the "
    "job if the machine's anonymous and shared memory grows by more."
)

_SETTLE_S = 0.25
_WATCH_S = 0.01


class KilledError(Exception):
    """A job went over its cap."""


def run(jobs: Sequence[Callable[[], Any]], cap: int | None = None) -> list[Any]:
    """Side by side, with a new server and no stored tunings."""
    context, before = multiprocessing.get_context("fork"), in_use()
    with private_server() as environment, contextlib.ExitStack() as stack:
        links = []
        for job in jobs:
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_main, args=(job, theirs, environment, cap, before))
            process.start()
            stack.callback(_end, process)
            theirs.close()
            links.append(stack.enter_context(ours))
        while cap and not all(link.poll() for link in links):
            if in_use() - before > cap:
                raise KilledError
            time.sleep(_WATCH_S)
        return [link.recv() for link in links]


def _main(
    job: Callable[[], Any], link: Any, environment: dict[str, str], cap: int | None, before: int
) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(environment)
    if cap:
        memory.cgroup_rooms = lambda *_, **__: [memory.Room("cap", cap, max(0, cap + before - in_use()))]
    link.send(job())
    time.sleep(60)  # It is killed with its workers, which is quicker than letting them finish.


def _end(process: Any) -> None:
    family = []
    with contextlib.suppress(psutil.Error):
        psutil.Process(process.pid).suspend()
        family = psutil.Process(process.pid).children(recursive=True)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    process.kill()
    process.join()
    while any(map(_holds_memory, family)):
        time.sleep(_WATCH_S)


def _holds_memory(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def loader(name: str, photos: str, workers: int | str, prefetch: int | None, share: str = "none") -> Any:
    """Without a pool by default, so that a photo costs the same in every run."""
    options = {"num_workers": workers, "prefetch_factor": prefetch, "share": share}
    return potluck.DataLoader(Load(name, photos), BATCH_SIZE, collate_fn=collate, **options)


@functools.cache  # Which also keeps the workers running until the job is killed.
def _arrivals(batches: Any) -> Iterator[float]:
    for _ in batches:
        yield time.monotonic()
        if step_s := WORKLOADS[batches.dataset.name].step_s:
            time.sleep(step_s)


def rate_between(batches: Any, start: float, end: float) -> float:
    """The slope of samples against time, which bursts of batches disturb less than a count does."""
    times = []
    for now in _arrivals(batches):
        times += [now] * (now >= start)
        if now >= end and len(times) > max(2, 2 * batches.stats().workers):
            break
    return BATCH_SIZE * float(np.polyfit(np.array(times) - start, np.arange(len(times)), 1)[0])


def steady_rate(batches: Any, seconds: float) -> float:
    """After every worker has delivered two batches, by when the growing ones have grown."""
    for _ in range(2 * max(1, batches.num_workers)):
        next(_arrivals(batches))
    start = time.monotonic() + _SETTLE_S
    return rate_between(batches, start, start + seconds)

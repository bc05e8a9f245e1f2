"""The soak's jobs, forked from the driver, and the processes that descend from it."""

import contextlib
import ctypes
import faulthandler
import gc
import itertools
import multiprocessing.util
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

import potluck
from benchmarks.soak.truth import EPOCHS, Course, Truth
from potluck.loader.state.saved import from_dict

_PR_SET_CHILD_SUBREAPER = 36
FAILED, INTERRUPTED = 1, 130

_bystanders: set[psutil.Process] = set()  # Started before the jobs, as the slow mount's server is.


class Batch(NamedTuple):
    asked_at: float
    got_at: float
    samples: int
    reused: int
    wrong: list[str]


@dataclass(eq=False)
class Job:
    """The driver's side. A *resident* keeps one loader throughout, so that a leak has time to show."""

    course: Course
    resident: bool
    process: psutil.Process
    pipe: Connection
    heard_at: float
    batches: int = 0
    was_asked: bool = False  # Where it is, since its last batch.
    is_busy: bool = False  # A fault of its own is under way.
    is_leaving: bool = False
    status: int | None = None
    hurt: list[list[float]] = field(default_factory=list)  # From when until when it was a victim.

    def was_victim(self, start: float, end: float) -> bool:
        return any(since <= end and start <= until for since, until in self.hurt)

    def helpers(self) -> list[psutil.Process]:
        """Its workers, and the process that starts them, if it has one."""
        return [p for p in descendants() if p.pid != self.process.pid and _group_of(p) == self.process.pid]

    def log_stacks(self) -> None:
        self.was_asked = True
        send([self.process, *self.helpers()], signal.SIGUSR1)

    def news(self) -> Iterator[Batch]:
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                yield self.pipe.recv()


def prepare_to_fork() -> None:
    """Servers, and the workers of a dead trainer, then stay this process's descendants."""
    _bystanders.update(descendants())
    faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "can't become a subreaper")


def descendants() -> list[psutil.Process]:
    children = psutil.Process().children(recursive=True)
    return [process for process in children if process not in _bystanders and is_alive(process)]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send(processes: list[psutil.Process], sign: int) -> None:
    """psutil makes sure that an id has not passed to another process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(sign)


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except ProcessLookupError:
        return None


def start(course: Course, resident: bool, truth: Truth, step_s: float, log: Path) -> Job:
    ours, theirs = multiprocessing.Pipe()
    sys.stdout.flush()
    began = time.monotonic()
    if (pid := os.fork()) == 0:
        status = FAILED
        try:
            os.setpgid(0, 0)
            ours.close()
            gc.freeze()
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            status = _live(lambda: _train(course, resident, truth, step_s, theirs))
        finally:
            os._exit(status)
    theirs.close()
    return Job(course, resident, psutil.Process(pid), ours, began)


def _live(train: Callable[[], None]) -> int:
    try:
        train()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BaseException:
        traceback.print_exc()
        return FAILED
    finally:
        multiprocessing.util._exit_function()  # As at the end of a script.
    return 0


def _train(course: Course, resident: bool, truth: Truth, step_s: float, pipe: Connection) -> None:
    """Until the driver says anything. The step is a sleep, which the check of the batch is part of."""
    while True:
        asked_at, reused = time.monotonic(), 0
        paths = truth.slow_paths if course.slow else truth.paths
        loader = course.loader(potluck.DataLoader, paths, share=course.share)
        for epoch in itertools.count() if resident else range(EPOCHS):
            checker = None
            for pixels, labels in loader:
                got_at = time.monotonic()
                if checker is None:
                    round_ = from_dict(loader.state_dict()).round if course.share == "all" else None
                    checker = truth.checker(course, epoch, round_)
                before, reused = reused, loader.stats().reused
                pipe.send(
                    Batch(asked_at, got_at, len(labels), reused - before, checker.wrong_in(pixels, labels))
                )
                if pipe.poll(max(0, got_at + step_s - time.monotonic())):
                    return
                asked_at = time.monotonic()
            if missing := checker.missing() if checker else ["the epoch is empty"]:
                pipe.send(Batch(asked_at, asked_at, 0, 0, missing))

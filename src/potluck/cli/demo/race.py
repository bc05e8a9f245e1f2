"""Running training-like jobs side by side, each a process of its own, and timing them together."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from potluck.client import control
from potluck.client.home import Home


class Heat(msgspec.Struct):
    """What one job is to do: read `folder` as an `ImageFolder`, through the ImageNet training recipe."""

    folder: str
    potluck: bool
    seed: int
    epochs: int = 1
    workers: int = 2
    batch_size: int = 50
    digest: bool = False  # Hash every batch.
    environment: dict[str, str] = {}
    extras: dict[str, Any] = {}  # For a runner that does more than the demo's.


class TimedEpoch(msgspec.Struct):
    """One job's epoch. The times are of the machine's monotonic clock."""

    began: float
    ended: float
    samples: int
    decoded: int
    reused: int
    digest: str


class Update(msgspec.Struct):
    samples: int = 0
    lap: TimedEpoch | None = None
    waiting: bool = False  # For the next heat, or for the start.


@dataclass
class Result:
    laps: list[list[TimedEpoch]]  # By job, then by epoch.

    def rate(self, epochs: slice = slice(None)) -> float:
        """Samples a second over all jobs, from the first one's start to the last one's end."""
        laps = [lap for job in self.laps for lap in job[epochs]]
        seconds = max(lap.ended for lap in laps) - min(lap.began for lap in laps)
        return sum(lap.samples for lap in laps) / seconds

    def total(self, count: str, epochs: slice = slice(None)) -> int:
        return sum(getattr(lap, count) for job in self.laps for lap in job[epochs])

    def digests(self) -> list[list[str]]:
        return [[lap.digest for lap in job] for job in self.laps]


@contextlib.contextmanager
def _endings_put_off() -> Iterator[None]:
    """By handlers, because children would inherit a signal mask."""
    caught: list[int] = []
    handled = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(n))]
    before = {ending: signal.signal(ending, lambda number, _: caught.append(number)) for ending in handled}
    try:
        yield
    finally:
        for ending, handler in before.items():
            signal.signal(ending, handler)
        if caught:
            signal.raise_signal(caught[0])


class Race:
    """The jobs have imported torch and listed their files before the clock starts."""

    def __init__(self, jobs: int, module: str = "potluck.cli.demo.job") -> None:
        self._stack = contextlib.ExitStack()
        try:
            with _endings_put_off():  # Or one could come between a job's start and its entry in the stack.
                self._jobs = [self._start(module) for _ in range(jobs)]
            self._await_all(jobs, lambda job, update: None)
        except BaseException:
            self.close()
            raise

    def run(self, heats: Sequence[Heat], on_samples: Callable[[int, int], None] | None = None) -> Result:
        laps: list[list[TimedEpoch]] = [[] for _ in heats]

        def note(job: int, update: Update) -> None:
            if update.lap:
                laps[job].append(update.lap)
            if on_samples:
                on_samples(job, update.samples)

        for lines in ([msgspec.json.encode(heat) for heat in heats], [b"go"] * len(heats)):
            for (orders, _, _), line in zip(self._jobs, lines, strict=False):
                orders.write(line + b"\n")
            self._await_all(len(heats), note)
        return Result(laps)

    def close(self) -> None:
        self._stack.close()

    def _start(self, module: str) -> tuple[IO[bytes], IO[bytes], subprocess.Popen[bytes]]:
        # In a session of its own, so that Ctrl-C stops this process alone, which then ends the jobs.
        process = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        assert process.stdin is not None
        assert process.stdout is not None
        return process.stdin, process.stdout, process

    def _await_all(self, count: int, note: Callable[[int, Update], None]) -> None:
        with selectors.DefaultSelector() as selector:
            for job, (_, updates, _) in enumerate(self._jobs[:count]):
                selector.register(updates, selectors.EVENT_READ, job)
            while selector.get_map():
                for key, _ in selector.select():
                    _, updates, process = self._jobs[key.data]
                    if not (line := updates.readline()):
                        self.close()
                        raise OSError(f"job {key.data + 1} ended early, with status {process.returncode}.")
                    note(key.data, update := msgspec.json.decode(line, type=Update))
                    if update.waiting:
                        selector.unregister(updates)


@contextlib.contextmanager
def private_server(memory: int | None = None) -> Iterator[dict[str, str]]:
    """An environment whose jobs get a new server, and so an empty pool. The server is stopped afterwards."""
    with tempfile.TemporaryDirectory(prefix="potluck-home-") as folder:
        environment = {"POTLUCK_HOME": folder, "POTLUCK_SHARE": "", "POTLUCK_DISABLE": ""}
        try:
            yield environment | ({} if memory is None else {"POTLUCK_MEMORY": f"{memory}B"})
        finally:
            control.stop(Home(Path(folder)))


def now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))

"""Running training-like jobs side by side, each a process of its own, and timing them together."""

import contextlib
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from potluck.client import control
from potluck.client.home import Home


class JobSpec(msgspec.Struct):
    """What one job is to do: read `folder` as an `ImageFolder`, through the ImageNet training recipe."""

    folder: str
    potluck: bool
    seed: int
    epochs: int = 1
    workers: int = 2
    environment: dict[str, str] = {}


class TimedEpoch(msgspec.Struct):
    """One job's epoch. The times are of the machine's monotonic clock."""

    began: float
    ended: float
    samples: int
    decoded: int
    reused: int
    digest: str


class Update(msgspec.Struct):
    """A line of progress that a job writes to its standard output."""

    samples: int = 0
    timing: TimedEpoch | None = None
    waiting: bool = False  # Whether it is ready for the next spec, or for the start.


@dataclass
class Result:
    """The timed epochs of all the jobs of one run."""

    timings: list[list[TimedEpoch]]  # By job, then by epoch.

    def rate(self, epochs: slice = slice(None)) -> float:
        """Return the samples a second over all jobs, from the first start to the last end."""
        timings = [timing for job in self.timings for timing in job[epochs]]
        seconds = max(timing.ended for timing in timings) - min(timing.began for timing in timings)
        return sum(timing.samples for timing in timings) / seconds

    def total(self, count: str, epochs: slice = slice(None)) -> int:
        return sum(getattr(timing, count) for job in self.timings for timing in job[epochs])

    def digests(self) -> list[list[str]]:
        return [[timing.digest for timing in job] for job in self.timings]


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Handle the signals that end a process only after the block. Children would inherit a signal mask."""
    caught: list[int] = []
    handled = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if callable(signal.getsignal(n))]
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


class JobGroup:
    """Job processes that start each run together, after they have imported torch and listed their files."""

    def __init__(self, jobs: int, module: str = "potluck.cli.demo.job") -> None:
        self._stack = contextlib.ExitStack()
        try:
            with _signals_deferred():  # A signal must not come before a started job is in the stack.
                self._jobs = [self._start(module) for _ in range(jobs)]
            self._wait_for_all(jobs, lambda job, update: None)
        except BaseException:
            self.close()
            raise

    def run(self, specs: Sequence[JobSpec], on_samples: Callable[[int, int], None] | None = None) -> Result:
        timings: list[list[TimedEpoch]] = [[] for _ in specs]

        def on_update(job: int, update: Update) -> None:
            if update.timing:
                timings[job].append(update.timing)
            if on_samples:
                on_samples(job, update.samples)

        for lines in ([msgspec.json.encode(spec) for spec in specs], [b"go"] * len(specs)):
            for (commands, _, _), line in zip(self._jobs, lines, strict=False):
                commands.write(line + b"\n")
            self._wait_for_all(len(specs), on_update)
        return Result(timings)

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

    def _wait_for_all(self, count: int, on_update: Callable[[int, Update], None]) -> None:
        with selectors.DefaultSelector() as selector:
            for job, (_, updates, _) in enumerate(self._jobs[:count]):
                selector.register(updates, selectors.EVENT_READ, job)
            while selector.get_map():
                for key, _ in selector.select():
                    _, updates, process = self._jobs[key.data]
                    if not (line := updates.readline()):
                        self.close()
                        raise OSError(f"job {key.data + 1} ended early, with status {process.returncode}.")
                    on_update(key.data, update := msgspec.json.decode(line, type=Update))
                    if update.waiting:
                        selector.unregister(updates)


@contextlib.contextmanager
def private_server(memory: int | None = None) -> Iterator[dict[str, str]]:
    """Give the environment for jobs that get a new server and an empty pool. Stop that server afterwards."""
    with tempfile.TemporaryDirectory(prefix="potluck-home-") as folder:
        environment = {"POTLUCK_HOME": folder, "POTLUCK_SHARE": "", "POTLUCK_DISABLE": ""}
        try:
            yield environment | ({} if memory is None else {"POTLUCK_MEMORY": f"{memory}B"})
        finally:
            control.stop(Home(Path(folder)))

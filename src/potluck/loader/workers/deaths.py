"""The messages about a dead worker. They start with torch's wording, which scripts and searches know."""

import pickle
import signal
from typing import Any, NamedTuple, NoReturn

from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.epoch.failures import shown
from potluck.loader.fetch.fetcher import FetchOptions
from potluck.loader.workers.status import Position
from potluck.machine.memory import rooms
from potluck.machine.sizes import format_size

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")


class WorkerDeath(NamedTuple):
    """How a worker ended, what it was doing, and how much memory it held."""

    pid: int | None  # None if it could not be started.
    exitcode: int | None  # None if only its parent knew, which has gone too.
    position: Position
    resident: int

    @property
    def cause(self) -> str:
        if self.exitcode is None:
            return "cause unknown"
        if self.exitcode >= 0:
            return f"exit code {self.exitcode}"
        return next((it.name for it in signal.Signals if it == -self.exitcode), f"signal {-self.exitcode}")

    def report(self, what_next: str) -> str:
        code, worker = self.exitcode, f"DataLoader worker (pid {self.pid})"
        if code is not None and code < 0:
            opening = f"{worker} is killed by signal: {signal.strsignal(-code)}. It exited unexpectedly"
            opening += f" ({self.cause})."
        else:
            opening = f"{worker} exited unexpectedly" + ("." if code is None else f" with exit code {code}.")
        return f"{opening} {what_next}{self._likely_cause()}"

    def _likely_cause(self) -> str:
        if self.cause in _CRASHES:
            return " The usual cause is a fault in a compiled library; PYTHONFAULTHANDLER=1 shows where."
        if self.cause != "SIGKILL":
            return ""
        room = min(rooms(), key=lambda room: room.free)
        held = f"The worker held at least {format_size(self.resident)}. " if self.resident else ""
        return (
            f" The usual cause is a lack of memory. {held}This job's limit is {format_size(room.limit)}, of "
            f"which {format_size(room.free)} is free without it. Lower batch_size or num_workers, or raise "
            "the limit."
        )


class AbandonedBatch(ExceptionWrapper):
    """The error that takes the place of a batch that has been given up, and is raised in its turn."""

    def __init__(self, message: str) -> None:
        self._message = message

    def reraise(self) -> NoReturn:
        raise RuntimeError(self._message)


def describe_task(pickled: bytes | None, place: int, options: FetchOptions) -> str:
    """Return what a worker was doing at this place in a task's pickled indices, to follow "while"."""
    try:
        indices: Any = pickle.loads(pickled)[0] if pickled else None
        if pickled and options.batched and place < 0:
            return f"making the batch of the indices {shown(indices)}"
        if pickled:
            index = shown(list(indices)[place] if options.batched else indices)
            return f"loading index {index}" + (", or a sample in its place" if options.skips else "")
    except Exception:  # Indices may be any object.
        pass
    return "making a batch"

"""A loader's worker processes: starting them one by one, passing messages, and ending them."""

import contextlib
import os
import pickle
import signal
import socket
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from torch._utils import ExceptionWrapper

from potluck.loader import worker
from potluck.loader.buffers import Shelf
from potluck.loader.orders import Answer, Brief, Freed, NewEpoch, Outcome, Retire, Task
from potluck.loader.packing import unpack
from potluck.machine.forks import Descriptor
from potluck.protocol.wire import Wire, wait

_CHECK_S = 0.5  # A dead worker's socket stays open if a process that it started has inherited it.
_SEND_S = 0.05
QUICK_EXIT_S = 0.3


class Process(Protocol):
    """As much of `multiprocessing`'s as a process that is not our own child can offer."""

    @property
    def pid(self) -> int | None: ...
    @property
    def exitcode(self) -> int | None: ...
    def is_alive(self) -> bool: ...
    def join(self, timeout: float | None = None) -> None: ...


@dataclass
class Member:
    key: int
    process: Process
    wire: Wire
    shelf: Shelf = field(default_factory=Shelf)
    left: bool = False  # Set by the thread that receives, which then doesn't touch it again.

    def close(self) -> None:
        self.wire.hang_up()
        self.wire.close()
        self.shelf.close()


class Crew:
    """One thread may receive while another sends.

    The iterator's finalizer holds the crew, so the crew must not hold the dataset or any other object of the
    user's: one that refers back to the loader would keep the workers for ever.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._owner_pid = os.getpid()
        self._members: dict[int, Member] = {}
        self._children: list[BaseProcess] = []
        self._outcomes: deque[Outcome] = deque()
        self._check_at = 0.0

    @property
    def numbers(self) -> list[int]:
        return list(self._members)

    @property
    def processes(self) -> list[Process]:
        return [member.process for member in self._members.values()]

    @property
    def is_owned(self) -> bool:
        """False for the copy in a forked child."""
        return os.getpid() == self._owner_pid

    def start(self, number: int, brief: Brief) -> None:
        self._members[number] = Member(number, *self._launch(worker.main, number, [brief]))

    def _launch(self, main: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Wire]:
        """The process gets its end of the wire as a last argument."""
        ours, theirs = socket.socketpair()
        wire = Wire(ours).disowned_in_children()
        with theirs:
            process = self._context.Process(target=main, args=(*arguments, theirs), daemon=True)
            try:
                process.start()
            except BaseException as error:
                wire.close()
                if isinstance(error, TypeError | AttributeError | pickle.PicklingError):
                    warnings.warn(
                        "Got pickle error when starting a worker. Under spawn and forkserver the dataset, "
                        "collate_fn and worker_init_fn must pickle; under fork they need not.",
                        stacklevel=2,
                    )
                raise
        self._children.append(process)
        return process, wire

    def assign(self, number: int, task: int, indices: bytes) -> None:
        self._send(self._members[number], Task(task, indices))

    def return_buffers(self) -> None:
        for member in self._members.values():
            if buffers := member.shelf.take_returned():
                self._send(member, Freed(buffers))

    def broadcast(self, order: NewEpoch) -> None:
        for member in self._members.values():
            self._send(member, order)

    def receive(self, timeout_s: float | None) -> Outcome | None:
        """The next answer of any worker, or None if none comes in time. Raises if a worker has died."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while not self._outcomes:
            members = [member for member in list(self._members.values()) if not member.left]
            ready = wait([member.wire for member in members], min(_CHECK_S, deadline - time.monotonic()))
            ended = [m for m in members if m.wire.socket.fileno() in ready and not self._read(m)]
            if (not ready and timeout_s != 0) or time.monotonic() >= self._check_at:
                ended += [
                    m for m in members if m.wire.socket.fileno() not in ready and not m.process.is_alive()
                ]
                self._check_at = time.monotonic() + _CHECK_S
            if ended and not self._outcomes:
                self._lose(ended[0])
            if time.monotonic() >= deadline:
                break
        return self._outcomes.popleft() if self._outcomes else None

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        """Workers that are still busy with a sample after `patience_s` are seen off in the background."""
        members, self._members = list(self._members.values()), {}
        if not self.is_owned:
            return
        for member in members:
            member.close()
        self._outcomes.clear()
        children, self._children = self._children, []
        if busy := _join(children, patience_s):
            with contextlib.suppress(RuntimeError):  # Python is exiting, and will end them itself.
                threading.Thread(target=_reap, args=(busy,), name="potluck-reaper", daemon=True).start()

    def _lose(self, member: Member) -> None:
        """Its process has ended unasked, and all that it sent has been received."""
        raise _death_of(member.process)

    def _send(self, member: Member, order: Task | NewEpoch | Freed | Retire) -> None:
        with contextlib.suppress(ConnectionError):  # The worker has died, which `receive` reports.
            member.wire.send(pickle.dumps(order))
            member.wire.drain(_SEND_S)

    def _read(self, member: Member) -> bool:
        """False at the end of the stream."""
        with contextlib.suppress(ConnectionError):
            member.wire.flush()
        try:
            frames = member.wire.receive()
        except ConnectionError:
            return False
        for payload, files in [(payload, [Descriptor(fd) for fd in fds]) for payload, fds in frames]:
            self._outcomes.append(self._open(member, pickle.loads(payload), files))
        return True

    def _open(self, member: Member, message: Any, files: list[Descriptor]) -> Outcome:
        outcome = _unpacked(message, files, member.shelf)
        outcome.worker, outcome.changes, outcome.skips = member.key, message.changes, message.skips
        return outcome


def _unpacked(answer: Answer, files: list[Descriptor], shelf: Shelf) -> Outcome:
    if answer.parcel is None:
        return Outcome(answer.number, answer.tally, ran_dry=True)
    try:
        value = unpack(answer.parcel, files, shelf)
    except Exception:
        return Outcome(answer.number, answer.tally, error=ExceptionWrapper(where="while unpickling a batch"))
    if answer.failed:
        return Outcome(answer.number, answer.tally, error=value)
    return Outcome(answer.number, answer.tally, batch=value, samples=answer.samples)


def _death_of(process: Process) -> RuntimeError:
    """Scripts and search engines know these errors by torch's wording, so they start with it."""
    process.join(1)
    code = process.exitcode
    if code is not None and code < 0:
        hint = " The usual cause is a lack of memory." if -code == signal.SIGKILL else ""
        return RuntimeError(
            f"DataLoader worker (pid {process.pid}) is killed by signal: {signal.strsignal(-code)}. "
            f"It exited unexpectedly.{hint}"
        )
    return RuntimeError(f"DataLoader worker (pid {process.pid}) exited unexpectedly with exit code {code}.")


def _join(processes: list[BaseProcess], patience_s: float) -> list[BaseProcess]:
    """Returns those that are still running."""
    deadline = time.monotonic() + patience_s
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process for process in processes if process.is_alive()]


def _reap(processes: list[BaseProcess]) -> None:
    for process in _join(processes, worker.GRACE_S):
        process.kill()
        process.join(worker.GRACE_S)

"""A loader's worker processes: starting them one by one, passing messages, and ending them."""

import contextlib
import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from potluck.client.store import Ticket
from potluck.context.counters import Counters
from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.batches.buffers import MappedBuffers
from potluck.loader.batches.packing import unpack
from potluck.loader.workers import fork_server, launching, throttle, worker
from potluck.loader.workers.deaths import WorkerDeath
from potluck.loader.workers.messages import (
    FreedBuffers,
    NewEpoch,
    Reply,
    Shrink,
    Task,
    TaskResult,
    WorkerConfig,
    WorkerId,
)
from potluck.loader.workers.status import STARTING, Position, StatusTable, WorkerStatus
from potluck.machine.forks import Descriptor
from potluck.protocol.wire import Wire, wait

_CHECK_S = 0.5  # A dead worker's socket stays open if a process that it started has inherited it.
_SEND_S = 0.05
_DYING_S = 1.0
QUICK_EXIT_S = 0.3
NO_TASK = -1


class Process(Protocol):
    """As much of `multiprocessing`'s as a process that is not our own child can offer."""

    @property
    def pid(self) -> int | None: ...
    @property
    def exitcode(self) -> int | None: ...
    def is_alive(self) -> bool: ...
    def join(self, timeout: float | None = None) -> None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


@dataclass
class WorkerHandle:
    key: int
    number: int  # What `worker_init_fn` is given.
    process: Process
    wire: Wire
    shelf: MappedBuffers = field(default_factory=MappedBuffers)
    left: bool = False  # Set by the thread that receives, which then doesn't touch it again.

    def close(self) -> None:
        self.wire.hang_up()
        self.wire.close()
        self.shelf.close()


class WorkerGroup:
    """One thread may receive while another sends.

    The iterator's finalizer holds the crew, so the crew must not hold the dataset or any other object of the
    user's: one that refers back to the loader would keep the workers for ever.
    """

    def __init__(self, context: Any, statuses: StatusTable) -> None:
        self._context, self.statuses = context, statuses
        self.epoch: tuple[int, Ticket | None] = (0, None)  # That a new worker starts in.
        self._template: fork_server.ForkServer | None = None
        self._owner_pid = os.getpid()
        self._members: dict[int, WorkerHandle] = {}
        self._children: list[BaseProcess] = []
        self._closed: list[Process] = []
        self._outcomes: deque[TaskResult] = deque()
        self._check_at = 0.0

    @property
    def numbers(self) -> list[int]:
        return list(self._members)

    @property
    def processes(self) -> list[Process]:
        """The workers' processes. They stay listed after `close`, as torch's do."""
        return [member.process for member in self._members.values()] or self._closed

    @property
    def is_owned(self) -> bool:
        """False for the copy in a forked child."""
        return os.getpid() == self._owner_pid

    def start(self, number: int, brief: WorkerConfig) -> None:
        self._start(worker.main, WorkerId(number, number, number, *self.epoch), [brief])

    def start_fork_server(self, brief: WorkerConfig, tasks: socket.socket | None = None) -> None:
        # A module doesn't pickle, and the default start method is handed down anyway.
        context = self._context if hasattr(self._context, "_name") else None
        self._template = fork_server.ForkServer(self._launch(fork_server.main, context, [brief], tasks)[1])

    def replace(self, key: int, brief: WorkerConfig, is_needed: bool) -> int | None:
        """The key of a new worker in place of one that has been buried."""
        hire = WorkerId(key, key, key, *self.epoch)
        if not self._start_from_template(hire):
            self._start(worker.main, hire, [brief])
        return key

    def repost(self, spot: Position, unanswered: list[Task]) -> None:
        """Of the tasks that were for any worker, put up those that one which died there may have had."""

    def do_without(self, reason: str) -> bool:
        """Whether the others can make the batches of a worker that can't be replaced."""
        return False

    def kill(self, key: int) -> None:
        """`receive` reports the loss, even if the process hangs in the kernel."""
        self._members[key].process.kill()
        self._members[key].wire.hang_up()

    def reap(self, key: int) -> WorkerDeath:
        """For a worker whose loss has been received."""
        member = self._members[key]
        member.close()
        process, slate = member.process, self._slate(member)
        process.join(_DYING_S)
        death = WorkerDeath(process.pid, process.exitcode, slate.spot, slate.resident)
        process.kill()  # It may only have lost its socket.
        self._children = [child for child in self._children if child is not process or child.is_alive()]
        return death

    def positions(self) -> dict[int, Position]:
        return {key: self._slate(member).spot for key, member in self._members.items() if not member.left}

    def _slate(self, member: WorkerHandle) -> WorkerStatus:
        return self.statuses[member.number]

    def _start(self, main: Callable[..., None], hire: WorkerId, *arguments: object) -> None:
        self._wipe(hire)
        hire = hire._replace(is_tied=threading.current_thread() is threading.main_thread())
        self._enrol(hire, *self._launch(main, hire, *arguments))

    def _start_from_template(self, hire: WorkerId) -> bool:
        if self._template is None or not self._template.is_usable:
            return False
        self._wipe(hire)
        wire = None
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                wire = Wire(ours).closed_in_children()
                process = self._template.start(hire, theirs)
        except OSError as error:
            if wire:
                wire.close()
            self._template.trouble = str(error)
            return False
        self._enrol(hire, process, wire)
        return True

    def _wipe(self, hire: WorkerId) -> None:
        slate = self.statuses[hire.number]
        slate.note(NO_TASK, STARTING)
        slate.resident = 0

    def _enrol(self, hire: WorkerId, process: Process, wire: Wire) -> None:
        self._members[hire.serial] = WorkerHandle(hire.serial, hire.number, process, wire)

    def _launch(self, main: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Wire]:
        process, wire = launching.launch(self._context, main, *arguments)
        self._children.append(process)
        return process, wire

    def send(self, key: int, order: worker.Order) -> None:
        self._send(self._members[key], order)

    def return_buffers(self) -> None:
        for member in self._members.values():
            if buffers := member.shelf.take_returned():
                self._send(member, FreedBuffers(buffers))

    def shrink(self) -> None:
        """Have persistent workers give back their batch buffers at once, since a checkpoint may follow.

        Buffers that are small beside the job's limit stay for the next epoch, unless that is slow to come.
        """
        if throttle.is_much(sum(member.shelf.mapped() for member in self._members.values())):
            self.return_buffers()
            for member in self._members.values():
                self._send(member, Shrink(member.shelf.drop_lent()))

    def broadcast(self, order: NewEpoch) -> None:
        for member in self._members.values():
            self._send(member, order)

    def receive(self, timeout_s: float | None) -> TaskResult | None:
        """The next answer or loss of any worker, or None if none comes in time."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while not self._outcomes:
            members = [member for member in list(self._members.values()) if not member.left]
            ready = wait([member.wire for member in members], min(_CHECK_S, deadline - time.monotonic()))
            ended = [m for m in members if m.wire.socket.fileno() in ready and not self._read(m)]
            if (not ready and timeout_s != 0) or time.monotonic() >= self._check_at:
                ended += [m for m in members if not m.left and m.process.exitcode is not None]
                self._check_at = time.monotonic() + _CHECK_S
            for member in ended:
                self._lose(member)
            if time.monotonic() >= deadline:
                break
        return self._outcomes.popleft() if self._outcomes else None

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        """Workers that are still busy with a sample after `patience_s` are seen off in the background."""
        self._closed = self.processes
        members, self._members = list(self._members.values()), {}
        if not self.is_owned:
            return
        if self._template:
            self._template.close()
        for member in members:
            member.close()
        self.statuses.close()
        self._outcomes.clear()
        children, self._children = self._children, []
        launching.see_off(children, patience_s)

    def _lose(self, member: WorkerHandle) -> None:
        """Its process has ended. What it sent before that comes first."""
        member.wire.hang_up()
        while not member.left and self._read(member):
            pass
        if not member.left:
            member.left = True
            self._outcomes.append(TaskResult(NO_TASK, Counters(), worker=member.key, worker_died=True))

    def _send(self, member: WorkerHandle, order: worker.Order | FreedBuffers) -> None:
        if member.left:
            return
        with contextlib.suppress(ConnectionError):  # The worker has died, which `receive` reports.
            member.wire.send(pickle.dumps(order))
            member.wire.drain(_SEND_S)

    def _read(self, member: WorkerHandle) -> bool:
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

    def _open(self, member: WorkerHandle, message: Any, files: list[Descriptor]) -> TaskResult:
        outcome = _unpacked(message, files, member.shelf)
        outcome.worker, outcome.changes, outcome.skips = member.key, message.changes, message.skips
        return outcome


def _unpacked(answer: Reply, files: list[Descriptor], shelf: MappedBuffers) -> TaskResult:
    if answer.parcel is None:
        return TaskResult(answer.number, answer.counters, end_of_stream=True)
    try:
        value = unpack(answer.parcel, files, shelf)
    except Exception:
        return TaskResult(
            answer.number, answer.counters, error=ExceptionWrapper(where="while unpickling a batch")
        )
    if answer.failed:
        return TaskResult(answer.number, answer.counters, error=value)
    fingerprint = answer.parcel.fingerprint
    return TaskResult(
        answer.number, answer.counters, batch=value, samples=answer.samples, fingerprint=fingerprint
    )

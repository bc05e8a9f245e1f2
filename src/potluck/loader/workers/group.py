"""The trainer's side of a loader's workers: starting them, exchanging messages, and stopping them."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from potluck.client.store import Ticket
from potluck.context.counters import Counters
from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.batches.buffers import MappedBuffers
from potluck.loader.batches.packing import PackedBatch, unpack
from potluck.loader.workers import fork_server, launching, throttle
from potluck.loader.workers import messages as m
from potluck.loader.workers.deaths import WorkerDeath
from potluck.loader.workers.status import NO_TASK, Position, StatusTable
from potluck.loader.workers.worker import Worker
from potluck.machine.fault_points import reach
from potluck.machine.forks import Descriptor
from potluck.machine.timeouts import timeouts
from potluck.patches import registry
from potluck.protocol.wire import Wire, wait

_CHECK_S = 0.5  # A dead worker's socket stays open if a process that it started has inherited it.
_SEND_S = 0.05
QUICK_EXIT_S = 0.3

Process = BaseProcess | fork_server.ForkedWorker


@dataclass
class WorkerHandle:
    """One worker as the trainer sees it: its process, its socket and its mapped batch buffers."""

    id: m.WorkerId
    process: Process
    wire: Wire
    buffers: MappedBuffers = field(default_factory=MappedBuffers)
    has_ended: bool = False  # Set by the receiving thread, which then doesn't touch the handle again.

    def close(self) -> None:
        self.wire.hang_up()
        self.wire.close()
        self.buffers.close()


class WorkerGroup:
    """The workers of one iterator, by their serials. One thread may receive while another sends.

    The iterator's finalizer holds the group, so the group must not hold the dataset or any other object of
    the user's: an object that refers back to the loader would keep the workers for ever.
    """

    def __init__(self, context: Any, statuses: StatusTable) -> None:
        self._context, self.statuses = context, statuses
        self.epoch: tuple[int, Ticket | None] = (0, None)  # The epoch that a new worker starts in.
        self.fork_server: fork_server.ForkServer | None = None
        self._owner_pid = os.getpid()
        self._workers: dict[int, WorkerHandle] = {}
        self._children: list[BaseProcess] = []
        self._closed: list[Process] = []
        self._results: deque[m.TaskResult] = deque()
        self._check_at = 0.0

    @property
    def numbers(self) -> list[int]:
        return list(self._workers)

    @property
    def processes(self) -> list[Process]:
        """The workers' processes. They stay listed after `close`, as torch's do."""
        return [handle.process for handle in self._workers.values()] or self._closed

    def start(self, number: int, config: m.WorkerConfig) -> None:
        """Start the worker with this number: directly, or a replacement from any usable fork server."""
        worker_id = m.WorkerId(number, number, number, *self.epoch)
        if number not in self._workers or not self._start_from_fork_server(worker_id):
            self._start_directly(Worker.main, worker_id, [config])

    def start_with_fork_server(self, config: m.WorkerConfig) -> None:
        """Start worker 0, and a fork server that shares the memory of the trainer or else of that worker."""
        if (method := self._context.get_start_method()) == "fork":
            self.start(0, config)
            self.start_fork_server(config)
            return
        ours, theirs = socket.socketpair()
        self.fork_server = fork_server.ForkServer(Wire(ours).closed_in_children())
        context = self._context if hasattr(self._context, "_name") else multiprocessing.get_context(method)
        with theirs:
            worker_id = m.WorkerId(0, 0, 0, *self.epoch)
            self._start_directly(fork_server.beside_worker, worker_id, [config], context, theirs)

    def start_fork_server(self, config: m.WorkerConfig, tasks: socket.socket | None = None) -> None:
        # A module doesn't pickle, and the default start method is handed down anyway.
        context = self._context if hasattr(self._context, "_name") else None
        self.fork_server = fork_server.ForkServer(self._launch(fork_server.main, context, [config], tasks)[1])

    def kill(self, serial: int) -> None:
        """Kill a worker. `receive` reports its death, even if the process hangs in the kernel."""
        self._workers[serial].process.kill()
        self._workers[serial].wire.hang_up()

    def reap(self, serial: int) -> WorkerDeath:
        """Release a worker whose death `receive` has reported, and return how it died."""
        handle = self._workers[serial]
        handle.close()
        process, status = handle.process, self.statuses[handle.id.number]
        process.join(timeouts.worker_reap_s)
        death = WorkerDeath(process.pid, process.exitcode, status.position, status.resident[0])
        process.kill()  # It may only have lost its socket.
        self._children = [child for child in self._children if child is not process or child.is_alive()]
        return death

    def positions(self) -> dict[int, Position]:
        """Return each live worker's task and its place in that task."""
        return {n: self.statuses[w.id.number].position for n, w in self._workers.items() if not w.has_ended}

    def send(self, serial: int, command: m.Command | m.FreedBuffers) -> None:
        if not (handle := self._workers[serial]).has_ended:
            try:
                handle.wire.send(pickle.dumps(tuple(command) if type(command) is m.Task else command))
                handle.wire.drain(_SEND_S)
            except ConnectionError:  # The worker has died, which `receive` reports.
                return

    def broadcast(self, command: m.Command) -> None:
        for serial in self._workers:
            self.send(serial, command)

    def return_buffers(self) -> None:
        """Tell the workers which of their batch buffers the trainer no longer uses."""
        for serial, handle in self._workers.items():
            if returned := handle.buffers.take_returned():
                self.send(serial, returned)

    def shrink(self) -> None:
        """Have persistent workers free their batch buffers at once, since a checkpoint may follow.

        Buffers that are small beside the job's limit stay for the next epoch, unless that is slow to come,
        or the process has so many loaders that this one got no fork server.
        """
        size = sum(handle.buffers.mapped() for handle in self._workers.values())
        if (size and not (self.fork_server or fork_server.has_room())) or throttle.is_significant(size):
            self.return_buffers()
            for serial, handle in self._workers.items():
                self.send(serial, m.Shrink(handle.buffers.drop_leased()))

    def receive(self, timeout_s: float | None) -> m.TaskResult | None:
        """Return the next reply or death of any worker, or None if there is none in time."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while not self._results:
            live = [handle for handle in list(self._workers.values()) if not handle.has_ended]
            ready = wait([handle.wire for handle in live], min(_CHECK_S, deadline - time.monotonic()))
            dead = [w for w in live if w.wire.socket.fileno() in ready and not self._read(w)]
            if (not ready and timeout_s != 0) or time.monotonic() >= self._check_at:
                dead += [w for w in live if not w.has_ended and w.process.exitcode is not None]
                self._check_at = time.monotonic() + _CHECK_S
            for handle in dead:
                self._report_death(handle)
            if time.monotonic() >= deadline:
                break
        return self._results.popleft() if self._results else None

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        """Stop the workers. Any that is still in a sample after `patience_s` is reaped in the background."""
        self._closed = self.processes
        handles, self._workers = list(self._workers.values()), {}
        if os.getpid() != self._owner_pid:  # This is a forked child's copy.
            return
        if self.fork_server:
            self.fork_server.close()
        for handle in handles:
            handle.close()
        self.statuses.close()
        self._results.clear()
        children, self._children = self._children, []
        launching.reap(children, patience_s)

    def _start_directly(self, main: Callable[..., None], worker_id: m.WorkerId, *arguments: object) -> None:
        self.statuses[worker_id.number].reset()
        worker_id = worker_id._replace(dies_with_parent=threading.current_thread() is threading.main_thread())
        self._register(WorkerHandle(worker_id, *self._launch(main, worker_id, *arguments)))

    def _start_from_fork_server(self, worker_id: m.WorkerId) -> bool:
        if self.fork_server is None or not self.fork_server.poll() or self.fork_server.error:
            return False
        self.statuses[worker_id.number].reset()
        if started := self.fork_server.start(worker_id):
            self._register(WorkerHandle(worker_id, *started))
        return started is not None

    def _launch(self, main: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Wire]:
        if self._context.get_start_method() == "fork":  # Once, in place of in each worker of each epoch.
            registry.install(registry.SLOW_TO_INSTALL)
        process, wire = launching.launch(self._context, main, *arguments)
        self._children.append(process)
        reach("worker launched")
        return process, wire

    def _register(self, handle: WorkerHandle) -> None:
        self._workers[handle.id.serial] = handle

    def _report_death(self, handle: WorkerHandle) -> None:
        """Queue the death of a worker for `receive`, after everything that the worker has sent."""
        handle.wire.hang_up()
        while not handle.has_ended and self._read(handle):
            pass
        if not handle.has_ended:
            handle.has_ended = True
            self._results.append(m.TaskResult(NO_TASK, handle.id.serial, worker_died=True))

    def _read(self, handle: WorkerHandle) -> bool:
        """Queue the results that a worker has sent. Return False once its socket has ended."""
        if handle.wire.unsent:
            with contextlib.suppress(ConnectionError):
                handle.wire.flush()
        try:
            frames = handle.wire.receive()
        except ConnectionError:
            return False
        for payload, files in [(payload, [Descriptor(fd) for fd in fds]) for payload, fds in frames]:
            self._results.append(self._to_result(handle, pickle.loads(payload), files))
        return True

    def _to_result(self, handle: WorkerHandle, reply: Any, files: list[Descriptor]) -> m.TaskResult:
        reply = m.Reply._make(reply)
        result = m.TaskResult(
            reply.number, handle.id.serial, Counters(**reply.counts) if reply.counts else None
        )
        result.report, result.changes, result.skips = reply.load, reply.changes, reply.skips
        if reply.packed is None:
            result.end_of_stream = True
            return result
        try:
            value = unpack(packed := PackedBatch._make(reply.packed), files, handle.buffers)
        except Exception:
            result.error = ExceptionWrapper(where="while unpickling a batch")
            return result
        if reply.failed:
            result.error = value
        else:
            result.batch, result.samples, result.fingerprint = value, reply.samples, packed.fingerprint
        return result

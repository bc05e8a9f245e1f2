"""The fork server: an idle process, started with a loader's first workers, that starts all later ones.

It holds the dataset as those first workers got it, so what the script does to the dataset afterwards can't
make workers differ. It also spares the trainer from forking in the middle of an epoch, with threads running.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import weakref
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil

from potluck.loader.workers import launching
from potluck.loader.workers.auto_worker import AutoWorker
from potluck.loader.workers.messages import WorkerConfig, WorkerId
from potluck.loader.workers.worker import Worker
from potluck.machine import python_fork_server
from potluck.machine.fault_points import reach
from potluck.machine.forks import Descriptor
from potluck.machine.linux import process_descriptor
from potluck.machine.timeouts import timeouts
from potluck.protocol.wire import Wire, wait

_WATCH_S = 0.5
_POLL_S = 0.01
_MOST_KEPT = 3  # For persistent workers. Each takes half as much memory as a small worker.

_servers: "weakref.WeakSet[ForkServer]" = weakref.WeakSet()


class _Report(NamedTuple):
    """The fork server's message that a worker has started, has ended, or could not be started."""

    serial: int
    pid: int | None
    ended: bool = False
    exitcode: int | None = None
    error: str | None = None


@dataclass
class ForkedWorker:
    """The trainer's stand-in for the `multiprocessing.Process` of a child of the fork server."""

    server: "ForkServer"
    pid: int | None = None
    code: int | None = None
    ended: bool = False

    @property
    def exitcode(self) -> int | None:
        self.server.poll()
        return self.code

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        # Without the fork server, the pid may be another's by now, and the worker exits by itself.
        if self.is_alive() and self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_alive(self) -> bool:
        return self.server.poll() and not self.ended

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (timeouts.worker_exit_s if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class ForkServer:
    """The trainer's connection to the fork server. Any thread may poll it."""

    def __init__(self, wire: Wire) -> None:
        _servers.add(self)
        self._wire = wire
        self._workers: dict[int, ForkedWorker] = {}
        self._serials = itertools.count()  # A replacement's own may be that of a worker yet to end.
        self._lock = threading.RLock()  # The garbage collector may close it in a thread that is polling.
        self._is_running = True
        self.error: str | None = None  # Why it could not start a worker. It is then asked for no other.

    def start(self, worker_id: WorkerId) -> tuple[ForkedWorker, Wire] | None:
        """Ask for a worker without waiting. Return None if asking fails; if starting fails, the wire ends."""
        serial, wire = next(self._serials), None
        process = self._workers[serial] = ForkedWorker(self)
        try:
            reach("asking the fork server", self._wire.socket)
            ours, theirs = socket.socketpair()
            with theirs:
                wire = Wire(ours).closed_in_children()
                self._wire.send(pickle.dumps(worker_id._replace(serial=serial)), [theirs.fileno()])
            if self._wire.unsent:  # The request stays unsent, as nothing is sent after an error.
                raise BlockingIOError("the process that starts them does not respond")
        except OSError as error:
            del self._workers[serial]
            if wire:
                wire.close()
            self.error = str(error)
            return None
        return process, wire

    def poll(self) -> bool:
        """Read the fork server's reports. Return False once it has ended, and its workers with it."""
        with self._lock:
            try:
                while self._is_running and (frames := self._wire.receive()):
                    for frame in frames:
                        self._record(pickle.loads(frame.payload))
            except OSError:
                self._is_running = False
            return self._is_running

    def close(self) -> None:
        _servers.discard(self)
        with self._lock:
            self._is_running = False
            self._wire.hang_up()
            self._wire.close()

    def _record(self, report: _Report) -> None:
        process = self._workers.pop(report.serial) if report.ended else self._workers[report.serial]
        self.error = report.error or self.error
        process.pid, process.code, process.ended = report.pid, report.exitcode, report.ended


def has_room() -> bool:
    """Return whether this process may have another fork server that only replaces dead workers."""
    return len(_servers) < _MOST_KEPT


def beside_worker(
    worker_id: WorkerId,
    configs: list[WorkerConfig],
    context: Any,
    servers: socket.socket,
    sock: socket.socket,
) -> None:
    """Run a spawned worker, after forking the fork server, which so shares its libraries and its dataset."""
    statuses = os.dup(configs[0].statuses.file.fd)  # The fork closes the table's own.
    child = os.fork() if threading.active_count() == 1 else None  # Another thread might hold a lock.
    if child != 0:
        os.close(statuses)
        servers.close()
        Worker.main(worker_id, configs, sock)
        if child:  # Reap it, as a container's first process may never do so.
            with contextlib.suppress(psutil.Error):
                psutil.Process(child).wait(timeouts.worker_reap_s)
        return
    try:
        sock.close()
        configs[0].statuses.file = Descriptor(statuses)
        main(context, configs, None, servers)
    finally:
        os._exit(0)


def main(context: Any, configs: list[WorkerConfig], tasks: socket.socket | None, sock: socket.socket) -> None:
    """Run the fork server. `tasks` is the task queue, if the workers are those of "auto"."""
    gc.freeze()
    multiprocessing.current_process().daemon = False  # Or it may have no children.
    python_fork_server.share()
    server = _Server(context or multiprocessing, configs.pop(), tasks, Wire(sock).closed_in_children())
    # Neither signal may raise: in the middle of a fork, Python would print the exception and carry on.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, server.abort)
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
        server.join()
    finally:
        server.kill()


class _Server:
    def __init__(self, context: Any, config: WorkerConfig, tasks: socket.socket | None, wire: Wire) -> None:
        self._context, self._config, self._tasks, self._wire = context, config, tasks, wire
        self._workers: dict[int, BaseProcess] = {}
        self._pid = os.getpid()
        trainer = process_descriptor(config.parent_pid)
        self._trainer = None if trainer is None else Descriptor(trainer)

    def run(self) -> None:
        watched = [self._trainer.fd] if self._trainer else []
        while psutil.pid_exists(self._config.parent_pid):
            ready = wait([self._wire], _WATCH_S, [*watched, *(p.sentinel for p in self._workers.values())])
            if ready.intersection(watched):
                return
            self._wire.flush()
            requests = [(pickle.loads(payload), Descriptor(fd)) for payload, (fd,) in self._wire.receive()]
            for worker_id, file in requests:
                self._wire.send(pickle.dumps(self._start(worker_id, file)))
            self._reap(ready)

    def join(self) -> None:
        """Wait for the workers, until just before the loader would kill this process and orphan them."""
        launching.join(list(self._workers.values()), timeouts.worker_exit_s - _WATCH_S)

    def kill(self) -> None:
        for process in self._workers.values():
            process.kill()

    def abort(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A new worker has this handler for a moment.
            self.kill()
        os._exit(0)

    def _start(self, worker_id: WorkerId, file: Descriptor) -> _Report:
        try:
            with contextlib.closing(file), socket.socket(fileno=os.dup(file.fd)) as sock:
                arguments = (worker_id, [self._config], self._tasks, sock)
                process = self._context.Process(target=_become_worker, args=arguments, daemon=True)
                process.start()
        except Exception as error:  # Out of memory or processes; or a dataset that pickles only once.
            return _Report(worker_id.serial, None, ended=True, error=f"{type(error).__name__}: {error}")
        self._workers[worker_id.serial] = process
        return _Report(worker_id.serial, process.pid)

    def _reap(self, ready: set[int]) -> None:
        for serial, process in list(self._workers.items()):
            if process.sentinel in ready:
                process.join(_POLL_S)  # The sentinel closes a moment before the process ends.
            if not process.is_alive():
                self._wire.send(pickle.dumps(_Report(serial, process.pid, True, process.exitcode)))
                self._workers.pop(serial).close()


def _become_worker(
    worker_id: WorkerId, configs: list[WorkerConfig], tasks: socket.socket | None, sock: socket.socket
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if tasks is None:
        Worker.main(worker_id, configs, sock)
    else:
        AutoWorker.main(worker_id, configs, tasks, sock)

"""The template: an idle process, started with a loader's first workers, that starts all later ones.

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
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from potluck.loader.workers import auto_worker, worker
from potluck.loader.workers.messages import WorkerConfig, WorkerId
from potluck.loader.workers.worker import GRACE_S
from potluck.machine.forks import Descriptor
from potluck.machine.linux import process_descriptor
from potluck.protocol.wire import Wire, wait

_WATCH_S = 0.5
_POLL_S = 0.01


class _ExitReport(NamedTuple):
    serial: int
    pid: int | None
    ended: bool = False
    exitcode: int | None = None
    trouble: str | None = None


@dataclass
class ForkedWorker:
    """A worker that the template has been asked for. Only its parent can know how it ended."""

    template: "ForkServer"
    pid: int | None = None
    code: int | None = None
    ended: bool = False

    @property
    def exitcode(self) -> int | None:
        self.template.listen()
        return self.code

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        """Without the template its pid may be another's by now, and it leaves by itself."""
        if self.is_alive() and self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_alive(self) -> bool:
        return self.template.listen() and not self.ended

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (GRACE_S if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class ForkServer:
    """The loader's side. Any thread may listen."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._offspring: dict[int, ForkedWorker] = {}
        self._serials = itertools.count()  # A replacement's own may be that of a worker yet to end.
        self._lock = threading.RLock()  # The collector may close it in a thread that is listening.
        self._there = True
        self.trouble: str | None = None

    def start(self, hire: WorkerId, sock: socket.socket) -> ForkedWorker:
        """Doesn't wait. If the worker can't be started, its socket ends."""
        hire = hire._replace(serial=next(self._serials))
        offspring = self._offspring[hire.serial] = ForkedWorker(self)
        try:
            self._wire.send(pickle.dumps(hire), [sock.fileno()])
            if self._wire.unsent:  # It stays so: the caller closes the socket, and asks for no other.
                raise BlockingIOError("the process that starts them does not respond")
        except OSError:
            del self._offspring[hire.serial]
            raise
        return offspring

    @property
    def is_usable(self) -> bool:
        return self.listen() and self.trouble is None

    def listen(self) -> bool:
        """Take in what it has said. False once it has gone, and its workers with it."""
        with self._lock:
            try:
                while self._there and (frames := self._wire.receive()):
                    for frame in frames:
                        self._note(pickle.loads(frame.payload))
            except OSError:
                self._there = False
            return self._there

    def close(self) -> None:
        with self._lock:
            self._there = False
            self._wire.hang_up()
            self._wire.close()

    def _note(self, fate: _ExitReport) -> None:
        offspring = self._offspring.pop(fate.serial) if fate.ended else self._offspring[fate.serial]
        self.trouble = fate.trouble or self.trouble
        offspring.pid, offspring.code, offspring.ended = fate.pid, fate.exitcode, fate.ended


def main(context: Any, briefs: list[WorkerConfig], tasks: socket.socket | None, sock: socket.socket) -> None:
    """`tasks` is a tuned loader's board."""
    gc.freeze()
    multiprocessing.current_process().daemon = False  # Or it may have no children.
    server = _Server(context or multiprocessing, briefs.pop(), tasks, Wire(sock).closed_in_children())
    # Neither signal may raise: in the middle of a fork, Python would print the exception and carry on.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    signal.signal(signal.SIGTERM, server.abort)
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
        server.see_off()
    finally:
        server.kill()


class _Server:
    def __init__(self, context: Any, brief: WorkerConfig, tasks: socket.socket | None, wire: Wire) -> None:
        self._context, self._brief, self._tasks, self._wire = context, brief, tasks, wire
        self._workers: dict[int, BaseProcess] = {}
        self._pid = os.getpid()
        trainer = process_descriptor(brief.parent_pid)
        self._trainer = None if trainer is None else Descriptor(trainer)

    def run(self) -> None:
        parent, watched = os.getppid(), [self._trainer.fd] if self._trainer else []
        while os.getppid() == parent:
            ready = wait([self._wire], _WATCH_S, [*watched, *(p.sentinel for p in self._workers.values())])
            if ready.intersection(watched):
                return
            self._wire.flush()
            hires = [(pickle.loads(payload), Descriptor(fd)) for payload, (fd,) in self._wire.receive()]
            for hire, file in hires:
                self._tell(self._start(hire, file))
            self._bury(ready)

    def see_off(self) -> None:
        """Done just before the loader would kill this process, so that no worker is left to outlive it."""
        deadline = time.monotonic() + GRACE_S - _WATCH_S
        for process in self._workers.values():
            process.join(max(0, deadline - time.monotonic()))

    def kill(self) -> None:
        for process in self._workers.values():
            process.kill()

    def abort(self, *_: object) -> None:
        if os.getpid() == self._pid:  # A new worker has this handler for a moment.
            self.kill()
        os._exit(0)

    def _start(self, hire: WorkerId, file: Descriptor) -> _ExitReport:
        try:
            with contextlib.closing(file), socket.socket(fileno=os.dup(file.fd)) as sock:
                arguments = (hire, [self._brief], self._tasks, sock)
                process = self._context.Process(target=_become_worker, args=arguments, daemon=True)
                process.start()
        except Exception as error:  # Out of memory or processes; or a dataset that pickles only once.
            return _ExitReport(hire.serial, None, ended=True, trouble=f"{type(error).__name__}: {error}")
        self._workers[hire.serial] = process
        return _ExitReport(hire.serial, process.pid)

    def _bury(self, ready: set[int]) -> None:
        for serial, process in list(self._workers.items()):
            if process.sentinel in ready:
                process.join(_POLL_S)  # The sentinel closes a moment before the process ends.
            if not process.is_alive():
                self._tell(_ExitReport(serial, process.pid, True, process.exitcode))
                self._workers.pop(serial).close()

    def _tell(self, fate: _ExitReport) -> None:
        self._wire.send(pickle.dumps(fate))


def _become_worker(
    hire: WorkerId, briefs: list[WorkerConfig], tasks: socket.socket | None, sock: socket.socket
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if tasks is None:
        worker.main(hire, briefs, sock)
    else:
        auto_worker.main(hire, briefs, tasks, sock)

"""The trainer's side of the workers of `num_workers="auto"`."""

import itertools
import os
import socket
from collections import deque
from typing import Any

from potluck.loader.workers.auto_worker import AutoWorker
from potluck.loader.workers.deaths import WorkerDeath
from potluck.loader.workers.group import QUICK_EXIT_S, WorkerGroup, WorkerHandle
from potluck.loader.workers.messages import Ready, Retire, Retired, TaskResult, WorkerConfig, WorkerId
from potluck.loader.workers.status import NO_TASK, StatusTable
from potluck.loader.workers.task_queue import TaskQueue
from potluck.machine.forks import Descriptor
from potluck.machine.notices import say_once

_MOST_STARTING = 64  # So many requests fit the fork server's socket.
_serials = itertools.count()


class AutoWorkerGroup(WorkerGroup):
    """Workers that share one task queue, and are added and retired during an epoch.

    Only the sending thread may add or remove workers.
    """

    def __init__(self, context: Any, statuses: StatusTable, exited: deque[int]) -> None:
        super().__init__(context, statuses)
        self._exited = exited  # It gets each worker's serial once the worker has ended or the group closes.
        self.queue = TaskQueue()
        self.serials: set[int] = set()  # Of every worker whose process has not been seen to end.
        self.can_grow = False  # Whether the fork server can add workers.
        self._has_grown = False  # Whether a worker that it added has become ready.
        self._seed_offsets = itertools.count()
        self._numbers: dict[int, int] = {}  # `WorkerId.number` by serial.
        self._starting: set[int] = set()  # Asked of the fork server, and not yet ready.
        self._retiring: set[int] = set()
        self._removed: list[WorkerHandle] = []

    @property
    def active(self) -> list[int]:
        """The serials of the workers that are not retiring, in the order of their numbers."""
        return sorted(self._workers.keys() - self._retiring, key=self._numbers.__getitem__)

    def has_exactly(self, count: int) -> bool:
        """Return whether the group has this many workers, and none is still starting."""
        return len(self._workers) == count and not self._starting

    def start_directly(self, config: WorkerConfig) -> int:
        """Start a worker from this process, and return its serial."""
        worker_id = self._next_id()
        with self.queue.reader() as tasks:
            self._start_directly(AutoWorker.main, worker_id, [config], tasks)
        return worker_id.serial

    def start_fork_server(self, config: WorkerConfig, tasks: socket.socket | None = None) -> None:
        with self.queue.reader() as reader:
            super().start_fork_server(config, reader)
        self.can_grow = True

    def add(self) -> int | None:
        """Start a worker from the fork server. Return its serial, or None if the group can't grow."""
        if not self.can_grow:
            return None
        self._starting.add((worker_id := self._next_id()).serial)
        if self._start_from_fork_server(worker_id):
            return worker_id.serial
        self._starting.remove(worker_id.serial)
        self.stop_growing()
        return None

    def stop_growing(self, reason: str = "the process that starts them has ended") -> None:
        """Add no more workers, and log the fork server's error or else this reason."""
        self.can_grow = False
        reason = (self.fork_server and self.fork_server.error) or reason
        say_once(
            "can't add a worker",
            f'num_workers="auto" can\'t add a worker during an epoch ({reason}). '
            "It carries on with those that it has, with the same batches.",
        )

    def resize(self, count: int, config: WorkerConfig) -> None:
        """Retire or add workers. A retiring worker counts until it exits, since it still has its memory."""
        for serial in self.active[count:]:
            self.retire(serial)
        while self.can_grow and len(self.serials) < count and len(self._starting) < _MOST_STARTING:
            self.add()
        if not self._workers and not self.can_grow:
            self.start_directly(config)  # The last workers were retiring when the fork server ended.

    def retire(self, serial: int) -> None:
        self._retiring.add(serial)
        self.send(serial, Retire())

    def recycle(self, serial: int) -> None:
        """Retire a worker for `resize` to replace. The only worker stays until another has been added."""
        if self._has_grown or len(set(self.active) - self._starting) > 1:
            self.retire(serial)
        elif len(self.serials) == 1:
            self.add()

    def remove(self, serial: int) -> None:
        """Release a worker that has replied `Retired`, or has died."""
        self._removed.append(handle := self._workers.pop(serial))
        handle.close()
        self._retiring.discard(serial)
        self._starting.discard(serial)

    def reap(self, serial: int) -> WorkerDeath:
        death = super().reap(serial)
        if self._workers[serial].process.exitcode is not None:
            del self._numbers[serial]  # Its replacement may have the number.
        self.remove(serial)
        return death

    def collect_exited(self) -> None:
        """Forget the removed workers whose processes have ended."""
        if self.fork_server and not self.fork_server.poll() and self.can_grow:
            self.stop_growing()
        for handle in [handle for handle in self._removed if not handle.process.is_alive()]:
            self._removed.remove(handle)
            self._children = [child for child in self._children if child is not handle.process]
            self.serials.remove(handle.id.serial)
            self._numbers.pop(handle.id.serial, None)
            self._exited.append(handle.id.serial)

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        self._exited.extend(self.serials)
        if os.getpid() == self._owner_pid:
            self.queue.clear()
            self.queue.close()
        super().close(patience_s)

    def _next_id(self) -> WorkerId:
        """Take the lowest free number, but a new seed: a generator seeded alike would repeat its draws."""
        taken = set(self._numbers.values())
        number = next(number for number in itertools.count() if number not in taken)
        return WorkerId(next(_serials), number, next(self._seed_offsets), *self.epoch)

    def _register(self, handle: WorkerHandle) -> None:
        self.serials.add(handle.id.serial)
        self._numbers[handle.id.serial] = handle.id.number
        super()._register(handle)

    def _to_result(self, handle: WorkerHandle, reply: Any, files: list[Descriptor]) -> TaskResult:
        if isinstance(reply, Ready):
            self._has_grown |= handle.id.serial in self._starting
            self._starting.discard(handle.id.serial)
        elif isinstance(reply, Retired):
            handle.has_ended = True
        else:
            return super()._to_result(handle, reply, files)
        return TaskResult(NO_TASK, handle.id.serial, report=reply)

"""A crew whose workers come and go while they work through one board."""

import itertools
import socket
from typing import Any

from potluck.context.counters import Counters
from potluck.loader.workers import auto_worker
from potluck.loader.workers.deaths import WorkerDeath
from potluck.loader.workers.group import NO_TASK, QUICK_EXIT_S, Process, WorkerGroup, WorkerHandle
from potluck.loader.workers.messages import (
    QueuedTask,
    Ready,
    Retire,
    Retired,
    Task,
    TaskResult,
    WorkerConfig,
    WorkerId,
)
from potluck.loader.workers.status import TAKING, Position, StatusTable
from potluck.loader.workers.task_queue import TaskQueue
from potluck.machine.forks import Descriptor
from potluck.machine.notices import say_once
from potluck.protocol.wire import Wire

_MOST_STARTING = 64  # So many requests fit the template's socket.
_NO_TEMPLATE = "the process that starts them has ended"
_serials = itertools.count()


class AutoWorkerGroup(WorkerGroup):
    """Members are known by their serials. Only the thread that sends may add or remove any."""

    def __init__(self, context: Any, statuses: StatusTable) -> None:
        super().__init__(context, statuses)
        self.queue = TaskQueue()
        self.serials: set[int] = set()  # Of every worker whose process has not been seen to end.
        self._hired = 0
        self._numbers: dict[int, int] = {}  # What `worker_init_fn` was given.
        self._starting: set[int] = set()  # Hired from the template, and yet to take a task.
        self._retiring: set[int] = set()
        self._dismissed: list[WorkerHandle] = []
        self._can_hire = self._has_hired = False

    @property
    def can_grow(self) -> bool:
        return self._can_hire

    @property
    def active(self) -> list[int]:
        """Ordered by their numbers."""
        return sorted(self._members.keys() - self._retiring, key=self._numbers.__getitem__)

    def has_exactly(self, count: int) -> bool:
        return len(self._members) == count and not self._starting

    def start_directly(self, brief: WorkerConfig) -> int:
        hire = self._next_hire()
        with self.queue.reader() as tasks:
            self._start(auto_worker.main, hire, [brief], tasks)
        return hire.serial

    def start_fork_server(self, brief: WorkerConfig, tasks: socket.socket | None = None) -> None:
        with self.queue.reader() as reader:
            super().start_fork_server(brief, reader)
        self._can_hire = True

    def resize(self, count: int, brief: WorkerConfig) -> None:
        """A worker on its way out keeps its place until it has gone, since it still has its memory."""
        for serial in self.active[count:]:
            self.retire(serial)
        while self._can_hire and len(self.serials) < count and len(self._starting) < _MOST_STARTING:
            self._hire()
        if not self._members and not self._can_hire:
            self.start_directly(brief)  # The last workers were retiring when the template ended.

    def retire(self, serial: int) -> None:
        self._retiring.add(serial)
        self._send(self._members[serial], Retire())

    def recycle(self, serial: int) -> None:
        """The last worker stays until the template is known to be able to start another."""
        if self._has_hired or len(set(self.active) - self._starting) > 1:
            self.retire(serial)
        elif len(self.serials) == 1:
            self._hire()

    def remove(self, serial: int) -> None:
        """For a worker whose `Retired` has been received."""
        member = self._members.pop(serial)
        member.close()
        self._dismissed.append(member)
        self._retiring.discard(serial)
        self._starting.discard(serial)

    def reap(self, key: int) -> WorkerDeath:
        death = super().reap(key)
        self.remove(key)
        return death

    def replace(self, key: int, brief: WorkerConfig, is_needed: bool) -> int | None:
        """One that was only to join the others is not started by the trainer, whose dataset may differ."""
        if self._dismissed[-1].process.exitcode is not None:
            del self._numbers[key]  # Its replacement may have it.
        if (serial := self._hire()) is None and (is_needed or not self._template or not self._members):
            return self.start_directly(brief)
        return serial

    def repost(self, spot: Position, unanswered: list[Task]) -> None:
        """If it is not known which it had, some are made twice. The second answer is dropped."""
        if spot.place == TAKING:
            self.queue.clear()
        for task in unanswered:
            if spot.place == TAKING or task.number == spot.task:
                self.queue.enqueue(QueuedTask(task, *self.epoch))

    def do_without(self, reason: str) -> bool:
        if self._members:
            self._stop_hiring(self._trouble(reason))
        return bool(self._members)

    def collect_exited(self) -> list[int]:
        """The serials of dismissed workers whose processes have ended since the last call."""
        if self._template and not self._template.listen() and self._can_hire:
            self._stop_hiring(_NO_TEMPLATE)
        gone = [member for member in self._dismissed if not member.process.is_alive()]
        for member in gone:
            self._dismissed.remove(member)
            self._children = [child for child in self._children if child is not member.process]
            self.serials.remove(member.key)
            self._numbers.pop(member.key, None)
        return [member.key for member in gone]

    def close(self, patience_s: float = QUICK_EXIT_S) -> None:
        if self.is_owned:
            self.queue.clear()
            self.queue.close()
        super().close(patience_s)

    def _next_hire(self) -> WorkerId:
        """A number is used again, but never a seed: a generator seeded from it would repeat its draws."""
        taken = set(self._numbers.values())
        number = next(number for number in itertools.count() if number not in taken)
        self._hired += 1
        return WorkerId(next(_serials), number, self._hired - 1, *self.epoch)

    def _enrol(self, hire: WorkerId, process: Process, wire: Wire) -> None:
        self.serials.add(hire.serial)
        self._numbers[hire.serial] = hire.number
        super()._enrol(hire, process, wire)

    def _hire(self) -> int | None:
        if not self._can_hire:
            return None
        self._starting.add((hire := self._next_hire()).serial)
        if self._start_from_template(hire):
            return hire.serial
        self._starting.remove(hire.serial)
        self._stop_hiring(self._trouble(_NO_TEMPLATE))
        return None

    def _trouble(self, otherwise: str) -> str:
        return (self._template and self._template.trouble) or otherwise

    def _stop_hiring(self, reason: str) -> None:
        self._can_hire = False
        say_once(
            "hiring",
            f'num_workers="auto" can\'t add a worker during an epoch ({reason}). '
            "It carries on with those that it has, with the same batches.",
        )

    def _open(self, member: WorkerHandle, message: Any, files: list[Descriptor]) -> TaskResult:
        if isinstance(message, Ready):
            self._has_hired |= member.key in self._starting
            self._starting.discard(member.key)
        member.left = isinstance(message, Retired)
        if isinstance(message, Ready | Retired):
            return TaskResult(NO_TASK, Counters(), worker=member.key, report=message)
        outcome = super()._open(member, message, files)
        outcome.report = message.reading
        return outcome

"""A worker of a tuned loader: it takes its tasks from the board, measures them, and can be retired."""

import contextlib
import socket
import time

from potluck.context.counters import Counters
from potluck.loader.fetch.fetcher import WHOLE
from potluck.loader.workers import task_queue
from potluck.loader.workers.memory_probe import BatchStopwatch, MemoryProbe
from potluck.loader.workers.messages import (
    NewEpoch,
    QueuedTask,
    Ready,
    Reply,
    Retire,
    Retired,
    SampleReceiver,
    Shrink,
    Task,
    WorkerConfig,
    WorkerId,
    WorkerLoad,
)
from potluck.loader.workers.status import IDLE, TAKING
from potluck.loader.workers.worker import Order, Worker, work
from potluck.machine.forks import Descriptor
from potluck.protocol.wire import Wire, wait

_RINGS = 64


def main(hire: WorkerId, briefs: list[WorkerConfig], tasks: socket.socket, sock: socket.socket) -> None:
    with tasks, contextlib.suppress(EOFError):
        wire = Wire(sock).closed_in_children()
        work(hire, lambda: _AutoWorker(hire, briefs.pop(), wire, tasks))


class _AutoWorker(Worker):
    _leaves_marks = False

    def __init__(self, hire: WorkerId, brief: WorkerConfig, wire: Wire, tasks: socket.socket) -> None:
        super().__init__(hire, brief, wire)
        tasks.setblocking(False)
        self._tasks = tasks
        self._epoch = hire.epoch
        self._bell, self._bell_pull = socket.socketpair()  # Wakes it when there is something in the inbox.
        self._stopwatch, self._scales = BatchStopwatch(), MemoryProbe()
        self._cold = True
        self._receiver: SampleReceiver | None = None
        self._receipt: object = None
        self._remote_counters: Counters | None = None  # Not for this machine's server: the nodes tell theirs.

    def _serve(self) -> None:
        self._set_up()
        self._send(Ready(time.process_time()))
        self._stopwatch.restart()
        while post := self._next_post():
            if post.epoch != self._epoch:
                unreported = self._start_error if self._cold else None  # It may have had no task yet.
                self._epoch, self._cold = post.epoch, True
                self._start_epoch(NewEpoch(None, post.ticket))
                self._start_error = unreported or self._start_error
            self._answer_post(post)
            del post  # Its attachment keeps a file mapped.
        if not self._fetcher.cancelled:
            self._send(Retired())
        while not self._fetcher.cancelled:
            self._inbox.get()

    def _answer_post(self, post: QueuedTask) -> None:
        if post.attachment and self._start_error is None and (new_receiver := self._brief.new_receiver):
            batched = self._brief.fetch_options.batched
            self._receiver = self._receiver or new_receiver(self._brief.dataset, batched)
            self._remote_counters = Counters()
            self._fetcher.premade, self._receipt = self._receiver.receive(post, self._remote_counters)
        self._answer(post.task, Counters())
        self._fetcher.premade, self._receipt, self._remote_counters = {}, None, None

    def _next_post(self) -> QueuedTask | None:
        """None once it is retired or the loader has gone."""
        idled = False
        while True:
            if not self._inbox.empty():
                if (order := self._inbox.get()) is None or isinstance(order, Retire):
                    return None
                if isinstance(order, Shrink):
                    self._shrink(order)
                post = QueuedTask(order, self._epoch, None) if isinstance(order, Task) else None
            elif (post := self._take()) is None:
                if self._bell.fileno() in wait([], None, [self._tasks.fileno(), self._bell.fileno()]):
                    self._bell.recv(_RINGS)
                idled = True
            if post:
                if idled:
                    self._stopwatch.restart()
                return post

    def _take(self) -> QueuedTask | None:
        self._slate.place[0] = TAKING
        if post := task_queue.take(self._tasks):
            self._slate.note(post.task.number, WHOLE)
        else:
            self._slate.place[0] = IDLE
        return post

    def _hand_in(self, answer: Reply, files: list[Descriptor]) -> None:
        if self._remote_counters:
            answer.counters.add(self._remote_counters)
        private = self._scales.private()
        effort = self._stopwatch.lap(answer.samples, answer.parcel.size if answer.parcel else 0, self._cold)
        self._cold = False
        load = WorkerLoad(effort, private, self._stock.memory(), self._receipt)
        if self._send(answer._replace(reading=load), files):
            self._stopwatch.restart()

    def _deliver(self, order: Order | None) -> None:
        super()._deliver(order)
        with contextlib.suppress(OSError):  # The process is already on its way out.
            self._bell_pull.send(b"\0")

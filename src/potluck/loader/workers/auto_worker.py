"""A worker process of `num_workers="auto"`."""

import contextlib
import socket
import time

from potluck.context.counters import Counters
from potluck.loader.autoscale.load import BatchCost
from potluck.loader.batches.packing import PackedBatch
from potluck.loader.fetch.fetcher import WHOLE
from potluck.loader.workers import messages as m
from potluck.loader.workers import task_queue
from potluck.loader.workers.memory_probe import MemoryProbe
from potluck.loader.workers.status import IDLE, TAKING
from potluck.loader.workers.worker import Worker
from potluck.machine.fault_points import reach


class AutoWorker(Worker):
    """A worker that takes its tasks from the task queue, reports what each cost, and can be retired."""

    def __init__(
        self, worker_id: m.WorkerId, config: m.WorkerConfig, tasks: socket.socket, sock: socket.socket
    ) -> None:
        super().__init__(worker_id, config, sock)
        tasks.setblocking(False)
        self._tasks, self._epoch = tasks, worker_id.epoch
        self._timer, self._memory = self._fetcher.clock, MemoryProbe()
        self._timer.is_continuous = True
        self._cold = True  # Whether it has made no batch in this epoch.
        self._receiver: m.SampleReceiver | None = None

    def run(self) -> None:
        with self._tasks, contextlib.suppress(EOFError):  # The queue ends when the loader has gone.
            super().run()

    def _serve(self) -> None:
        self._send(m.Ready(time.process_time()))
        self._timer.restart()
        while queued := self._next_task():
            if queued.epoch != self._epoch:
                unreported = self._start_error if self._cold else None  # It may have had no task yet.
                self._epoch, self._cold = queued.epoch, True
                self._start_epoch(m.NewEpoch(None, queued.ticket))
                self._start_error = unreported or self._start_error
            self._reply_to(queued)
            del queued  # Its attachment keeps a file mapped.
        self._send(m.Retired())
        while True:  # Until the loader hangs up.
            self._inbox.clear()
            self._wait()

    def _next_task(self) -> m.QueuedTask | None:
        """Wait for a task, from the inbox before the queue. Return None once retired."""
        has_waited = False
        while True:
            with self._reading:
                self._read()
            if self._inbox:
                if isinstance(command := self._inbox.popleft(), m.Retire):
                    return None
                if isinstance(command, m.Shrink):
                    self._shrink(command)
                queued = m.QueuedTask(command, self._epoch, None) if isinstance(command, m.Task) else None
            elif (queued := self._take()) is None:
                self._wait(self._tasks.fileno())
                has_waited = True
            if queued:
                if has_waited:
                    self._timer.restart()
                return queued

    def _take(self) -> m.QueuedTask | None:
        self._status.place[0] = TAKING
        if queued := task_queue.take(self._tasks):
            reach("task taken", queued)
            self._status.begin(queued.task.number, WHOLE)
        else:
            self._status.place[0] = IDLE
        return queued

    def _reply_to(self, queued: m.QueuedTask) -> None:
        config, receipt, remote = self._config, None, None
        if queued.attachment and self._start_error is None and (new_receiver := config.new_receiver):
            self._receiver = self._receiver or new_receiver(config.dataset, config.fetch_options.batched)
            self._fetcher.premade, receipt = self._receiver.receive(queued, remote := Counters())
        reply, files = self._make_reply(queued.task, with_checkpoint=False)
        if remote:  # Added only now, so that this machine's server doesn't count them: the nodes' servers do.
            (counters := Counters(**reply.counts)).add(remote)
            reply = reply._replace(counts=vars(counters))
        private, size = self._memory.private(), PackedBatch(*reply.packed).size if reply.packed else 0
        cost = BatchCost(*self._timer.lap(), reply.samples, size, self._cold)
        self._cold = False
        load = m.WorkerLoad(cost, private, self._buffers.memory(), receipt)
        if self._send(tuple(reply._replace(load=load)), files):
            self._timer.restart()
        self._fetcher.premade = {}
        self._status.place[0] = IDLE

"""Iterating with `num_workers="auto"`.

Everything is decided in the caller's thread, inside `next`. Between two calls the workers serve themselves
from the board.
"""

import dataclasses
import math
import time
import weakref
from typing import Any

from potluck.client.store import Ticket
from potluck.loader.autoscale.autoscaler import Autoscaler
from potluck.loader.batches.packing import dumps
from potluck.loader.batches.structure import pinned_size_of
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.epoch.lookahead import Lookahead
from potluck.loader.parallel import ParallelIterator
from potluck.loader.remote import TaskSender
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.workers.auto_group import AutoWorkerGroup
from potluck.loader.workers.messages import (
    QueuedTask,
    Ready,
    Retired,
    Task,
    TaskResult,
    WorkerConfig,
    WorkerLoad,
)
from potluck.loader.workers.schedule import Schedule
from potluck.loader.workers.status import Position, StatusTable
from potluck.machine.cpus import usable_cpus
from potluck.machine.fault_points import reach
from potluck.machine.timeouts import timeouts

_ALARM_SHARE, _LEAST_ALARM = 0.1, 1 << 20  # Growth by so much of the room left brings the next tick forward.
_FIRST_S = 5.0  # In which it is never calm.
_BOARD = 0  # The schedule's one worker.
_BATCHES_A_BUFFER_WAITS = 8
# An epoch that is over sooner than this, or than so many starts of a worker, is not worth a template.
_SHORT_EPOCH_S, _SHORT_EPOCH_STARTS = 1.0, 20


class AutoIterator(ParallelIterator):
    _group: AutoWorkerGroup
    _autoscaler: Autoscaler

    def __init__(
        self, config: LoaderConfig, runtime: LoaderRuntime, sender: TaskSender | None = None
    ) -> None:
        self._sender = sender
        self._autoscaler = runtime.autoscaler(config)
        self._controller = self._autoscaler.controller
        self._controller.restarts = not config.persistent_workers
        self._epochs = 0
        self._tick_at = self._alarm = 0.0
        super().__init__(config, runtime)

    def _new_group(self, context: Any, config: LoaderConfig) -> AutoWorkerGroup:
        # A worker that is slow to end keeps its number for a while.
        return AutoWorkerGroup(context, StatusTable.blank(4 * self._autoscaler.most_workers))

    def _brief(self, config: LoaderConfig, ticket: Ticket | None) -> WorkerConfig:
        return dataclasses.replace(
            super()._brief(config, ticket),
            worker_count=self._autoscaler.most_workers,
            prefetch_factor=_BATCHES_A_BUFFER_WAITS,
            new_receiver=self._sender.new_receiver if self._sender else None,
        )

    def _fill_group(self, brief: WorkerConfig) -> None:
        autoscaler, controller, group = self._autoscaler, self._controller, self._group
        if self._sender:
            self._sender.load(brief)
        self._forget = weakref.finalize(self, autoscaler.exited.extend, group.serials)
        self._cpus, self._began = usable_cpus(), time.monotonic()
        for _ in range(controller.workers):
            group.start_directly(brief)
        self._launch_s = (time.monotonic() - self._began) / controller.workers
        short_s = max(_SHORT_EPOCH_S, _SHORT_EPOCH_STARTS * controller.start_s)
        if self._persistent or autoscaler.last_epoch_s > short_s:
            group.start_fork_server(brief)
        autoscaler.workers, autoscaler.last_epoch_s = controller.workers, math.inf

    def settle(self) -> None:
        """Samples are seeded one by one, so an abandoned epoch leaves no draws to wait for."""

    def _shutdown_workers(self) -> None:
        super()._shutdown_workers()
        self._forget()

    def _start_epoch(self, config: LoaderConfig, resuming: bool = False) -> None:
        if self._sender:
            self._sender.start_epoch(self._group.queue.writer, resuming)
        self._start_sampler(config)
        if resuming:
            self._epochs += 1
            self._group.queue.clear()
            self._recovery.pending.clear()
            self._group.epoch = self._epochs, self._begin_epoch(config)
        self._lookahead = Lookahead(self._sampler_iter, self._index_sampler, self._epoch.number)
        self._start_tasks(config, self._lookahead, self._lookahead.note_delivery)
        self._numbers = {}
        self._schedule = Schedule([_BOARD], 1, self._in_order)
        self._posted = 0
        self._sampler_end: BaseException | None = None
        self._delivered_at: float | None = None
        self._post()
        if not self._posted:
            self._raise_samplers_error()
        elif self._sender:
            self._sender.check(self._group.queue.writer, next(iter(self._recovery.pending.values()))[1])

    def _next_batch(self) -> tuple[Any, int]:
        if not self._close.alive:
            raise StopIteration
        delivered_at, self._waited_s = self._delivered_at, 0.0
        self._group.return_buffers()
        outcome = self._next_outcome()
        self._lookahead.note_delivery()
        self._post()
        self._delivered_at = time.monotonic()
        if delivered_at is not None:  # The loader's own work counts as step: no worker could take it over.
            elapsed_s = self._delivered_at - delivered_at
            self._controller.record_step(elapsed_s - self._waited_s)
            if self._sender:
                self._sender.record_batch(
                    outcome.samples, elapsed_s, self._waited_s, self._autoscaler.workers
                )
        self._controller.record_wait(self._waited_s, first=delivered_at is None)
        return self._hand_out(outcome)

    def _next_outcome(self) -> TaskResult:
        while self._hear(0):
            pass
        self._tend()
        self._post()
        answered_at = time.monotonic()
        spots: dict[int, Position] | None = None
        while (outcome := self._schedule.take()) is None:
            if self._schedule.idle:
                self._raise_samplers_error()
                self._end_epoch()
                raise StopIteration
            began = time.monotonic()
            left_s = answered_at + self._timeout - began if self._timeout else math.inf
            if spots is None and left_s <= self._timeout / 2:
                # The second half starts now, however long the trainer itself has been held up.
                spots, left_s = self._group.positions(), self._timeout / 2
                answered_at = began - left_s
            if left_s <= 0:
                self._recovery.time_out(spots or {})
            until_s = left_s - self._timeout / 2 if spots is None else left_s
            reach("waiting for a batch")
            heard = self._hear(max(0.0, min(timeouts.autoscale_s, until_s)))
            self._waited_s += time.monotonic() - began
            self._tend()
            if left_s <= 0 or (heard and (heard.number >= 0 or heard.worker_died)):
                answered_at, spots = time.monotonic(), None
        return outcome

    def _hear(self, patience_s: float | None) -> TaskResult | None:
        if (outcome := super()._hear(patience_s)) is not None and outcome.report is not None:
            self._note(outcome.worker, outcome.report)
        return outcome

    def _file(self, outcome: TaskResult) -> None:
        self._schedule.complete(outcome.number, outcome)
        if self._pinners:
            self._controller.record_pinned(pinned_size_of(outcome.batch), self._schedule.waiting)

    def _note(self, serial: int, news: WorkerLoad | Ready | Retired) -> None:
        controller = self._controller
        if isinstance(news, WorkerLoad):
            if self._sender:
                self._sender.record_load(news)
            effort = news.cost
            controller.record_batch(effort)
            at = effort.began + effort.wall_s
            controller.footprints.record(serial, at, news.private, news.buffers, controller.start_s)
            if controller.footprints.held > self._alarm:
                self._tick_at = 0.0
        elif isinstance(news, Ready):  # Launches follow one another; what comes after runs on every CPU.
            controller.start_s = self._launch_s + news.cpu_s / self._cpus
        else:
            self._group.remove(serial)
            self._recovery.forget(serial)

    def _tend(self) -> None:
        if self._sender and self._sender.poll():
            self._recovery.requeue()
        self._group.queue.flush()
        if (now := time.monotonic()) >= self._tick_at:
            self._steer(now)
            calm = self._group.has_exactly(self._controller.workers) and now > self._began + _FIRST_S
            self._tick_at = now + (timeouts.autoscale_calm_s if calm else timeouts.autoscale_s)
            self._post()

    def _steer(self, now: float) -> None:
        group, controller, autoscaler = self._group, self._controller, self._autoscaler
        autoscaler.exited.extend(group.collect_exited())
        stuck = self._persistent and not group.can_grow
        most = max(1, len(group.active)) if stuck else autoscaler.most_workers
        limits = autoscaler.update(
            now, self._runtime.session.job, most, group.has_exactly(controller.workers)
        )
        held = controller.footprints.held
        self._alarm = held + max(_ALARM_SHARE * (limits.memory - held), _LEAST_ALARM)
        if group.can_grow:
            for serial in controller.to_recycle(group.active, limits):
                group.recycle(serial)
        group.resize(controller.workers, self._recovery.worker_config)
        autoscaler.workers = controller.workers if group.can_grow else len(group.active)

    def _post(self) -> None:
        """An error of the sampler's waits for its turn, so the same batches come before it at any depth."""
        sender, depth = self._sender, self._controller.depth
        if sender:
            depth += int(min(sender.depth, self._controller.spare_depth))
        while self._sampler_end is None and self._schedule.in_flight < depth:
            try:
                number, work = self._tasks.next()
                task = Task(next(self._task_numbers), dumps(work))
            except StopIteration:
                self._sampler_end, self._controller.epoch_batches = StopIteration(), max(1, self._posted)
            except Exception as error:
                self._sampler_end = error
            else:
                self._posted += 1
                self._numbers[task.number] = number
                self._schedule.assign(task.number)
                self._recovery.pending[task.number] = None, task
                queued = QueuedTask(task, *self._group.epoch)
                if not (sender and sender.send(queued, work[0], self._epoch.number)):
                    self._group.queue.enqueue(queued)
        if self._posted > (self._controller.epoch_batches or math.inf):
            self._controller.epoch_batches = None

    def _raise_samplers_error(self) -> None:
        if self._sampler_end is not None and not isinstance(self._sampler_end, StopIteration):
            try:
                raise self._sampler_end
            finally:
                self._sampler_end = None  # A sampler that is not a generator may have more to give.

    def _end_epoch(self) -> None:
        self._autoscaler.last_epoch_s = time.monotonic() - self._began
        super()._end_epoch()
        if not self._persistent:
            self._forget()

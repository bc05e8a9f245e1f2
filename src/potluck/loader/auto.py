"""Iterating with `num_workers="auto"`.

Everything is decided in the caller's thread, inside `next`. Between two calls the workers take their tasks
from one shared queue.
"""

import dataclasses
import math
import time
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
from potluck.loader.workers import messages as m
from potluck.loader.workers.auto_group import AutoWorkerGroup
from potluck.loader.workers.schedule import Schedule
from potluck.loader.workers.status import StatusTable
from potluck.machine.cpus import usable_cpus
from potluck.machine.fault_points import reach
from potluck.machine.timeouts import timeouts

# Workers that grow by this share of the free memory, and by so many bytes, bring the next tick forward.
_GROWTH_SHARE, _LEAST_GROWTH = 0.1, 1 << 20
_WARM_UP_S = 5.0  # Ticks are frequent for so long after the workers start.
_QUEUE = 0  # The task queue, which the schedule sees as its only worker.
_BATCHES_A_BUFFER_WAITS = 8
# An epoch that is over sooner than this, or than so many starts of a worker, is not worth a fork server.
_SHORT_EPOCH_S, _SHORT_EPOCH_STARTS = 1.0, 20


class AutoIterator(ParallelIterator):
    """The iterator whose workers and prefetch depth follow the autoscaler. A `sender` adds a cluster."""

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
        self._tick_at = self._memory_threshold = 0.0
        super().__init__(config, runtime)

    def _new_group(self, context: Any, config: LoaderConfig) -> AutoWorkerGroup:
        # A worker that is slow to end keeps its number for a while.
        statuses = StatusTable.blank(4 * self._autoscaler.most_workers)
        return AutoWorkerGroup(context, statuses, self._autoscaler.exited)

    def _worker_config(self, config: LoaderConfig, ticket: Ticket | None) -> m.WorkerConfig:
        return dataclasses.replace(
            super()._worker_config(config, ticket),
            worker_count=self._autoscaler.most_workers,
            prefetch_factor=_BATCHES_A_BUFFER_WAITS,
            new_receiver=self._sender.new_receiver if self._sender else None,
        )

    def _start_group(self, worker_config: m.WorkerConfig) -> None:
        autoscaler, controller, group = self._autoscaler, self._controller, self._group
        if self._sender:
            self._sender.load(worker_config)
        self._cpus, self._began = usable_cpus(), time.monotonic()
        for _ in range(controller.workers):
            group.start_directly(worker_config)
        self._launch_s = (time.monotonic() - self._began) / controller.workers
        short_s = max(_SHORT_EPOCH_S, _SHORT_EPOCH_STARTS * controller.start_s)
        if self._persistent or autoscaler.last_epoch_s > short_s:
            group.start_fork_server(worker_config)
        autoscaler.workers, autoscaler.last_epoch_s = controller.workers, math.inf

    def settle(self) -> None:
        """Do nothing: samples are seeded one by one, so an abandoned epoch leaves no draws to wait for."""

    def _start_epoch(self, config: LoaderConfig, is_restart: bool = False) -> None:
        if self._sender:
            self._sender.start_epoch(self._group.queue.writer, is_restart)
        self._start_sampler(config)
        if is_restart:
            self._epochs += 1
            self._group.queue.clear()
            self._recovery.pending.clear()
            self._group.epoch = self._epochs, self._begin_epoch(config)
        self._lookahead = Lookahead(self._sampler_iter, self._index_sampler, self._epoch.number)
        self._start_tasks(config, self._lookahead, self._lookahead.note_delivery)
        self._epoch_numbers = {}
        self._schedule = Schedule([_QUEUE], 1, self._in_order)
        self._enqueued = 0
        self._sampler_end: BaseException | None = None
        self._delivered_at: float | None = None
        self._enqueue_tasks()
        if not self._enqueued:
            self._raise_samplers_error()
        elif self._sender:
            self._sender.check(self._group.queue.writer, next(iter(self._recovery.pending.values()))[1])

    def _next_batch(self) -> tuple[Any, int]:
        if not self._close.alive:
            raise StopIteration
        delivered_at, self._waited_s = self._delivered_at, 0.0
        self._group.return_buffers()
        while self._receive(0):
            pass
        self._maintain()
        self._enqueue_tasks()
        while (result := self._schedule.take()) is None:
            if self._schedule.idle:
                self._raise_samplers_error()
                self._end_epoch()
                raise StopIteration
            self._wait_for_reply()
        self._lookahead.note_delivery()
        self._enqueue_tasks()
        self._delivered_at = time.monotonic()
        if delivered_at is not None:  # The loader's own work counts as step: no worker could take it over.
            elapsed_s = self._delivered_at - delivered_at
            self._controller.record_step(elapsed_s - self._waited_s)
            if self._sender:
                self._sender.record_batch(result.samples, elapsed_s, self._waited_s, self._autoscaler.workers)
        self._controller.record_wait(self._waited_s, first=delivered_at is None)
        return self._hand_out(result)

    def _wait(self, seconds: float | None) -> bool:
        """Wait in ticks, so that the autoscaler keeps running. A worker's mere report is not a reply."""
        deadline = (began := time.monotonic()) + (seconds or math.inf)
        while began < deadline:
            reach("waiting for a batch")
            result = self._receive(min(timeouts.autoscale_s, deadline - began))
            self._waited_s += time.monotonic() - began
            self._maintain()
            if result and (result.number >= 0 or result.worker_died):
                return True
            began = time.monotonic()
        return False

    def _receive(self, timeout_s: float | None) -> m.TaskResult | None:
        if (result := super()._receive(timeout_s)) is not None and result.report is not None:
            self._record(result.worker, result.report)
        return result

    def _accept(self, result: m.TaskResult) -> None:
        self._schedule.complete(result.number, result)
        if self._pinners:
            self._controller.record_pinned(pinned_size_of(result.batch), self._schedule.waiting)

    def _record(self, serial: int, report: m.WorkerLoad | m.Ready | m.Retired) -> None:
        controller = self._controller
        if isinstance(report, m.WorkerLoad):
            if self._sender:
                self._sender.record_load(report)
            cost = report.cost
            controller.record_batch(cost)
            at = cost.began + cost.wall_s
            controller.footprints.record(serial, at, report.private, report.buffers, controller.start_s)
            if controller.footprints.held > self._memory_threshold:
                self._tick_at = 0.0
        elif isinstance(report, m.Ready):  # Launches follow one another; what comes after runs on every CPU.
            controller.start_s = self._launch_s + report.cpu_s / self._cpus
        else:
            self._group.remove(serial)
            self._recovery.forget(serial)

    def _maintain(self) -> None:
        """Flush the task queue, poll the cluster, and run the autoscaler if a tick is due."""
        if self._sender and self._sender.poll():
            self._recovery.requeue()
        self._group.queue.flush()
        if (now := time.monotonic()) >= self._tick_at:
            self._autoscale(now)
            is_steady = self._group.has_exactly(self._controller.workers) and now > self._began + _WARM_UP_S
            self._tick_at = now + (timeouts.autoscale_calm_s if is_steady else timeouts.autoscale_s)
            self._enqueue_tasks()

    def _autoscale(self, now: float) -> None:
        group, controller, autoscaler = self._group, self._controller, self._autoscaler
        group.collect_exited()
        is_capped = self._persistent and not group.can_grow
        most = max(1, len(group.active)) if is_capped else autoscaler.most_workers
        is_applied = group.has_exactly(controller.workers)
        limits = autoscaler.update(now, self._runtime.session.job, most, is_applied)
        held = controller.footprints.held
        self._memory_threshold = held + max(_GROWTH_SHARE * (limits.memory - held), _LEAST_GROWTH)
        if group.can_grow:
            for serial in controller.to_recycle(group.active, limits):
                group.recycle(serial)
        group.resize(controller.workers, self._recovery.worker_config)
        autoscaler.workers = controller.workers if group.can_grow else len(group.active)

    def _enqueue_tasks(self) -> None:
        """Fill the prefetch depth. A sampler's error waits for its turn, whatever the depth."""
        sender, depth = self._sender, self._controller.depth
        if sender:
            depth += int(min(sender.depth, self._controller.spare_depth))
        while self._sampler_end is None and self._schedule.in_flight < depth:
            try:
                number, work = self._tasks.next()
                task = m.Task(next(self._task_numbers), dumps(work))
            except StopIteration:
                self._sampler_end, self._controller.epoch_batches = StopIteration(), max(1, self._enqueued)
            except Exception as error:
                self._sampler_end = error
            else:
                self._enqueued += 1
                self._epoch_numbers[task.number] = number
                self._schedule.assign(task.number)
                self._recovery.pending[task.number] = None, task
                queued = m.QueuedTask(task, *self._group.epoch)
                if not (sender and sender.send(queued, work[0], self._epoch.number)):
                    self._group.queue.enqueue(queued)
        if self._enqueued > (self._controller.epoch_batches or math.inf):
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

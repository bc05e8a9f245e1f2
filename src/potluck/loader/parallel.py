"""Iterating with a fixed number of workers, which take turns. The sampler is read exactly when torch's is."""

import contextlib
import itertools
import multiprocessing.util
import os
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader

from potluck.client.store import Ticket
from potluck.context.torch_internals import untraced
from potluck.loader.batches.packing import dumps
from potluck.loader.batches.transfer import Transfer
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.iterator import BaseIterator
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.workers import fork_server
from potluck.loader.workers.group import Process, WorkerGroup
from potluck.loader.workers.launching import ctrl_c_deferred
from potluck.loader.workers.messages import NewEpoch, Task, TaskResult, WorkerConfig
from potluck.loader.workers.pinning import Pinner, pin
from potluck.loader.workers.recovery import Recovery
from potluck.loader.workers.repeated_draws import DrawComparison
from potluck.loader.workers.schedule import Schedule
from potluck.loader.workers.status import StatusTable
from potluck.machine import forks
from potluck.machine.fault_points import reach
from potluck.machine.timeouts import timeouts
from potluck.pipeline.warming import warm_up


class ParallelIterator(BaseIterator):
    """The iterator with worker processes.

    `_workers`, `_shutdown`, `_reset` and `_shutdown_workers` are torch's names, which other code uses.
    """

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime) -> None:
        super().__init__(config, runtime)
        if config.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        self._depth = config.prefetch_factor * config.num_workers
        self._in_order = config.in_order
        self._timeout = config.timeout
        self._persistent = config.persistent_workers
        self._task_numbers = itertools.count()  # Through all epochs, so that leftovers are recognised.
        self._draws = DrawComparison()
        warm_up(self._dataset)
        ticket = self._begin_epoch(config)
        self._group = self._new_group(config.multiprocessing_context or torch.multiprocessing, config)
        self._group.epoch = 0, ticket
        worker_config = self._worker_config(config, ticket)
        self._recovery = Recovery(self._group, worker_config, self._metrics.count_replacement, self._timeout)
        self._pinners: list[Pinner] = []
        self._close = weakref.finalize(self, _close, self._group, self._pinners)
        try:
            self._start_group(worker_config)
            self._start_pinning(config)  # Only now may CUDA start: a worker forked afterwards can't use it.
            self._start_epoch(config)
        except BaseException:
            self._close()
            raise

    @property
    def _workers(self) -> list[Process]:
        return self._group.processes

    @property
    def _shutdown(self) -> bool:
        return not self._close.alive

    @untraced
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Start another epoch with persistent workers. They first finish their tasks, and so their draws."""
        if not self._close.alive:
            raise RuntimeError("This loader's persistent workers have been shut down.")
        self._recovery.start_epoch()
        self._start_epoch(LoaderConfig.of(loader), is_restart=True)

    def _shutdown_workers(self) -> None:
        self._close()

    def settle(self) -> None:
        """Wait for persistent workers to finish the tasks of abandoned epochs, and so their draws."""
        while self._close.alive and any(task < self._first_task for task in self._recovery.pending):
            self._wait_for_reply()

    def _start_pinning(self, config: LoaderConfig) -> None:
        transfer = self._transfer = self._runtime.transfer(config)
        if transfer and transfer.is_async:
            self._pinners.append(Pinner(self._group, transfer.device.index, transfer.stage))
        elif self._pin_memory:
            self._pinners.append(Pinner(self._group, torch.accelerator.current_device_index(), pin))

    def _new_group(self, context: Any, config: LoaderConfig) -> WorkerGroup:
        return WorkerGroup(context, StatusTable.blank(config.num_workers))

    def _worker_config(self, config: LoaderConfig, ticket: Ticket | None) -> WorkerConfig:
        return WorkerConfig(
            dataset=self._dataset,
            fetch_options=self._fetch_options,
            init_fn=config.worker_init_fn,
            base_seed=self._base_seed,
            pipe_seed=self._pipe_seed,
            worker_count=config.num_workers,
            prefetch_factor=config.prefetch_factor,
            ticket=ticket,
            parent_pid=os.getpid(),
            statuses=self._group.statuses,
            checkpoints=dict(self._checkpoints.consumed),
        )

    def _start_group(self, worker_config: WorkerConfig) -> None:
        # Scripts change the dataset between epochs, which persistent workers must not see.
        keeps_dataset = self._persistent and not self._fetch_options.is_stream and fork_server.has_room()
        for number in range(worker_config.worker_count):
            if keeps_dataset and not number:
                self._group.start_with_fork_server(worker_config)
                # At exit, close before Python terminates the processes, or they can't reap their children.
                multiprocessing.util.Finalize(self, self._close, exitpriority=0)
            else:
                self._group.start(number, worker_config)

    def _start_epoch(self, config: LoaderConfig, is_restart: bool = False) -> None:
        self._start_sampler(config)  # For the second time in a first epoch, as torch does. It may draw.
        workers_seed = self._pipe_seed
        if is_restart or not self._has_drawn:
            self._seed_pipe(config)
        if is_restart:
            self._group.epoch = 0, (ticket := self._begin_epoch(config))
            self._group.broadcast(NewEpoch(self._pipe_seed, ticket))
            self._checkpoints.consumed = self._checkpoints.between_epochs()
        else:
            self._pipe_seed = workers_seed
        self._start_tasks(config, self._sampler_iter)
        self._epoch_numbers: dict[int, int | None] = {}  # Of the tasks in flight, within the epoch.
        self._first_task = next(self._task_numbers)
        workers, turn = self._group.numbers, self._progress.turn
        self._schedule: Schedule[TaskResult] = Schedule(workers, self._depth, self._in_order, turn)
        for _ in range(self._depth):
            self._assign_next()

    def _assign_next(self) -> None:
        """Send the epoch's next task, if there is one, to the worker whose turn it is."""
        try:
            number, work = self._tasks.next()
        except StopIteration:
            return
        task = Task(next(self._task_numbers), dumps(work))
        if (worker := self._schedule.assign(task.number)) is not None:
            if number is not None:  # A stream that has ended sends no more replies.
                self._epoch_numbers[task.number] = number
                self._recovery.pending[task.number] = worker, task
            self._group.send(worker, task)

    def _next_batch(self) -> tuple[Any, int]:
        if not self._close.alive:
            raise StopIteration
        self._group.return_buffers()
        while (result := self._schedule.take()) is None:
            if self._schedule.idle:
                self._end_epoch()
                raise StopIteration
            self._wait_for_reply()
        self._assign_next()
        if result.checkpoint:
            self._checkpoints.consumed[result.worker] = result.checkpoint
        self._progress.turn = result.worker + 1
        return self._hand_out(result)

    def _hand_out(self, result: TaskResult) -> tuple[Any, int]:
        """Count a result as delivered, and return its batch on the loader's device or raise its error."""
        if self._persistent and self._schedule.idle:  # Frameworks don't ask beyond an epoch's last batch.
            self._group.shrink()
        self._progress.deliver(self._epoch_numbers.pop(result.number, None))
        if result.skips:
            self._metrics.skipped.add(result.skips, result.samples)
        if result.error is not None:
            result.error.reraise()
        if (transfer := self._transfer) is None:
            return result.batch, result.samples
        if not transfer.is_async:
            return transfer.move(result.batch), result.samples
        batch = transfer.receive(result.sent or transfer.send(result.batch))
        self._send_ahead(transfer)
        return batch, result.samples

    def _send_ahead(self, transfer: Transfer) -> None:
        """Start copying one more batch, as device memory is scarce. A failure recurs in that batch's turn."""
        with contextlib.suppress(Exception):
            while self._schedule.peek() is None and self._receive(0):
                pass
            if (ahead := self._schedule.peek()) and ahead.error is None and ahead.sent is None:
                ahead.sent, ahead.batch = transfer.send(ahead.batch), None

    def _wait_for_reply(self) -> None:
        """Wait for a reply. A worker that does not move during the second half of `timeout` is stuck."""
        if not self._wait(self._timeout / 2 or None):
            positions = self._group.positions()
            if not self._wait(self._timeout / 2):
                self._recovery.time_out(positions)

    def _wait(self, seconds: float | None) -> bool:
        """Return whether a worker replies or dies within that time."""
        pending = self._recovery.pending
        awaited = self._group.statuses.awaited = next(iter(pending)) if pending else self._schedule.oldest
        if awaited < self._first_task:  # The batches of an abandoned epoch are dropped as they come.
            self._group.return_buffers()
        return self._receive(seconds) is not None

    def _receive(self, timeout_s: float | None) -> TaskResult | None:
        """Handle and return one message from a worker, or None if none comes. A dead worker is replaced."""
        self._recovery.check()
        if (result := (self._pinners[0] if self._pinners else self._group).receive(timeout_s)) is None:
            return None
        if result.counters:
            self._metrics.add_counters(result.counters)
            self._draws.add(result.worker, result.counters.draws)
        checkpoint = self._checkpoints.latest.get(result.worker)
        if not result.worker_died:
            if self._recovery.accept(result, checkpoint):
                self._accept(result)
        elif self._needs_replacing(result.worker):
            forks.reset_in_children(self)
            with ctrl_c_deferred():  # A replacement that stopped halfway would leave the loader unusable.
                if abandoned := self._recovery.recover(result.worker, checkpoint):
                    self._accept(abandoned)
        return result

    def reset_after_fork(self) -> None:
        """Drop the prefetched batches, which a new worker would keep for life. It can't free a device's."""
        if not self._pinners:
            self._schedule.drop_results()

    def _needs_replacing(self, worker: int) -> bool:
        return self._persistent or not self._fetch_options.is_stream or self._schedule.has_turns(worker)

    def _accept(self, result: TaskResult) -> None:
        """Keep a result for its turn, unless it ends a stream or is from an abandoned epoch."""
        result.checkpoint = self._checkpoints.receive(result.worker, result.changes or {})
        if result.number < self._first_task:
            self._checkpoints.consumed[result.worker] = result.checkpoint.between_epochs()
        elif not result.end_of_stream:
            self._schedule.complete(result.number, result)
        elif self._schedule.end_stream(result.number):
            self._assign_next()
            if result.skips:  # Its last items failed.
                self._metrics.skipped.note(result.skips)

    def _end_epoch(self) -> None:
        reach("epoch ending")
        if self._persistent:
            self._group.shrink()
        elif self._close.detach():
            _close(self._group, self._pinners, timeouts.worker_exit_s)
        self._finish_epoch()


@untraced
def _close(group: WorkerGroup, pinners: list[Pinner], *timeout_s: float) -> None:
    while pinners:
        pinners.pop().close()
    group.close(*timeout_s)

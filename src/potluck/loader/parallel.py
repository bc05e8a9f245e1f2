"""Iterating with workers. The sampler is read exactly when torch reads it."""

import contextlib
import itertools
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
from potluck.loader.workers.group import Process, WorkerGroup
from potluck.loader.workers.launching import ctrl_c_deferred
from potluck.loader.workers.messages import NewEpoch, Task, TaskResult, WorkerConfig
from potluck.loader.workers.pinning import Pinner, pin
from potluck.loader.workers.recovery import Recovery
from potluck.loader.workers.schedule import Schedule
from potluck.loader.workers.status import StatusTable
from potluck.machine import forks
from potluck.machine.fault_points import reach
from potluck.machine.timeouts import timeouts
from potluck.pipeline.warming import warm_up


class ParallelIterator(BaseIterator):
    """An iterator with worker processes. Its first four private names are torch's: other code uses them."""

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime) -> None:
        super().__init__(config, runtime)
        if config.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        self._depth = config.prefetch_factor * config.num_workers
        self._in_order = config.in_order
        self._timeout = config.timeout
        self._persistent = config.persistent_workers
        self._task_numbers = itertools.count()  # Through all epochs, so that leftovers are recognised.
        self._start_workers(config)
        try:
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
        config = LoaderConfig.of(loader)
        if not self._close.alive:
            raise RuntimeError("This loader's persistent workers have been shut down.")
        self._recovery.start_epoch()
        self._start_epoch(config, resuming=True)

    def _shutdown_workers(self) -> None:
        self._close()

    def settle(self) -> None:
        """Wait for persistent workers to finish the tasks of abandoned epochs, and so their draws."""
        while self._close.alive and any(task < self._first_task for task in self._recovery.pending):
            self._receive()

    def _start_workers(self, config: LoaderConfig) -> None:
        warm_up(self._dataset)
        ticket = self._begin_epoch(config)
        self._group = self._new_group(config.multiprocessing_context or torch.multiprocessing, config)
        self._group.epoch = 0, ticket
        brief = self._brief(config, ticket)
        self._recovery = Recovery(self._group, brief, self._metrics.count_replacement, self._timeout)
        self._pinners: list[Pinner] = []
        self._close = weakref.finalize(self, _close, self._group, self._pinners)
        try:
            self._fill_group(brief)
            # Only now may CUDA start: a worker that is forked afterwards can't use it.
            transfer = self._transfer = self._runtime.transfer(config)
            if transfer and transfer.is_async:
                self._pinners.append(Pinner(self._group, transfer.device.index, transfer.stage))
            elif self._pin_memory:
                self._pinners.append(Pinner(self._group, torch.accelerator.current_device_index(), pin))
        except BaseException:
            self._close()
            raise

    def _new_group(self, context: Any, config: LoaderConfig) -> WorkerGroup:
        return WorkerGroup(context, StatusTable.blank(config.num_workers))

    def _brief(self, config: LoaderConfig, ticket: Ticket | None) -> WorkerConfig:
        return WorkerConfig(
            dataset=self._dataset,
            fetch_options=self._recipe,
            init_fn=config.worker_init_fn,
            base_seed=self._base_seed,
            pipe_seed=self._pipe_seed,
            worker_count=config.num_workers,
            prefetch_factor=config.prefetch_factor,
            ticket=ticket,
            parent_pid=os.getpid(),
            statuses=self._group.statuses,
            checkpoints=dict(self._marks.consumed),
        )

    def _fill_group(self, brief: WorkerConfig) -> None:
        for number in range(brief.worker_count):
            self._group.start(number, brief)
        # Scripts change the dataset between epochs, which persistent workers don't see.
        if self._persistent and not self._recipe.is_stream:
            self._group.start_fork_server(brief)

    def _start_epoch(self, config: LoaderConfig, resuming: bool = False) -> None:
        self._start_sampler(config)  # For the second time in a first epoch, as torch does. It may draw.
        workers_seed = self._pipe_seed
        if resuming or not self._goes_on:
            self._seed_pipe(config)
        if resuming:
            self._group.epoch = 0, (ticket := self._begin_epoch(config))
            self._group.broadcast(NewEpoch(self._pipe_seed, ticket))
            self._marks.consumed = self._marks.between_epochs()
        else:
            self._pipe_seed = workers_seed
        self._start_tasks(config, self._sampler_iter)
        self._numbers: dict[int, int | None] = {}  # Of the tasks in flight, within the epoch.
        self._first_task = next(self._task_numbers)
        workers, turn = self._group.numbers, self._progress.turn
        self._schedule: Schedule[TaskResult] = Schedule(workers, self._depth, self._in_order, turn)
        for _ in range(self._depth):
            self._assign_next()

    def _assign_next(self) -> None:
        try:
            number, work = self._tasks.next()
        except StopIteration:
            return
        task = Task(next(self._task_numbers), dumps(work))
        if (worker := self._schedule.assign(task.number)) is not None:
            if number is not None:  # A stream that has ended answers no more.
                self._numbers[task.number] = number
                self._recovery.pending[task.number] = worker, task
            self._group.send(worker, task)

    def _next_batch(self) -> tuple[Any, int]:
        if not self._close.alive:
            raise StopIteration
        self._group.return_buffers()
        while (outcome := self._schedule.take()) is None:
            if self._schedule.idle:
                self._end_epoch()
                raise StopIteration
            self._receive()
        self._assign_next()
        if outcome.checkpoint:
            self._marks.consumed[outcome.worker] = outcome.checkpoint
        self._progress.turn = outcome.worker + 1
        return self._hand_out(outcome)

    def _hand_out(self, outcome: TaskResult) -> tuple[Any, int]:
        if self._persistent and self._schedule.idle:  # Frameworks don't ask beyond an epoch's last batch.
            self._group.shrink()
        self._progress.deliver(self._numbers.pop(outcome.number, None))
        if outcome.skips:
            self._metrics.skipped.add(outcome.skips, outcome.samples)
        if outcome.error is not None:
            outcome.error.reraise()
        if (transfer := self._transfer) is None:
            return outcome.batch, outcome.samples
        if not transfer.is_async:
            return transfer.move(outcome.batch), outcome.samples
        batch = transfer.receive(outcome.sent or transfer.send(outcome.batch))
        self._send_ahead(transfer)
        return batch, outcome.samples

    def _send_ahead(self, transfer: Transfer) -> None:
        """Only the next batch, since device memory is scarce. What fails here fails again in its own turn."""
        with contextlib.suppress(Exception):
            while self._schedule.peek() is None and self._hear(0):
                pass
            if (ahead := self._schedule.peek()) and ahead.error is None and ahead.sent is None:
                ahead.sent, ahead.batch = transfer.send(ahead.batch), None

    def _receive(self) -> None:
        """A worker that is in one place for the second half of a timeout is taken to be stuck."""
        owed = self._recovery.pending
        awaited = self._group.statuses.awaited = next(iter(owed)) if owed else self._schedule.oldest
        if awaited < self._first_task:  # The batches of an abandoned epoch are dropped as they come.
            self._group.return_buffers()
        if self._hear(self._timeout / 2 or None) is None:
            spots = self._group.positions()
            if self._hear(self._timeout / 2) is None:
                self._recovery.time_out(spots)

    def _hear(self, patience_s: float | None) -> TaskResult | None:
        self._recovery.check()
        if (outcome := (self._pinners[0] if self._pinners else self._group).receive(patience_s)) is None:
            return None
        self._metrics.add_counters(outcome.counters)
        mark = self._marks.latest.get(outcome.worker)
        if not outcome.worker_died:
            if self._recovery.accept(outcome, mark):
                self._file(outcome)
        elif self._is_missed(outcome.worker):
            forks.reset_in_children(self)
            with ctrl_c_deferred():  # A replacement that stopped halfway would leave the loader unusable.
                if given_up := self._recovery.recover(outcome.worker, mark):
                    self._file(given_up)
        return outcome

    def reset_after_fork(self) -> None:
        """A replacement would keep the prefetched batches for life. It must not free those of a device."""
        if not self._pinners:
            self._schedule.drop_results()

    def _is_missed(self, worker: int) -> bool:
        return self._persistent or not self._recipe.is_stream or self._schedule.has_turns(worker)

    def _file(self, outcome: TaskResult) -> None:
        outcome.checkpoint = self._marks.receive(outcome.worker, outcome.changes or {})
        if outcome.number < self._first_task:
            self._marks.consumed[outcome.worker] = outcome.checkpoint.between_epochs()
        elif not outcome.end_of_stream:
            self._schedule.complete(outcome.number, outcome)
        elif self._schedule.end_stream(outcome.number):
            self._assign_next()
            if outcome.skips:  # Its last items failed.
                self._metrics.skipped.note(outcome.skips)

    def _end_epoch(self) -> None:
        reach("epoch ending")
        if self._persistent:
            self._group.shrink()
        elif self._close.detach():
            _close(self._group, self._pinners, timeouts.worker_exit_s)
        self._finish_epoch()


@untraced
def _close(group: WorkerGroup, pinners: list[Pinner], *patience_s: float) -> None:
    while pinners:
        pinners.pop().close()
    group.close(*patience_s)

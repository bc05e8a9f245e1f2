"""Iterating with `cluster`: as under `"auto"`, but tasks reach the board by way of the other nodes."""

import copy
import math
import pickle
import time
from typing import Any

import numpy as np

from potluck.cluster import bundle
from potluck.cluster import messages as e
from potluck.cluster.shared_memory import SharedMemory
from potluck.loader.account import Account
from potluck.loader.auto import AutoIterator
from potluck.loader.epoch.seeding import name_of
from potluck.loader.workers.messages import QueuedTask, Ready, Retired, TaskResult, WorkerConfig, WorkerLoad
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.machine.notices import say_once
from potluck.pipeline.subsets import unwrapped

_FORGETTING = 0.99


class ClusterIterator(AutoIterator):
    def __init__(self, loader: Any, account: Account, address: str) -> None:
        self._cluster = account.cluster(address)
        self._numbering = account.numbering(loader.dataset)
        self._is_whole = not loader._auto_collation or bool(
            getattr(unwrapped(loader.dataset)[1], "__getitems__", None)
        )
        self._losses = self._cluster.losses
        self._batch_s = 0.0  # The longest of late.
        self._kit: Descriptor | None = None
        resumption, seed = account.resumption, copy.copy(account.seed)
        try:
            super().__init__(loader, account)
        except BaseException:
            if resumption is not None:  # The check comes after the epoch has taken it.
                account.resumption, account.seed, account.progress = resumption, seed, None
            raise

    def _fill_group(self, brief: WorkerConfig) -> None:
        arrays: list[Any] = []
        try:
            self._kit = self._pack(brief, arrays if self._persistent else None)
        except RuntimeError as error:
            if not self._cluster.is_checked:
                raise
            self._go_alone(str(error))  # Training is under way, and needs no cluster.
        super()._fill_group(brief)
        self._shared = SharedMemory(arrays) if arrays else None

    def _pack(self, brief: WorkerConfig, arrays: list[Any] | None) -> Descriptor:
        """The bytes are gone before any worker is forked, or each would keep them for life."""
        packed = bundle.packed(brief, self._numbering, self._account.memory, arrays)
        descriptor = Descriptor(anonymous_file("potluck-kit", 0))
        with open(descriptor.fd, "wb", closefd=False) as file:
            file.write(packed)
        return descriptor

    def _go_alone(self, reason: str) -> None:
        say_once(reason, f"a loader goes on without its cluster, with the same batches. {reason}")
        self._kit, self._cluster.borrowing.actors = None, 0

    @property
    def _has_cluster(self) -> bool:
        """Of two iterators at once, only the later has it."""
        return self._kit is not None and self._cluster.kit is self._kit

    def _start_epoch(self, loader: Any, resuming: bool = False) -> None:
        cluster, board = self._cluster, self._group.queue.writer
        if resuming and self._has_cluster:
            cluster.send(e.Recall())
        if resuming and self._kit and self._shared and self._shared.has_changed():
            self._go_alone(
                "Its dataset has a tensor or an array in shared memory that has changed, which other nodes "
                "can't see. Without persistent_workers, they get the dataset afresh for each epoch."
            )
        if self._kit and cluster.is_checked:
            cluster.assign(self._kit, board)
        super()._start_epoch(loader, resuming)
        if (
            self._kit
            and not cluster.is_checked
            and (owed := next(iter(self._recovery.pending.values()), None))
        ):
            cluster.check(self._kit, board, owed[1].indices)

    def _next_batch(self) -> tuple[Any, int]:
        before, cluster = self._delivered_at, self._cluster
        batch, samples = super()._next_batch()
        if before is not None and self._kit:
            window = cluster.borrowing.window
            window.elapsed_s += time.monotonic() - before
            window.waited_s += self._waited_s
            window.batches += 1
            window.delivered += samples
            cluster.borrowing.decide(
                self._autoscaler.workers, cluster.status.actors, cluster.status.available
            )
        return batch, samples

    def _file(self, outcome: TaskResult) -> None:
        self._cluster.borrowing.window.local_samples += outcome.samples - outcome.counters.remote
        super()._file(outcome)

    def _note(self, serial: int, news: WorkerLoad | Ready | Retired) -> None:
        if isinstance(news, WorkerLoad):
            self._cluster.borrowing.window.local_busy_s += news.cost.wall_s
            self._batch_s = max(news.cost.wall_s, _FORGETTING * self._batch_s)
        super()._note(serial, news)

    def _tend(self) -> None:
        self._cluster.tend(self._account.counters.shunned, self._batch_s, self._timeout or math.inf)
        if self._losses != self._cluster.losses:
            self._losses = self._cluster.losses
            self._recovery.requeue_all()
        super()._tend()

    def _most_in_flight(self) -> int:
        return super()._most_in_flight() + int(min(self._cluster.status.depth, self._controller.spare_depth))

    def _put_up(self, post: QueuedTask, indices: Any) -> None:
        if self._cluster.status.actors and self._has_cluster and (names := self._names(indices)):
            errand = e.RemoteTask(
                pickle.dumps(post), post.task.indices, self._epoch.number, names, self._is_whole
            )
            self._cluster.send(errand)
        else:
            super()._put_up(post, indices)

    def _names(self, indices: Any) -> list[int]:
        """As far as can be told, the same for every job that reads these samples."""
        names = [name_of(index) for index in indices] if self._recipe.batched else [name_of(indices)]
        is_numbered = bool(names) and max(names) < self._numbering.length
        numbers = self._numbering.numbers(np.array(names, np.int64)) if is_numbered else None
        return names if numbers is None else numbers.tolist()

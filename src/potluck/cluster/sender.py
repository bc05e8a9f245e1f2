"""The loader's side of a cluster: sending an iterator's tasks to the relay, and sizing what it borrows."""

import math
import pickle
from typing import Any

from potluck.cluster import bundle
from potluck.cluster import messages as m
from potluck.cluster.connection import ClusterConnection
from potluck.cluster.receiving import CheckingReceiver
from potluck.cluster.shared_memory import SharedMemory
from potluck.loader.auto import AutoIterator
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.epoch.seeding import index_id
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.workers.messages import QueuedTask, Task, WorkerConfig, WorkerLoad
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.machine.notices import say_once
from potluck.pipeline.subsets import unwrapped

_DECAY = 0.99  # Of the longest time for a batch, with each batch.


def cluster_iterator(config: LoaderConfig, runtime: LoaderRuntime, address: str) -> AutoIterator:
    """Return an `"auto"` iterator whose tasks go by way of the cluster at this address."""
    runtime.sender = ClusterSender(config, runtime, address)
    with runtime.history.kept_on_error():  # The nodes are checked after the epoch has taken the loaded state.
        return AutoIterator(config, runtime, runtime.sender)


class ClusterSender:
    """The `TaskSender` for a Ray cluster. It takes over the connection of the loader's previous sender."""

    new_receiver = CheckingReceiver

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime, address: str) -> None:
        last = runtime.sender._connection if isinstance(runtime.sender, ClusterSender) else None
        if last is None or last.address != address:
            last = ClusterConnection(address, last.samples if last else 0)
        self._connection: ClusterConnection = last
        self._numbering, self._memory = runtime.numbering(config.dataset), runtime.session.memory
        self._batched, self._timeout_s = config.batched, config.timeout or math.inf
        loads_batches = getattr(unwrapped(config.dataset)[1], "__getitems__", None)
        self._is_whole = not self._batched or bool(loads_batches)
        self._relays_lost = self._connection.relays_lost
        self._batch_s = 0.0  # A local worker's longest recent time for a batch.
        self._bundle: Descriptor | None = None
        self._arrays: list[Any] | None = [] if config.persistent_workers else None  # The dataset's.
        self._shared: SharedMemory | None = None

    @property
    def workers(self) -> int:
        return self._connection.status.actors

    @property
    def samples(self) -> int:
        return self._connection.samples

    @property
    def depth(self) -> int:
        return self._connection.status.depth

    def load(self, config: WorkerConfig) -> None:
        """Write the dataset bundle to a file. Workers that were forked with its bytes would keep them."""
        try:
            packed = bundle.packed(config, self._numbering, self._memory, self._arrays)
        except RuntimeError as error:
            if not self._connection.is_checked:
                raise
            self._run_alone(str(error))  # Training is under way, and needs no cluster.
            return
        self._bundle = Descriptor(anonymous_file("potluck-bundle", 0))
        with open(self._bundle.fd, "wb", closefd=False) as file:
            file.write(packed)

    def start_epoch(self, queue: int, resuming: bool) -> None:
        if not resuming:
            self._shared, self._arrays = SharedMemory(self._arrays) if self._arrays else None, None
        elif self._has_cluster():
            self._connection.send(m.CancelTasks())
        if resuming and self._bundle and self._shared and self._shared.has_changed():
            self._run_alone(
                "Its dataset has a tensor or an array in shared memory that has changed, which other nodes "
                "can't see. Without persistent_workers, they get the dataset afresh for each epoch."
            )
        if self._bundle and self._connection.is_checked:
            self._connection.assign(self._bundle, queue)

    def check(self, queue: int, task: Task) -> None:
        if self._bundle and not self._connection.is_checked:
            self._connection.check(self._bundle, queue, task.indices)

    def send(self, task: QueuedTask, indices: Any, epoch: int) -> bool:
        if not (self.workers and self._has_cluster() and (names := self._names(indices))):
            return False
        remote = m.RemoteTask(pickle.dumps(task), task.task.indices, epoch, names, self._is_whole)
        self._connection.send(remote)
        return True

    def poll(self) -> bool:
        self._connection.poll(self._batch_s, self._timeout_s)
        known, self._relays_lost = self._relays_lost, self._connection.relays_lost
        return known != self._relays_lost

    def record_load(self, load: WorkerLoad) -> None:
        connection, cost = self._connection, load.cost
        remote, rejected = load.receipt or (0, ())
        connection.samples += remote
        connection.rejected.update(rejected)
        connection.borrowing.window.local_samples += cost.samples - remote
        connection.borrowing.window.local_busy_s += cost.wall_s
        self._batch_s = max(cost.wall_s, _DECAY * self._batch_s)

    def record_batch(self, samples: int, elapsed_s: float, waited_s: float, local_workers: int) -> None:
        if self._bundle:
            borrowing, status = self._connection.borrowing, self._connection.status
            window = borrowing.window
            window.elapsed_s += elapsed_s
            window.waited_s += waited_s
            window.batches += 1
            window.delivered += samples
            borrowing.decide(local_workers, status.actors, status.available)

    def _run_alone(self, reason: str) -> None:
        say_once(reason, f"a loader goes on without its cluster, with the same batches. {reason}")
        self._bundle, self._connection.borrowing.actors = None, 0

    def _has_cluster(self) -> bool:
        """Return whether the relay has this sender's dataset. Of two iterators at once, the later wins."""
        return self._bundle is not None and self._connection.bundle is self._bundle

    def _names(self, indices: Any) -> list[int]:
        """Return a number for each sample that is likely to be the same in every job that reads it."""
        names = [index_id(index) for index in indices] if self._batched else [index_id(indices)]
        return self._numbering.numbers_of_ids(names) or names

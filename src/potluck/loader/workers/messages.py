"""What a loader and its workers send each other. They are one program, so this is pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from potluck.client.store import Ticket
from potluck.context.counters import Counters
from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.autoscale.load import BatchCost
from potluck.loader.batches.packing import PackedBatch
from potluck.loader.batches.transfer import PendingBatch
from potluck.loader.epoch.failures import Skips
from potluck.loader.fetch.fetcher import FetchOptions
from potluck.loader.state.checkpoints import Changes, WorkerCheckpoint
from potluck.loader.workers.status import StatusTable


class SampleReceiver(Protocol):
    """The hook through which a worker receives samples from other machines. See `loader/remote.py`."""

    def receive(self, task: "QueuedTask", counters: Counters) -> tuple[dict[int, Any], Any]:
        """Return the usable samples of the task's attachment, by position, and a receipt for the sender."""


@dataclass
class WorkerConfig:
    """All that a worker starts from. Under fork it is inherited, so nothing in it needs to pickle."""

    dataset: Any
    fetch_options: FetchOptions
    init_fn: Callable[[int], None] | None
    base_seed: int
    pipe_seed: int | None
    worker_count: int
    prefetch_factor: int
    ticket: Ticket | None
    parent_pid: int
    statuses: StatusTable
    checkpoints: dict[int, WorkerCheckpoint] = field(default_factory=dict)  # For resumed workers.
    new_receiver: Callable[[Any, bool], SampleReceiver] | None = None  # See `TaskSender`.


class Task(NamedTuple):
    number: int
    indices: bytes  # With their seeds. Pickled apart, so a failure to unpickle them is this task's error.


class FreedBuffers(NamedTuple):
    buffers: list[int]  # Nothing in the loader's process refers to them any more.


class Shrink(NamedTuple):
    """The worker has no tasks for now, and is to give back the memory that it keeps for the next ones."""

    kept: Sequence[int] = ()  # Buffers in use that the loader will never return.


class NewEpoch(NamedTuple):
    pipe_seed: int | None
    ticket: Ticket | None


class Restore(NamedTuple):
    mark: WorkerCheckpoint | None  # Of the worker that this one replaces.


class QueuedTask(NamedTuple):
    """A task for whichever worker is free. It brings its epoch along, as it may overtake any other order."""

    task: Task
    epoch: int
    ticket: Ticket | None
    attachment: memoryview | None = None  # For the `SampleReceiver`.


class WorkerId(NamedTuple):
    """Who a worker is."""

    serial: int  # Its key in the crew. Only a tuned loader never gives one twice.
    number: int  # For `worker_init_fn`. No other worker has it at the same time.
    seed_offset: int
    epoch: int
    ticket: Ticket | None
    is_tied: bool = True  # Whether the thread that starts it lasts as long as its process.


class Retire(NamedTuple):
    """Finish the task in hand, take no other, and answer with `Retired`."""


class Ready(NamedTuple):
    cpu_s: float  # That its start took.


class Retired(NamedTuple):
    """The worker holds no task, and will send nothing more."""


class WorkerLoad(NamedTuple):
    cost: BatchCost
    private: int  # The worker's memory
    buffers: int  # and that of its batch buffers.
    receipt: Any = None  # From its `SampleReceiver`, if the task had an attachment.


class Reply(NamedTuple):
    """Its parcel holds the batch or, if it `failed`, an `ExceptionWrapper`. No parcel ends a stream."""

    number: int
    parcel: PackedBatch | None
    failed: bool
    samples: int
    counters: Counters
    reading: WorkerLoad | None = None
    changes: Changes | None = None
    skips: Skips | None = None


@dataclass
class TaskResult:
    """An answer, unpacked."""

    number: int
    counters: Counters
    end_of_stream: bool = False
    batch: Any = None
    samples: int = 0
    error: ExceptionWrapper | None = None
    worker: int = 0
    changes: Changes | None = None
    checkpoint: WorkerCheckpoint | None = None  # The worker's, with those changes.
    skips: Skips | None = None
    sent: PendingBatch | None = None  # Once the batch is on its way to the device.
    report: WorkerLoad | Ready | Retired | None = None  # From a tuned loader's worker.
    fingerprint: int | None = None
    worker_died: bool = False  # Not an answer: the worker has ended unasked, and all that it sent has come.

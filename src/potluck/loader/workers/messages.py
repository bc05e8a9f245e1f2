"""What a loader and its workers send each other. They are one program, so the messages are pickled.

A `Task` and a `Reply` travel as plain tuples, since pickling a class costs as much as a small batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from potluck.client.store import Ticket
from potluck.context.counters import Counters
from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.autoscale.load import BatchCost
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


class WorkerId(NamedTuple):
    """What tells a worker from the others of its group, and the epoch that it starts in."""

    serial: int  # The group's name for it. With a fixed count it is `number`; "auto" never gives one twice.
    number: int  # For `worker_init_fn`. No other worker has it at the same time.
    seed_offset: int
    epoch: int
    ticket: Ticket | None
    dies_with_parent: bool = True  # The kernel watches the starting thread, so only the main thread will do.


class Task(NamedTuple):
    """The command to make one batch."""

    number: int
    indices: bytes  # With their seeds. Pickled apart, so a failure to unpickle them is this task's error.


class QueuedTask(NamedTuple):
    """A task for whichever worker is free. It names its epoch, as it may overtake any other command."""

    task: Task
    epoch: int
    ticket: Ticket | None
    attachment: memoryview | None = None  # For the `SampleReceiver`.


class Shrink(NamedTuple):
    """The command to free the memory that an idle worker keeps for its next tasks."""

    kept: Sequence[int] = ()  # Buffers in use that the loader will never return.


class NewEpoch(NamedTuple):
    """The command that starts a persistent worker's next epoch."""

    pipe_seed: int | None
    ticket: Ticket | None


class Restore(NamedTuple):
    """The command to take over a checkpoint of the worker that the receiver replaces."""

    checkpoint: WorkerCheckpoint | None


FreedBuffers = list[int]  # Those to which nothing in the trainer's process refers any more.


class Retire(NamedTuple):
    """The command to finish the current task, take no other, and reply `Retired`."""


Command = Task | NewEpoch | Restore | Retire | Shrink


class Ready(NamedTuple):
    """An "auto" worker's report that it has started."""

    cpu_s: float  # What the start took.


class Retired(NamedTuple):
    """An "auto" worker's report that it holds no task, and will send nothing more."""


class WorkerLoad(NamedTuple):
    """An "auto" worker's measurements, sent with each batch."""

    cost: BatchCost
    private: int  # The worker's memory
    buffers: int  # and that of its batch buffers.
    receipt: Any = None  # From its `SampleReceiver`, if the task had an attachment.


class Reply(NamedTuple):
    """A worker's reply to a task."""

    number: int
    packed: tuple[Any, ...] | None  # A `PackedBatch`, of an exception if it `failed`; None at a stream's end.
    failed: bool
    samples: int
    counts: dict[str, Any]  # The fields of its `Counters` that are not empty.
    changes: Changes | None
    skips: Skips | None
    load: WorkerLoad | None = None


@dataclass
class TaskResult:
    """What the trainer receives from a worker: an unpacked reply, a report, or the worker's death."""

    number: int
    worker: int  # Its serial.
    counters: Counters | None = None
    end_of_stream: bool = False
    batch: Any = None
    samples: int = 0
    error: ExceptionWrapper | None = None
    changes: Changes | None = None
    checkpoint: WorkerCheckpoint | None = None  # The worker's, with those changes.
    skips: Skips | None = None
    sent: PendingBatch | None = None  # Once the batch is on its way to the device.
    report: WorkerLoad | Ready | Retired | None = None
    fingerprint: int | None = None
    worker_died: bool = False  # All that it sent has been received before this.

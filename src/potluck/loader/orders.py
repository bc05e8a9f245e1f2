"""What a loader and its workers send each other. They are one program, so this is pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from potluck.client.store import Ticket
from potluck.loader.failures import Skips
from potluck.loader.fetcher import Recipe
from potluck.loader.marks import Changes, Mark
from potluck.loader.packing import Parcel
from potluck.loader.slates import Slates
from potluck.loader.transfer import Sent
from potluck.protocol.errands import Part
from potluck.steps.tally import Tally
from potluck.steps.torch_internals import ExceptionWrapper
from potluck.tuning.controller_load import Effort


@dataclass
class Brief:
    """All that a worker starts from. Under fork it is inherited, so nothing in it needs to pickle."""

    dataset: Any
    recipe: Recipe
    init_fn: Callable[[int], None] | None
    base_seed: int
    pipe_seed: int | None
    worker_count: int
    prefetch_factor: int
    ticket: Ticket | None
    parent_pid: int
    slates: Slates
    marks: dict[int, Mark] = field(default_factory=dict)  # Where resumed workers go on from.


class Task(NamedTuple):
    number: int
    indices: bytes  # With their seeds. Pickled apart, so a failure to unpickle them is this task's error.


class Freed(NamedTuple):
    buffers: list[int]  # Nothing in the loader's process refers to them any more.


class Shrink(NamedTuple):
    """The worker has no tasks for now, and is to give back the memory that it keeps for the next ones."""

    kept: Sequence[int] = ()  # Buffers in use that the loader will never return.


class NewEpoch(NamedTuple):
    pipe_seed: int | None
    ticket: Ticket | None


class Restore(NamedTuple):
    mark: Mark | None  # Of the worker that this one replaces.


class Post(NamedTuple):
    """A task for whichever worker is free. It brings its epoch along, as it may overtake any other order."""

    task: Task
    epoch: int
    ticket: Ticket | None
    parts: Sequence[Part] = ()  # Samples of it that other machines have made.


class Hire(NamedTuple):
    """Who a worker is."""

    serial: int  # Its key in the crew. Only a tuned loader never gives one twice.
    number: int  # For `worker_init_fn`. No other worker has it at the same time.
    seed_offset: int
    epoch: int
    ticket: Ticket | None
    is_tied: bool = True  # Whether the thread that starts it lasts as long as its process.


class Retire(NamedTuple):
    """Finish the task in hand, take no other, and answer with `Left`."""


class Ready(NamedTuple):
    cpu_s: float  # That its start took.


class Left(NamedTuple):
    """The worker holds no task, and will send nothing more."""


class Reading(NamedTuple):
    effort: Effort
    private: int  # The worker's memory
    buffers: int  # and that of its batch buffers.


class Answer(NamedTuple):
    """Its parcel holds the batch or, if it `failed`, an `ExceptionWrapper`. No parcel ends a stream."""

    number: int
    parcel: Parcel | None
    failed: bool
    samples: int
    tally: Tally
    reading: Reading | None = None
    changes: Changes | None = None
    skips: Skips | None = None


@dataclass
class Outcome:
    """An answer, unpacked."""

    number: int
    tally: Tally
    ran_dry: bool = False
    batch: Any = None
    samples: int = 0
    error: ExceptionWrapper | None = None
    worker: int = 0
    changes: Changes | None = None
    mark: Mark | None = None  # The worker's, with those changes.
    skips: Skips | None = None
    sent: Sent | None = None  # Once the batch is on its way to the device.
    news: Reading | Ready | Left | None = None  # From a tuned loader's worker.
    fingerprint: int | None = None
    is_loss: bool = False  # Not an answer: the worker has ended unasked, and all that it sent has come.

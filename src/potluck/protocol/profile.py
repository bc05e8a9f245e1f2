"""Where one loader's time has gone: all that `potluck top`, a report and a verdict are made from."""

from typing import Annotated, Literal

import msgspec

MOST_MOMENTS = 240
MOST_STEPS = 128
MOST_COSTS = MOST_STEPS + 32
MOST_LISTED = 20  # Of the slowest samples, and of the skipped ones.

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]

# Whose time it is. A `library` step or function runs as it was written, and a `function` is a shared one.
Role = Literal["decode", "kernel", "library", "function", "storage", "pool", "collation", "other"]
# What a thread is off the CPU for. A `peer` is another process or machine.
Wait = Literal["", "storage", "sleep", "lock", "peer", "system"]
WAITS: dict[Wait, str] = {
    "": "off the CPU",
    "storage": "waiting for a file",
    "sleep": "sleeping",
    "lock": "waiting for a lock or another thread",
    "peer": "waiting for the network or another process",
    "system": "waiting in a system call",
}


class Moment(msgspec.Struct, frozen=True, array_like=True):
    """A loader's totals at one moment, with its epoch and its number of workers."""

    at: Amount  # Seconds since the first epoch began.
    seconds: Amount  # Those of them that were within epochs.
    samples: Number
    waited_s: Amount
    workers: Number
    epoch: Number


class Stretch(msgspec.Struct, frozen=True):
    """Totals over some epochs in a row."""

    first_epoch: Number = 1
    epochs: Number = 0
    batches: Number = 0
    samples: Number = 0
    seconds: Amount = 0.0
    waited_s: Amount = 0.0  # Of `seconds`.
    start_s: Amount = 0.0  # Of `waited_s`: starting workers, and each epoch's first batch.
    first_batch_s: Amount = 0.0  # The mean time that a new worker takes to make its first batch.
    decoded: Number = 0
    reused: Number = 0
    # Means over `seconds`.
    workers: Amount = 0.0
    trainer_cpus: Amount = 0.0  # Kept busy by the loader's own process.
    idle_cpus: Amount = 0.0  # Among those that it may use.
    # Means for making one sample.
    cpu_s: Amount = 0.0
    blocked_s: Amount = 0.0  # Off the CPU and not for one: storage, locks, sleep.
    queued_s: Amount = 0.0  # Ready to run, with no CPU free.
    # Counts, as in `Counters`.
    read_ahead: Number = 0
    reads_queued: Number = 0
    unforeseen: Number = 0


class Cost(msgspec.Struct, frozen=True):
    """One part of the mean time that a sample takes: a step, a function, or some work of the loader's."""

    name: str
    role: Role
    cpu_s: Amount
    blocked_s: Amount = 0.0
    wait: Wait = ""  # What most of that is for.
    where: str = ""  # The files and lines at which it was seen most often.
    is_fixed: bool = False  # Whether nothing random was found in it or before it.
    # Only steps have the rest.
    node: str = ""  # Equal in loaders that have the same steps up to here.
    parent: str = ""
    size: Number = 0
    shared: bool = False
    reused: Number = 0
    remark: str = ""  # Why it has no kernel.

    @property
    def seconds(self) -> float:
        return self.cpu_s + self.blocked_s


class Slow(msgspec.Struct, frozen=True):
    """One of the slowest samples."""

    seconds: Amount
    sample: str
    file: str


class Skipped(msgspec.Struct, frozen=True):
    """A sample that raised and was skipped."""

    sample: str  # With its file.
    cause: str


class Profile(msgspec.Struct, tag=True, frozen=True):
    """One loader's settings and measurements. A job sends it to the server about once a second."""

    pid: Number = 0
    command: str = ""
    dataset: str = ""  # Its class.
    length: Number = 0  # Here and below, 0 is unknown.
    batch_size: Number = 0
    share: str = "exact"
    is_stream: bool = False
    is_tuned: bool = False
    is_persistent: bool = False
    is_in_order: bool = True
    is_pooled: bool = False
    workers: Number = 0
    prefetch_factor: Number = 0
    cpus: Amount = 1.0
    free_memory: Number = 0  # Before the first epoch.
    epoch_batches: Number = 0
    delivered: Number = 0  # Batches of the latest epoch.
    finished: bool = False  # Whether that epoch has been read to its end.
    stretch: Stretch = Stretch()  # The first epoch is left out once the later ones say enough.
    # They add up to the stretch's `cpu_s` and `blocked_s`. The steps come first, each after its parent.
    costs: Annotated[list[Cost], msgspec.Meta(max_length=MOST_COSTS)] = []
    moments: Annotated[list[Moment], msgspec.Meta(max_length=MOST_MOMENTS + 1)] = []
    recent: tuple[Moment, Moment] | None = None  # A few seconds ago, and now.
    slowest: Annotated[list[Slow], msgspec.Meta(max_length=MOST_LISTED)] = []
    skipped: Number = 0
    skips: Annotated[list[Skipped], msgspec.Meta(max_length=MOST_LISTED)] = []  # The first ones.

    @property
    def steps(self) -> list[Cost]:
        return [cost for cost in self.costs if cost.node]

"""What clients and the server say to each other: plain data, checked on arrival."""

import sys
from typing import Annotated, Literal

import msgspec

from potluck.machine.environment import DEFAULT_KEEP_S
from potluck.protocol.chains import MOST_CHAINS, Chain, NodeId, Plan, Sighting
from potluck.protocol.profile import Profile
from potluck.protocol.wire import ProtocolError

VERSION = 6  # Raise it when a message, the pool's layout or the form of a value changes between two releases.
RELEASE_ID = f"v{VERSION}-{sys.modules['potluck'].__version__}"  # In the socket's name, so that no two meet.

MAX_FRAME = 1 << 20
MOST_JOBS, MOST_WORKERS = 256, 4096
MOST_SAMPLES = 1 << 28  # In a dataset whose order is shared.
MOST_PROPOSED = 1 << 16
MOST_CPUS = 1 << 14
DEFAULT_SETTING = "default"  # The `memory_setting` of a job without POTLUCK_MEMORY.

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
Increment = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]  # Small, so that totals stay within 64 bits.
Name = Annotated[str, msgspec.Meta(max_length=64)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Cpus = Annotated[float, msgspec.Meta(ge=0, le=MOST_CPUS)]
Share = Literal["exact", "order", "all"]


class Message(msgspec.Struct, tag=True, frozen=True):
    """The base of the messages. Each is tagged with its class's name."""


class Join(Message, frozen=True):
    """A job arrives, and stays until the connection ends. Answered with `Welcome`."""

    job: Name
    dataset: Name
    pid: Count
    command: str
    memory: Count  # The pool's size, should this job be the only one.
    memory_setting: Name  # What `memory` was worked out from.
    limits: Annotated[list[Name], msgspec.Meta(max_length=64)] = []  # Those on its memory, by name.
    keep_s: Annotated[float, msgspec.Meta(ge=0)] = DEFAULT_KEEP_S  # How long the server is to stay after it.


class Attach(Message, frozen=True):
    """A worker asks for the pool. Answered with `Welcome` and the pool's descriptor."""

    job: Name
    dataset: Name


class EpochBegan(Message, frozen=True):
    """A job starts an epoch. Answered with `Round` under `share="all"`, and otherwise with `Ack`."""

    share: Share = "exact"
    shuffles: bool = False  # Whether the epoch's order could be shared.
    length: Count = 0  # Of the job's own dataset.
    weight: Annotated[float, msgspec.Meta(ge=1e-6, le=1)] = 1.0  # The share of it that this rank reads.
    in_flight: Increment = 0  # How many samples it asks for ahead of their use.
    rng_id: Name = ""  # Equal for jobs that make the same draws.
    seed: Seed = 0  # Under "all": the seed of its last group, or its own; and the first round it hasn't had.
    round: Increment = 0
    unannounced: Increment = 0  # Epochs since the last that the server was told of.


class OrderPart(Message, frozen=True):
    """The samples that the job still needs this epoch, as 32-bit numbers, in its own order."""

    size: Annotated[int, msgspec.Meta(ge=0, le=MOST_SAMPLES)]  # Of the dataset.
    samples: bytes
    last: bool


class AskSamples(Message, frozen=True):
    """A job under shared order asks which samples to read next. Answered with `ProposedSamples`."""

    count: Annotated[int, msgspec.Meta(ge=1, le=MOST_PROPOSED)]


class EpochFinished(Message, frozen=True):
    """The job has read its epoch to the end."""


class Report(Message, frozen=True):
    """Work done since the sender's last report."""

    samples: Increment = 0
    decoded: Increment = 0
    reused: Increment = 0
    hits: dict[NodeId, Increment] = {}
    digests: list[tuple[Count, NodeId]] = []  # Samples, each with the start of its file's key.
    sightings: list[Sighting] = []


class ChainProfiles(Message, frozen=True):
    """The chains that a worker has run. Any `Plan` that changes is sent to all the workers it concerns."""

    chains: Annotated[list[Chain], msgspec.Meta(max_length=MOST_CHAINS)]
    wants_reply: bool  # `Ack`, after those plans.


class Demand(Message, frozen=True):
    """What a job with `num_workers="auto"` could use, and the limits that it is under. Brings a `Grant`."""

    cpus: Cpus
    memory: Count
    held: Count  # By its workers and their batches.
    mask: Annotated[list[Increment], msgspec.Meta(min_length=1, max_length=MOST_CPUS)]
    quotas: Annotated[dict[Name, Cpus], msgspec.Meta(max_length=64)]  # By cgroup.
    free: Annotated[dict[Name, Count], msgspec.Meta(max_length=64)]  # By cgroup, and for the machine.


class AskSegment(Message, frozen=True):
    """A worker has released its segment and asks for another. Answered with `SegmentLease` or `PoolFull`.

    A worker's first brings the folders of the cgroups that limit its memory, as descriptors.
    """

    size: Count
    for_notes: bool = False  # Notes have segments of their own, which outlast the values.


class PoolFailure(Message, frozen=True):
    """A worker can't use the pool. Passed on to its job, which tells the user; then answered with `Ack`."""

    reason: str


class AskStatus(Message, frozen=True):
    """A command asks for `Status`."""


class AskProfile(Message, frozen=True):
    """A command asks for the next job's profile. Answered with `Profiled`, or with `Ack` after the last."""

    after: Count  # A job's number.


class Stop(Message, frozen=True):
    """A command stops the server. Answered with a last `Status`."""


class Welcome(Message, frozen=True):
    """The server accepts a job or a worker, and describes its pool."""

    memory: Count
    memory_setting: Name
    pid: Count = 0


class Stopping(Message, frozen=True):
    """The user has stopped the server. Sent to every job, so that none starts another at once."""


class Denied(Message, frozen=True):
    """The server's last message to a client that has passed a limit, or sent a bad request."""

    reason: str


class Ack(Message, frozen=True):
    """The reply to a request that has no result."""


class Round(Message, frozen=True):
    """The seed and the count of epochs that jobs under `share="all"` have in common."""

    seed: Seed
    number: Increment


class ProposedSamples(Message, frozen=True):
    """The samples that a job should read next, as 32-bit numbers."""

    samples: bytes  # Empty if the server has no order for the job.
    lacks_memory: bool = False  # Whether that is because the order would not fit under the server's limit.


class Advice(Message, frozen=True):
    """The server tells a job, unasked, that it would gain much from shared order."""

    jobs: Count
    decodes_per_file: float


class Grant(Message, frozen=True):
    """The most that a job's workers may use. No job waits for this reply to its `Demand`."""

    cpus: float
    memory: int


class SegmentLease(Message, frozen=True):
    """A range of the pool that one worker may fill."""

    start: Count
    end: Count
    generation: Count
    for_notes: bool = False


class PoolFull(Message, frozen=True):
    """The server has no segment for the worker."""

    room: Count  # The largest request that could be met just now.
    for_notes: bool = False


class Profiled(Message, frozen=True):
    """One job's latest profile."""

    number: int  # The job's.
    profile: Profile
    age_s: float
    ended: bool


class JobStatus(msgspec.Struct):
    """One job's line in `Status`."""

    number: int
    pid: int
    command: str
    share: str = "exact"
    epoch: int = 0
    samples: int = 0
    decoded: int = 0
    reused: int = 0


class Branch(msgspec.Struct):
    """A node of the tree. Its parent is the last one before it with a smaller depth."""

    depth: int
    name: str
    jobs: list[int]  # Their numbers.
    cost_us: float | None
    size: int
    published: bool
    reused: int


class Status(Message, frozen=True):
    """What `potluck status` shows."""

    server_pid: int
    jobs: list[JobStatus]
    decoded: int
    reused: int
    pool_bytes: int  # Its size, or less where the jobs' memory limits allow no more.
    pool_used_bytes: int
    saved_s: float = 0.0  # CPU time.
    tree: list[Branch] = []


_FromJob = Join | EpochBegan | EpochFinished | OrderPart | AskSamples | Report | Demand | Profile
_FromWorker = Attach | AskSegment | Report | ChainProfiles | PoolFailure
_ToJob = Round | ProposedSamples | Advice | Grant | PoolFailure | Stopping
_ToWorker = Plan | SegmentLease | PoolFull
Request = _FromJob | _FromWorker | AskStatus | AskProfile | Stop
Reply = Welcome | Ack | Denied | _ToJob | _ToWorker | Status | Profiled

encode = msgspec.msgpack.encode
_requests: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)
_replies: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def text(anything: str) -> str:
    """Return a string that fits a message: short, and without the surrogates of undecodable paths."""
    return anything[:1000].encode(errors="replace").decode()


def decode_request(payload: bytes) -> Request:
    try:
        return _requests.decode(payload)
    except _MALFORMED as error:
        raise ProtocolError(f"bad request: {error}") from error


def decode_reply(payload: bytes) -> Reply:
    try:
        return _replies.decode(payload)
    except _MALFORMED as error:
        raise ProtocolError(f"bad reply: {error}") from error

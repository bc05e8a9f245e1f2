"""What clients and the server say to each other: plain data, checked on arrival."""

from typing import Annotated

import msgspec

from potluck.protocol.wire import ProtocolError

# Part of the socket's name, so that two releases never meet. Raise it when a message or the pool's layout
# changes.
VERSION = 1
MAX_FRAME = 1 << 20

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
Increment = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]  # Small, so that totals stay within 64 bits.
Name = Annotated[str, msgspec.Meta(max_length=64)]


class Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Join(Message, frozen=True):
    """A job arrives, and stays until the connection ends. Answered with `Welcome`."""

    job: Name
    dataset: Name
    pid: Count
    command: str
    memory: Count  # The pool's size, should this job be the only one.
    memory_setting: Name  # What `memory` was worked out from.


class Attach(Message, frozen=True):
    """A worker asks for the pool. Answered with `Welcome` and the pool's descriptor."""

    job: Name
    dataset: Name


class EpochBegan(Message, frozen=True):
    """Answered with `Noted`, from which the job learns that the server is not paused."""


class EpochFinished(Message, frozen=True):
    """The job has read its epoch to the end."""


class Report(Message, frozen=True):
    """Work done since the sender's last report."""

    samples: Increment = 0
    decoded: Increment = 0
    reused: Increment = 0


class Borrow(Message, frozen=True):
    """A worker has given up its segment and asks for another. Answered with `Lent` or `Refused`."""

    size: Count


class Trouble(Message, frozen=True):
    """A worker can't use the pool. Passed on to its job, which tells the user; then answered with `Noted`."""

    reason: str


class AskStatus(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    """Answered with a last `Status`."""


class Welcome(Message, frozen=True):
    memory: Count
    memory_setting: Name


class Noted(Message, frozen=True):
    pass


class Lent(Message, frozen=True):
    start: Count
    end: Count
    generation: Count


class Refused(Message, frozen=True):
    room: Count  # The largest request that could be met just now.


class JobStatus(msgspec.Struct):
    pid: int
    command: str
    epoch: int = 0
    samples: int = 0
    decoded: int = 0
    reused: int = 0


class Status(Message, frozen=True):
    server_pid: int
    jobs: list[JobStatus]
    decoded: int
    reused: int
    pool_bytes: int
    pool_used_bytes: int


Request = Join | Attach | EpochBegan | EpochFinished | Report | Borrow | Trouble | AskStatus | Stop
Reply = Welcome | Noted | Lent | Refused | Trouble | Status

encode = msgspec.msgpack.encode
_requests: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)
_replies: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def text(anything: str) -> str:
    """Fit for a message: short, and without the surrogates that stand for undecodable bytes in paths."""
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

"""What a loader and its relay to a cluster say to each other, and what the relay leaves for a worker.

Tasks and samples pass through as bytes, which the relay never opens.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

_LENGTH = struct.Struct("<Q")


class RelayMessage(msgspec.Struct, tag=True, frozen=True):
    pass


class Assignment(RelayMessage, frozen=True):
    """Later errands are for this dataset. It comes with two files: the dataset's kit, and the board."""

    probe: bytes | None  # A task to try on every node first. Then it is answered with `Checked`.


class RemoteTask(RelayMessage, frozen=True):
    """Have the nodes make their samples of a task, and put it on the board with those that came."""

    post: bytes
    task: bytes
    epoch: int
    names: list[int]  # Of its samples, for routing.
    is_whole: bool  # Whether they can only be made together.


class CancelTasks(RelayMessage, frozen=True):
    """The errands under way are not wanted any more."""


class Want(RelayMessage, frozen=True):
    """Answered with `ClusterStatus`."""

    actors: int
    own_weight: float  # How many actors the local workers are worth.
    patience_s: float  # For an actor's next answer.
    shunned: list[str]  # Nodes that are not to be used again.


class Connected(RelayMessage, frozen=True):
    pass


class Checked(RelayMessage, frozen=True):
    usable: int
    refusals: list[str]


class ClusterStatus(RelayMessage, frozen=True):
    actors: int = 0  # That are ready.
    available: int = 0  # The most that this job may have.
    samples: int = 0  # Made since the last status,
    busy_s: float = 0.0  # and the actors' time for them.
    depth: int = 0  # Batches in flight that keep the actors busy.


class Notice(RelayMessage, frozen=True):
    topic: str
    text: str


class Failed(RelayMessage, frozen=True):
    reason: str


Order = Assignment | RemoteTask | CancelTasks | Want
Reply = Connected | Checked | ClusterStatus | Notice | Failed

encode = msgspec.msgpack.encode
orders: "msgspec.msgpack.Decoder[Order]" = msgspec.msgpack.Decoder(Order)
replies: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


class RemoteSamples(NamedTuple):
    node: str
    label: str  # The node's, for messages.
    data: memoryview


_contents = msgspec.msgpack.Decoder(list[tuple[str, str, int]])


def pack_attachment(parts: Sequence[RemoteSamples]) -> list[bytes | memoryview]:
    """Return the pieces of a task's attachment, to be written back to back after the pickled task."""
    contents = encode([(node, label, data.nbytes) for node, label, data in parts])
    return [_LENGTH.pack(len(contents)) + contents, *(part.data for part in parts)] if parts else []


def unpack_attachment(data: memoryview) -> list[RemoteSamples]:
    at, parts = _LENGTH.size + _LENGTH.unpack_from(data)[0], []
    for node, label, size in _contents.decode(data[_LENGTH.size : at]):
        parts.append(RemoteSamples(node, label, data[at : at + size]))
        at += size
    return parts

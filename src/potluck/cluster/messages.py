"""What a loader and its relay to a cluster say to each other, and what the relay leaves for a worker.

Tasks and samples pass through as bytes, which the relay never opens.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

DELIVERY = b"\1"  # The packet on the board that comes with a delivery's file.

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


class Recall(RelayMessage, frozen=True):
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


Order = Assignment | RemoteTask | Recall | Want
Reply = Connected | Checked | ClusterStatus | Notice | Failed

encode = msgspec.msgpack.encode
orders: "msgspec.msgpack.Decoder[Order]" = msgspec.msgpack.Decoder(Order)
replies: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


class RemoteSamples(NamedTuple):
    node: str
    label: str  # The node's, for messages.
    freight: memoryview


_contents = msgspec.msgpack.Decoder(tuple[bytes, list[tuple[str, str, int]]])


def delivery(post: bytes, parts: Sequence[RemoteSamples]) -> list[bytes | memoryview]:
    """To be written back to back."""
    contents = encode((post, [(node, label, freight.nbytes) for node, label, freight in parts]))
    return [_LENGTH.pack(len(contents)) + contents, *(part.freight for part in parts)]


def opened(data: memoryview) -> tuple[bytes, list[RemoteSamples]]:
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    post, listed = _contents.decode(data[_LENGTH.size : at])
    parts = []
    for node, label, size in listed:
        parts.append(RemoteSamples(node, label, data[at : at + size]))
        at += size
    return post, parts

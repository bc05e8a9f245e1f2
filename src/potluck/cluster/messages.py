"""The messages between a loader and its relay, and the attachment that the relay gives a task.

Tasks and samples pass through as bytes, which the relay never opens.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

_LENGTH = struct.Struct("<Q")


class RelayMessage(msgspec.Struct, tag=True, frozen=True):
    """The base of the messages. Each is tagged with its class's name."""


class SetDataset(RelayMessage, frozen=True):
    """Later tasks are for this dataset. It comes with two descriptors: the bundle and the task queue."""

    probe: bytes | None  # A task to try on every node first. Then it is answered with `Checked`.


class RemoteTask(RelayMessage, frozen=True):
    """Have the nodes make their samples of a task, and enqueue it with those that came."""

    queued: bytes  # The pickled `QueuedTask`.
    task: bytes  # Its indices and seeds.
    epoch: int
    names: list[int]  # Of its samples, for routing.
    is_whole: bool  # Whether they can only be made together.


class CancelTasks(RelayMessage, frozen=True):
    """The tasks under way are not wanted any more."""


class AskActors(RelayMessage, frozen=True):
    """The loader says how many actors it wants. Answered with `ClusterStatus`."""

    actors: int
    own_weight: float  # How many actors the local workers are worth.
    patience_s: float  # For an actor's next reply.
    rejected: list[str]  # Nodes that are not to be used again.


class Connected(RelayMessage, frozen=True):
    """The relay has reached the cluster."""


class Checked(RelayMessage, frozen=True):
    """How many nodes have passed their checks, and why the others have not."""

    usable: int
    refusals: list[str]


class ClusterStatus(RelayMessage, frozen=True):
    """The job's actors and their work."""

    actors: int = 0  # That are ready.
    available: int = 0  # The most that this job may have.
    samples: int = 0  # Made since the last status,
    busy_s: float = 0.0  # and the actors' time for them.
    depth: int = 0  # Batches in flight that keep the actors busy.


class Notice(RelayMessage, frozen=True):
    """A warning for the user."""

    topic: str
    text: str


class Failed(RelayMessage, frozen=True):
    """The relay's last message."""

    reason: str


Request = SetDataset | RemoteTask | CancelTasks | AskActors
Reply = Connected | Checked | ClusterStatus | Notice | Failed

encode = msgspec.msgpack.encode
requests: "msgspec.msgpack.Decoder[Request]" = msgspec.msgpack.Decoder(Request)
replies: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


class RemoteSamples(NamedTuple):
    """The serialised samples that one actor has made for a task."""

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

"""Workers' checkpoints, from which a resumed or a replaced worker goes on.

Workers run ahead of the trainer, so each reply says what has changed, and the loader keeps the checkpoint of
the last batch that it has handed out.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from potluck.loader.state.generators import Generators, capture, restore
from potluck.loader.state.loaded_states import has_usable_state
from potluck.loader.state.own_states import SMALL, Snapshot, Snapshots, is_stateful, snapshot

Changes = dict[str, Any]  # Fields of a `WorkerCheckpoint`.

_MOST_STREAM_BYTES = 32 << 20  # A larger state is the data itself, not a position in it.
_UNKNOWN = Generators(b"", b"", b"")


class WorkerCheckpoint(msgspec.Struct, frozen=True):
    """A worker's state after a batch: its generators, its dataset's own state and its stream's position."""

    torch: bytes | None = None
    python: bytes | None = None
    numpy: bytes | None = None
    opening: tuple[Generators, ...] = ()  # At a stream's `iter`, and at its first `next`.
    fetches: int = 0  # From the stream, in this epoch,
    width: int = 0  # each of so many samples.
    ended: bool = False
    own: bytes | None = None  # The pickled states of the dataset and its iterator,
    trouble: str | None = None  # or why they could not be had.
    is_too_large: bool = False  # Whether they were left out for their size.
    behind: int = 0  # The fetches since `own` was taken, which is not after each if it is large,
    at_own: Generators | None = None  # and the generators then.
    is_optional: bool = False  # Whether a dataset that refuses `own` starts afresh instead of raising.

    def between_epochs(self) -> "WorkerCheckpoint":
        return replace(self, opening=(), fetches=0, ended=False, behind=0, at_own=None)

    def restore_generators(self) -> None:
        if self.torch and self.python and self.numpy:
            restore(Generators(self.torch, self.python, self.numpy))


class CheckpointTracker:
    """The fetcher's side of the checkpoints. It holds no stream without a state, so generators can close."""

    def __init__(self, dataset: Any, is_stream: bool) -> None:
        self.dataset = dataset if has_usable_state(dataset) else None
        self._generators = _UNKNOWN  # As last sent.
        self._sent: Changes = {}
        # Only a stream can be read on from an older state.
        self._snapshots = Snapshots(_MOST_STREAM_BYTES if is_stream else SMALL)
        self._own = Snapshot()
        self.begin(None, ())

    def begin(self, stream: object, opening: tuple[Generators, ...]) -> None:
        self.follow(stream)
        self.opening, self.fetches, self.width, self.ended = opening, 0, 0, False
        self._own_at = 0
        self._at_own: Generators | None = None
        self._is_resumed = False

    def follow(self, stream: object) -> None:
        self._stream = stream if is_stateful(stream) else None

    def resume(self, checkpoint: WorkerCheckpoint) -> None:
        """Go to where the checkpoint's own state was taken. A stream may not show that until it is read."""
        self.fetches = self._own_at = checkpoint.fetches - checkpoint.behind
        self.width, self.ended = checkpoint.width, checkpoint.ended and not checkpoint.behind
        self._own, self._at_own, self._is_resumed = Snapshot(checkpoint.own), checkpoint.at_own, True

    @property
    def has_state(self) -> bool:
        return self._stream is not None or self.dataset is not None

    def note_fetch(self, width: int) -> None:
        if len(self.opening) == 1 and not self.fetches:
            self.opening += (capture(),)
        self.fetches, self.width = self.fetches + 1, width

    def position(self, is_routine: bool = False) -> Changes:
        """Return the dataset's position. A routine call, as for every batch, may give an older state."""
        position = {
            "opening": self.opening,
            "fetches": self.fetches,
            "width": self.width,
            "ended": self.ended,
        }
        if not self.has_state:
            return position
        if not (self._is_resumed and self.fetches == self._own_at):
            self._take_state(is_routine)
        own, behind = self._own, self.fetches - self._own_at
        return position | {
            "own": own.content,
            "trouble": own.trouble,
            "is_too_large": own.is_too_large,
            "behind": behind if own.content else 0,
            "at_own": self._at_own,
        }

    def _take_state(self, is_routine: bool) -> None:
        owners = {"dataset": self.dataset, "stream": self._stream}
        is_needed = self.ended or not self._own_at
        if own := self._snapshots.take(owners, is_needed) if is_routine else snapshot(owners):
            self._own, self._own_at = own, self.fetches
            self._at_own = capture() if len(own.content or b"") > SMALL else None

    def changes(self, draws_matter: bool) -> Changes:
        changes: Changes = {}
        if draws_matter and (now := capture()) != (last := self._generators):
            self._generators = now
            changes = {
                n: it for n in ("torch", "python", "numpy") if (it := getattr(now, n)) != getattr(last, n)
            }
        if self.fetches or self.has_state:
            sent, self._sent = self._sent, self.position(is_routine=True)
            changes.update(item for item in self._sent.items() if sent.get(item[0], sent) != item[1])
        return changes


class WorkerCheckpoints:
    """The loader's side: each worker's checkpoint as of its `latest` reply and its last `consumed` batch."""

    def __init__(self, resumed: dict[int, WorkerCheckpoint]) -> None:
        self.latest = dict(resumed)
        self.consumed = dict(resumed)

    def receive(self, worker: int, changes: Changes) -> WorkerCheckpoint:
        checkpoint = self.latest.get(worker) or WorkerCheckpoint()
        self.latest[worker] = checkpoint = replace(checkpoint, **changes) if changes else checkpoint
        return checkpoint

    def between_epochs(self) -> dict[int, WorkerCheckpoint]:
        return {worker: checkpoint.between_epochs() for worker, checkpoint in self.latest.items()}

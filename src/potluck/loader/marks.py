"""Where a worker stood after a batch: its generators, its dataset's own state and its place in a stream.

Workers run ahead of the trainer, so each answer says what has changed, and the loader keeps the mark of the
last batch that it has handed out.
"""

import pickle
from typing import Any

import msgspec
from msgspec.structs import replace

from potluck.loader.generators import Generators, Watcher, capture, restore

Changes = dict[str, Any]  # Fields of a `Mark`.


class Mark(msgspec.Struct, frozen=True):
    torch: bytes | None = None
    python: bytes | None = None
    numpy: bytes | None = None
    opening: tuple[Generators, ...] = ()  # At a stream's `iter`, and at its first `next`.
    fetches: int = 0  # From the stream, in this epoch,
    width: int = 0  # each of so many samples.
    ended: bool = False
    own: bytes | None = None  # The pickled states of the dataset and its iterator,
    trouble: str | None = None  # or why they could not be had.

    def between_epochs(self) -> "Mark":
        return replace(self, opening=(), fetches=0, ended=False)

    def restore_generators(self) -> None:
        if self.torch and self.python and self.numpy:
            restore(Generators(self.torch, self.python, self.numpy))


def is_stateful(thing: object) -> bool:
    """Asks the class, as a `__getattr__` may answer to anything."""
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def own_states(**owners: Any) -> tuple[bytes | None, str | None]:
    """Pickled, since a state may be a live object. A failure matters only if someone asks for the state."""
    try:
        return pickle.dumps({name: it.state_dict() for name, it in owners.items() if is_stateful(it)}), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


class Trail:
    """Kept by a fetcher. It holds a stream only if that has a state: an abandoned generator must close."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._watcher = Watcher()
        self._told: Changes = {}
        self.begin(None, ())

    def begin(self, stream: object, opening: tuple[Generators, ...]) -> None:
        self.follow(stream)
        self.opening, self.fetches, self.width, self.ended = opening, 0, 0, False

    def follow(self, stream: object) -> None:
        self._stream = stream if is_stateful(stream) else None
        self.has_state = self._stream is not None or is_stateful(self._dataset)

    def note_fetch(self, width: int) -> None:
        if len(self.opening) == 1 and not self.fetches:
            self.opening += (capture(),)
        self.fetches, self.width = self.fetches + 1, width

    def place(self) -> Changes:
        place = {"opening": self.opening, "fetches": self.fetches, "width": self.width, "ended": self.ended}
        if self.has_state:
            place["own"], place["trouble"] = own_states(dataset=self._dataset, stream=self._stream)
        return place

    def changes(self, draws_matter: bool) -> Changes:
        changes: Changes = self._watcher.changes() if draws_matter else {}
        if self.fetches or self.has_state:
            told, self._told = self._told, self.place()
            changes.update(item for item in self._told.items() if told.get(item[0], told) != item[1])
        return changes


class Marks:
    """The loader's side, for as long as its workers live."""

    def __init__(self, resumed: dict[int, Mark]) -> None:
        self.latest = dict(resumed)
        self.consumed = dict(resumed)

    def receive(self, worker: int, changes: Changes) -> Mark:
        mark = self.latest.get(worker) or Mark()
        self.latest[worker] = mark = replace(mark, **changes) if changes else mark
        return mark

    def between_epochs(self) -> dict[int, Mark]:
        return {worker: mark.between_epochs() for worker, mark in self.latest.items()}

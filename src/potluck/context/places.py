"""The places in a dataset's chains, each with what has been measured there. They form a tree."""

import statistics
from collections import deque

import xxhash

from potluck.protocol.chains import LONGEST_CHAIN, Kind, Step

_MOST_PLACES = 512  # In one tree. A dataset that changes a parameter for every sample has no end of them.
_MOST_SIZES = 256


class Times(deque[float]):
    """The latest times of one piece of work, without the first, which also pays for checks and tables."""

    def __init__(self) -> None:
        super().__init__(maxlen=31)
        self.total_count = 0

    def add(self, seconds: float) -> None:
        self.total_count += 1
        if self.total_count > 1:
            self.append(seconds)


class Place:
    """The result of a decode or of a chain's first steps, whichever the sample. Its `node` names it."""

    def __init__(self, node: bytes, name: str, parent: "Place | None" = None) -> None:
        self.node, self.name, self.parent = node, name, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.tree: list[Place] = parent.tree if parent else []  # All its places, in order of appearance.
        self.tree.append(self)
        self.children: dict[str, Place] = {}

        self.kind: Kind = "private"  # A guess, which the server corrects from the keys that recur.
        self.no_kernel: str | None = None  # The reason, if the step is left to its library.
        self.not_shared: str | None = None
        self.own = Times()  # Of the step's call.
        self.deferred = Times()  # Of the operations that it recorded, which a pooled result spares.
        self.blocked = Times()
        self.runs = self._total_size = 0
        self._by_source: dict[object, bytes] = {}

    def after(self, label: str, name: str) -> "Place | None":
        """Return the place after the step with this label, or None if there are too many places."""
        if (child := self.children.get(label)) is None:
            if len(self.tree) >= _MOST_PLACES or self.depth + 1 >= LONGEST_CHAIN:
                return None
            node = xxhash.xxh3_64_digest(self.node + label.encode(errors="replace"))
            child = self.children[label] = Place(node, name, self)
        return child

    def note_size(self, size: int) -> None:
        self.runs, self._total_size = self.runs + 1, self._total_size + size

    @property
    def size(self) -> int | None:
        return self._total_size // self.runs if self.runs else None

    def compare(self, source: object, operations: bytes) -> None:
        """Guess the kind: a step is probably fixed if sources of one size all get the same operations."""
        if self.kind not in ("unknown", "fixed"):
            return
        if source not in self._by_source:
            if len(self._by_source) < _MOST_SIZES:
                self._by_source[source] = operations
        else:
            self.kind = "fixed" if self._by_source[source] == operations else "random"

    def step(self) -> Step:
        # Photos differ in cost and some operations run only at times, whereas a call's outliers are noise.
        own_us = statistics.median(self.own) * 1e6 if self.own else 0.0
        deferred_us = statistics.fmean(self.deferred) * 1e6 if self.deferred else 0.0
        is_timed = bool(self.deferred) or (bool(self.own) and self.kind in ("cheap", "private"))
        name = self.name[:100].encode(errors="replace").decode()
        return Step(self.node, name, self.kind, own_us + deferred_us if is_timed else None, self.size, own_us)

    def path(self) -> list["Place"]:
        return [*self.parent.path(), self] if self.parent else [self]

"""The places in a dataset's chains, each with what has been measured there. They form a tree."""

import xxhash

from potluck.protocol.chains import LONGEST_CHAIN, Kind, Step

_MOST_PLACES = 512  # In one tree. A dataset that changes a parameter for every sample has no end of them.
_MOST_SIZES = 256


class Times:
    """The mean time of one piece of work. It leaves out the first, which also pays for checks and tables."""

    count, _total_s = 0, 0.0

    def add(self, seconds: float, is_new_run: bool = True) -> None:
        self.count += is_new_run
        self._total_s += seconds if self.count > 1 else 0.0

    @property
    def mean_us(self) -> float:
        return 1e6 * self._total_s / max(self.count - 1, 1)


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
        own_us, deferred_us = self.own.mean_us, self.deferred.mean_us
        is_timed = self.deferred.count > 1 or (self.own.count > 1 and self.kind in ("cheap", "private"))
        name = self.name[:100].encode(errors="replace").decode()
        return Step(self.node, name, self.kind, own_us + deferred_us if is_timed else None, self.size, own_us)

    def path(self) -> list["Place"]:
        return [*self.parent.path(), self] if self.parent else [self]

"""What the fast paths did and didn't do."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from potluck.protocol.chains import Step


class Note(NamedTuple):
    """A step as the user is told about it."""

    step: Step
    no_kernel: str | None  # Why not, if none stands in for it.
    not_shared: str | None  # Why not, if its results can't be.
    published: bool
    standalone: bool  # Whether it is in no chain: a shared function, or a decoder other than Pillow's.
    blocked_us: float = 0.0  # For each run, asleep or waiting for something.


class Timing(NamedTuple):
    """What making a batch took. It also stands for the untimed ones before it."""

    samples: int
    cpu_s: float
    blocked_s: float
    queued_s: float
    slowest: tuple[float, str, str] | None  # A sample's seconds, name and file.
    cold: bool  # Its maker's first, which also pays for imports, checks and page faults.


@dataclass
class Counters:
    decoded: int = 0
    reused: int = 0
    fused: int = 0
    reordered: int = 0
    computed: int = 0
    rechecked: int = 0
    timing: Timing | None = None
    left_alone: Counter[str] = field(default_factory=Counter)
    hits: Counter[bytes] = field(default_factory=Counter)  # Values taken from the pool, by node.
    warnings: set[str] = field(default_factory=set)
    sample_digests: list[tuple[int, bytes]] = field(default_factory=list)  # Which file some samples were.
    chains: list[tuple[Note, ...]] = field(
        default_factory=list
    )  # All that the worker knows, if that changed.

    def warn(self, text: str) -> None:
        """For the loader's process to log, once however many workers say it."""
        self.warnings.add(text)

    def leave(self, what: str, why: str) -> str:
        """Count one use of the library's own code. Returns its key in `left_alone`."""
        self.left_alone[label := f"{what}: {why}"] += 1
        return label

    def add(self, other: "Counters") -> None:
        self.decoded += other.decoded
        self.reused += other.reused
        self.fused += other.fused
        self.computed += other.computed
        self.rechecked += other.rechecked
        if other.warnings:
            self.warnings |= other.warnings
        if other.hits:
            self.hits.update(other.hits)
        if other.left_alone:
            self.left_alone.update(other.left_alone)

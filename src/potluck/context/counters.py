"""Counts and timings of what the fast paths did, and of what they left to the libraries."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from potluck.protocol.chains import Step
from potluck.protocol.profile import Role, Wait


class Note(NamedTuple):
    """One step's measurements and status, as `explain()` and the report show them."""

    step: Step
    no_kernel: str | None  # The reason, if no kernel replaces it.
    not_shared: str | None  # The reason, if its results can't be shared.
    published: bool
    standalone: bool  # Whether it is in no chain: a shared function, or a decoder other than Pillow's.
    timed_us: float = 0.0  # Its mean over all timed runs, in which it may come often or not at all.


class Site(NamedTuple):
    """Where a sampled stack was, and what it was waiting for."""

    role: Role
    name: str  # Of the function or step, if there is one.
    wait: Wait
    where: str  # Files and lines.


class Timing(NamedTuple):
    """The time that a fetcher's batches have taken since its last timing."""

    samples: int
    cpu_s: float
    blocked_s: float
    queued_s: float
    sites: dict[Site, float]  # How many stacks were at each.
    slowest: tuple[float, str, str] | None  # The slowest sample's seconds, name and file.
    cold: bool  # Whether it was the fetcher's first, which also pays for imports, checks and page faults.
    drew: bool  # Whether that first one changed a global random generator.


@dataclass
class Counters:
    """What happened during one batch or, once added up, during a loader's life."""

    decoded: int = 0
    reused: int = 0
    fused: int = 0
    reordered: int = 0  # Counted in the trainer, so `add` leaves it out.
    computed: int = 0
    rechecked: int = 0
    read_ahead: int = 0  # Files that were read ahead, and used.
    reads_queued: int = 0  # Those of them for which more reads at once would only have queued.
    unforeseen: int = 0  # Samples on slow storage whose files are known only now that they have been read.
    timing: Timing | None = None
    left_alone: Counter[str] = field(default_factory=Counter)
    hits: Counter[bytes] = field(default_factory=Counter)  # Values taken from the pool, by node.
    draws: dict[bytes, str] = field(default_factory=dict)  # See `loader/workers/repeated_draws.py`.
    warnings: set[str] = field(default_factory=set)
    sample_digests: list[tuple[int, bytes]] = field(default_factory=list)  # Sample number, key prefix.
    sightings: dict[tuple[bytes, bytes], bytes] = field(default_factory=dict)  # By node and file.
    chains: list[tuple[Note, ...]] = field(default_factory=list)  # The worker's profile, if it changed.

    def warn(self, text: str) -> None:
        """Record a warning, which the loader's process logs once however many workers give it."""
        self.warnings.add(text)

    def leave(self, what: str, why: str) -> str:
        """Count one call that was left to the library's own code, and return its key in `left_alone`."""
        self.left_alone[label := f"{what}: {why}"] += 1
        return label

    def add(self, other: "Counters") -> None:
        self.decoded += other.decoded
        self.reused += other.reused
        self.fused += other.fused
        self.computed += other.computed
        self.rechecked += other.rechecked
        if other.read_ahead or other.unforeseen:
            self.read_ahead += other.read_ahead
            self.reads_queued += other.reads_queued
            self.unforeseen += other.unforeseen
        if other.warnings:
            self.warnings |= other.warnings
        if other.hits:
            self.hits.update(other.hits)
        if other.left_alone:
            self.left_alone.update(other.left_alone)

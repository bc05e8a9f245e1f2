"""What the fast paths did and didn't do."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    decoded: int = 0
    reused: int = 0
    fused: int = 0
    computed: int = 0
    rechecked: int = 0
    left_alone: Counter[str] = field(default_factory=Counter)
    warnings: set[str] = field(default_factory=set)

    def warn(self, text: str) -> None:
        """For the loader's process to log, once however many workers say it."""
        self.warnings.add(text)

    def leave(self, what: str, why: str) -> None:
        """Count one use of the library's own code."""
        self.left_alone[f"{what}: {why}"] += 1

    def add(self, other: "Tally") -> None:
        self.decoded += other.decoded
        self.reused += other.reused
        self.fused += other.fused
        self.computed += other.computed
        self.rechecked += other.rechecked
        if other.left_alone:
            self.left_alone.update(other.left_alone)

"""What a loader has done."""

import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made. Decodes count when a worker returns them, so they can run ahead."""

    samples: int  # Handed to the caller.
    skipped: int  # Samples that raised, and were replaced under `on_error="skip"`.
    decoded: int  # Files that this job decoded.
    reused: int  # Files that the pool spared it from decoding, and calls of marked functions likewise.
    fused: int  # Runs of steps that a kernel carried out, and rows gathered from a `TensorDataset`.
    steps_reused: int  # Results of steps after the decode that it took from the pool.
    reordered: int  # Samples that shared order moved to another batch.
    computed: int  # Calls of functions marked with `potluck.shared` that ran.
    rechecked: int  # Further calls of them, made to check a result from the pool.
    workers: int
    prefetch_factor: int | None
    waited_s: float  # Time that the caller spent waiting for batches.
    left_alone: dict[str, int]  # How often the libraries' own code ran, by step and reason.
    workers_replaced: int = 0  # Workers that died or got stuck, and whose batches another made.
    elapsed_s: float = 0.0  # Time within epochs, each from its start to its latest batch.
    remote_samples: int = 0  # Made by a cluster's other nodes. The other counts include their work.
    remote_workers: int = 0  # At work now.

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Only numbers, under names that any logger accepts. `dict(stats)` is the same with no prefix."""
        numbers = {
            name: 0 if value is None else value for name, value in vars(self).items() if name != "left_alone"
        }
        numbers["samples_per_s"] = self.samples / self.elapsed_s if self.elapsed_s else 0.0
        numbers["waited_share"] = min(self.waited_s / self.elapsed_s, 1.0) if self.elapsed_s else 0.0
        numbers["left_alone"] = sum(self.left_alone.values())
        for label, count in self.left_alone.items():
            name = "left_alone/" + re.sub(r"\W+", "_", label.partition(": ")[0], flags=re.ASCII).strip("_")
            numbers[name] = numbers.get(name, 0) + count
        return {prefix + name: value for name, value in numbers.items()}

    def __iter__(self) -> Iterator[tuple[str, float]]:
        return iter(self.as_dict().items())

"""What a loader has done."""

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

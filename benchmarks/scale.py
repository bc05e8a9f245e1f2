"""The server's own cost with millions of samples, and what shared order does to successive epochs.

python -m benchmarks.scale
"""

import argparse
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.simulation import PACES, Simulation, rank_correlation

CASES = ("cost", "correlation")
SIZES = (1_400_000, 14_000_000)
BATCH = 256
POOLED = 140_000
# Half of the jobs are slower, and the second half joins while the first is under way.
EIGHT_JOBS = [(start, speed) for start in (0, 0.02) for speed in (1, 1, 1 / 2, 1 / 4)]

SMALL_SIZE, SMALL_BATCH, SMALL_POOL = 20_000, 50, 0.1
EPOCHS = 6


def cost(size: int, samples: int) -> float:
    """In a process of its own, whose peak also counts each simulated job and its view of the pool."""
    outcome = Simulation(size, POOLED, BATCH, keeps_epochs=False).run(EIGHT_JOBS, samples / size)
    mean, (usual, rare) = statistics.fmean(outcome.batch_s), np.percentile(outcome.batch_s, [50, 99])
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(
        f"{size:,} samples, 8 jobs, {len(outcome.batch_s):,} batches of {BATCH}: "
        f"{mean * 1e6:,.0f} µs a batch, target 1,000 (median {usual * 1e6:,.0f}, "
        f"99th percentile {rare * 1e6:,.0f}, longest {max(outcome.batch_s) * 1e6:,.0f})\n"
        f"  peak {peak / 1e6:,.0f} MB, target 1,000; "
        f"up to {max(outcome.begin_s) * 1e3:,.0f} ms to start an epoch; "
        f"{outcome.decoded / outcome.samples[0]:.2f} decodes for each sample of the fastest job",
        flush=True,
    )
    return mean


def costs(samples: int) -> None:
    means = []
    for size in SIZES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            means.append(process.submit(cost, size, samples).result())
    print(f"Ten times the samples: {means[1] / means[0]:.2f} times the time a batch, target 1", flush=True)


def correlations() -> None:
    print(f"{SMALL_SIZE:,} samples, a pool of {SMALL_POOL:.0%}, {EPOCHS} epochs of the fastest job")
    print("case, rank correlation of successive epochs (mean, most), decodes for each of its samples")
    for case, paces in PACES.items():
        outcome = Simulation(SMALL_SIZE, int(SMALL_SIZE * SMALL_POOL), SMALL_BATCH).run(paces, EPOCHS)
        found = [rank_correlation(*pair) for job in outcome.epochs for pair in itertools.pairwise(job)]
        decodes = outcome.decoded / outcome.samples[0]
        print(f"{case}: {statistics.fmean(found):.2f}, {max(found):.2f}, {decodes:.2f}", flush=True)


def main() -> None:
    from benchmarks.common import describe_machine  # Its libraries would count in each process's peak.

    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments.add_argument("--samples", type=int, default=2_100_000, help="that the fastest job loads")
    options = arguments.parse_args()
    print(describe_machine(), flush=True)
    if "cost" in options.cases:
        costs(options.samples)
    if "correlation" in options.cases:
        correlations()


if __name__ == "__main__":
    main()

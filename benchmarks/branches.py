"""Several jobs on data ten times the size of the pool, beside torch's loader in the same run.

python -m benchmarks.branches PHOTOS

For three jobs with one recipe under `"order"`, see `benchmarks.peers`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from benchmarks.common import Files, describe_machine, distinct_files, parser, print_ratio, run_cold
from benchmarks.jobs import JobSpec
from benchmarks.memory import watch_peak
from potluck.cli.demo.job_group import JobGroup, Result

POOL = 0.1
IMAGENET = [{"recipe": "imagenet"}] * 3
SPEEDS = {
    "all": ('the ImageNet recipe, "all"', "all", IMAGENET, 5),
    "recipes": (
        'three recipes, "order"',
        "order",
        [{"recipe": r} for r in ("imagenet", "jitter", "resize")],
        3.2,
    ),
}
# When each job starts, in epochs of the first, and its speed.
PACES = {
    "late joiners": [(0, 1), (1 / 3, 1), (2 / 3, 1)],
    "speeds of 1, 1/2 and 1/4": [(0, 1), (0, 1 / 2), (0, 1 / 4)],
    "both": [(0, 1), (1 / 3, 1 / 2), (2 / 3, 1 / 4)],
}
PACED_RATE = 600  # Samples a second. Slow enough that two cores keep three jobs at their speeds.
PACED_EPOCHS = 6


def run(
    group: JobGroup, files: Files, share: str | None, jobs: Sequence[dict[str, Any]], epochs: int = 1
) -> Result:
    """With a new server; or, with no `share`, under torch. Every job has its own seed."""
    environment = {"POTLUCK_SHARE": share or ""}
    specs = [
        JobSpec(files.folder, share is not None, seed, epochs, environment=environment, extras=extras)
        for seed, extras in enumerate(jobs)
    ]
    return run_cold(group, files, POOL, specs)


def speed(group: JobGroup, files: Files, name: str, repeats: int) -> None:
    case, share, jobs, target = SPEEDS[name]
    results = [(run(group, files, None, jobs), run(group, files, share, jobs)) for _ in range(repeats)]
    print_ratio(case, [(theirs.rate(), ours.rate()) for theirs, ours in results], target)
    print("  decodes a file:", ", ".join(f"{ours.total('decoded') / files.count:.2f}" for _, ours in results))


def paces(group: JobGroup, files: Files) -> None:
    epoch_s = files.count / PACED_RATE
    for case, starts in PACES.items():
        jobs = [{"delay_s": start * epoch_s, "rate": speed * PACED_RATE} for start, speed in starts]
        for job in jobs[1:]:
            job["until_s"] = PACED_EPOCHS * epoch_s
        result = run(group, files, "order", jobs, PACED_EPOCHS)
        samples = [sum(timing.samples for timing in job) for job in result.timings]
        ratio = result.total("decoded") / samples[0]
        print(
            f"{case}: {ratio:.3f} decodes for each sample of the fastest job, target 1.25; samples {samples}"
        )


def curve(group: JobGroup, files: Files, counts: Sequence[int]) -> None:
    print("jobs, loader, images/s, ratio, decodes a file, peak MB not counting the pool")
    for count in counts:
        for share in (None, "exact", "order", "all"):
            with watch_peak() as peak:
                result = run(group, files, share, IMAGENET[:1] * count)
            if share is None:
                baseline = result.rate()
            megabytes = (peak.bytes - bool(share) * files.decoded_bytes * POOL) / 1e6
            rates = f"{result.rate():,.0f}, {result.rate() / baseline:.1f}x"
            decodes = result.total("decoded") / files.count
            print(f"{count}, {share or 'torch'}, {rates}, {decodes:.2f}, {megabytes:,.0f}", flush=True)


def main() -> None:
    arguments = parser(__doc__, [*SPEEDS, "paces", "curve"])
    arguments.add_argument("--jobs", type=int, nargs="+", default=[1, 2, 3, 4, 8], help="for the curve")
    options = arguments.parse_args()
    print(describe_machine())
    most = max([3, *options.jobs]) if "curve" in options.cases else 3
    with (
        contextlib.closing(JobGroup(most, "benchmarks.runner")) as group,
        distinct_files(options.photos, options.files) as files,
    ):
        print(f"{files.count:,} files, {files.decoded_bytes / 1e6:,.0f} MB decoded")
        for name in SPEEDS:
            if name in options.cases:
                speed(group, files, name, options.repeats)
        if "paces" in options.cases:
            paces(group, files)
        if "curve" in options.cases:
            curve(group, files, options.jobs)


if __name__ == "__main__":
    main()

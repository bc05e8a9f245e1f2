"""What jobs share under `share="exact"`. For one job's speed, see `benchmarks.peers`.

python -m benchmarks.exact PHOTOS
"""

import contextlib

from benchmarks.common import Files, describe_machine, distinct_files, parser, print_ratio, run_cold
from benchmarks.jobs import JobSpec
from potluck.cli.demo.job_group import JobGroup, Result

LATER = slice(2, None)  # The second epoch fills the pool.


def run(
    group: JobGroup, files: Files, pool: float, seeds: list[int], epochs: int, potluck: bool = True
) -> Result:
    return run_cold(group, files, pool, [JobSpec(files.folder, potluck, seed, epochs) for seed in seeds])


def speed(group: JobGroup, files: Files) -> tuple[float, float]:
    theirs, ours = (run(group, files, 1.25, [0, 1, 2], 1, potluck).rate() for potluck in (False, True))
    return theirs, ours


def main() -> None:
    options = parser(__doc__, ["three", "kept", "window"]).parse_args()
    print(describe_machine())
    with contextlib.closing(JobGroup(3, "benchmarks.runner")) as group:
        with distinct_files(options.photos, options.files) as files:
            print(f"{files.count:,} files, {files.decoded_bytes / 1e6:,.0f} MB decoded")
            if "three" in options.cases:
                rates = [speed(group, files) for _ in range(options.repeats)]
                print_ratio("three jobs, first epoch, data fits", rates, 3.2)
            for share in (0.02, 0.1, 0.25, 0.5, 0.9) if "kept" in options.cases else ():
                result = run(group, files, share, [0], 3)
                reused = result.total("reused", LATER) / result.total("samples", LATER)
                print(f"one job, pool f = {share}: later epochs reuse {reused / share:.2f} f, target 0.8 f")
        if "window" in options.cases:
            with distinct_files(options.photos, 10_000) as files:
                result = run(group, files, 0.1, [0, 0, 0], 3)
            decodes = [result.total("decoded", slice(e, e + 1)) / files.count for e in range(3)]
            figures = ", ".join(f"{count:.3f}" for count in decodes)
            print(f"three jobs, one seed, a pool of a tenth: {figures} decodes a file by epoch, target 1.2")


if __name__ == "__main__":
    main()

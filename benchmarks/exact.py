"""Speed and reuse under `share="exact"`, beside torch's loader in the same run.

python -m benchmarks.exact PHOTOS
"""

import contextlib

from benchmarks.common import Files, describe_machine, distinct_files, parser, print_ratio
from potluck.cli.race import Heat, Race, Result, private_server

FIRST, LATER = slice(0, 1), slice(1, None)


def run(race: Race, files: Files, seeds: list[int], epochs: int, pool: float | None) -> Result:
    """With a new server and a pool of this share of the decoded data; or, with None, under torch."""
    with private_server(int(files.decoded_bytes * (pool or 0))) as environment:
        return race.run(
            [Heat(files.folder, pool is not None, seed, epochs, environment=environment) for seed in seeds]
        )


def speed(race: Race, files: Files, seeds: list[int], epochs: slice, pool: float) -> tuple[float, float]:
    count = 1 if epochs == FIRST else 3
    theirs, ours = (run(race, files, seeds, count, share).rate(epochs) for share in (None, pool))
    return theirs, ours


SPEEDS = {
    "cold": ("one job, first epoch, a pool of a tenth", [0], FIRST, 0.1, 2),
    "warm": ("one job, later epochs, data fits", [0], LATER, 1.25, 5),
    "three": ("three jobs, first epoch, data fits", [0, 1, 2], FIRST, 1.25, 3.2),
}


def main() -> None:
    options = parser(__doc__, [*SPEEDS, "kept", "window"]).parse_args()
    print(describe_machine())
    with contextlib.closing(Race(3)) as race:
        with distinct_files(options.photos, options.files) as files:
            print(f"{files.count:,} files, {files.decoded_bytes / 1e6:,.0f} MB decoded")
            for name, (case, seeds, epochs, pool, target) in SPEEDS.items():
                if name in options.cases:
                    rates = [speed(race, files, seeds, epochs, pool) for _ in range(options.repeats)]
                    print_ratio(case, rates, target)
            for share in (0.02, 0.1, 0.25, 0.5, 0.9) if "kept" in options.cases else ():
                result = run(race, files, [0], 3, share)
                reused = result.total("reused", LATER) / result.total("samples", LATER)
                print(f"one job, pool f = {share}: later epochs reuse {reused / share:.2f} f, target 0.8 f")
        if "window" in options.cases:
            with distinct_files(options.photos, 10_000) as files:
                result = run(race, files, [0, 0, 0], 3, 0.1)
            decodes = [result.total("decoded", slice(e, e + 1)) / files.count for e in range(3)]
            figures = ", ".join(f"{count:.3f}" for count in decodes)
            print(f"three jobs, one seed, a pool of a tenth: {figures} decodes a file by epoch, target 1.2")


if __name__ == "__main__":
    main()

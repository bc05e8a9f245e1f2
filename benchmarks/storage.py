"""Files that are not in the page cache, or are on slow storage, beside torch's loader in the same run.

python -m benchmarks.storage PHOTOS
"""

import argparse
import contextlib
import os
import time
from pathlib import Path

from benchmarks import slow_storage
from benchmarks.common import Files, describe_machine, distinct_files, parser, print_ratio
from benchmarks.jobs import JobSpec
from potluck.cli.demo.job_group import JobGroup, private_server
from potluck.machine.timeouts import timeouts

RECIPES = ["imagenet", "validation"]


def drop_from_cache(files: Files) -> None:
    for path in Path(files.folder).glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    return 1024 * int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())["pgpgin"])


def uncached_epoch(group: JobGroup, files: Files, spec: JobSpec) -> tuple[float, float]:
    """Images a second, and kilobytes read from storage for each."""
    drop_from_cache(files)
    before = bytes_read()
    return group.run([spec]).rate(), (bytes_read() - before) / files.count / 1000


def main() -> None:
    arguments = parser(__doc__, [*RECIPES, *slow_storage.CASES, slow_storage.FAST])
    arguments.add_argument("--wait-ms", type=float, default=10, help="for each open on slow storage")
    options = arguments.parse_args()
    print(describe_machine())
    if recipes := [case for case in options.cases if case in RECIPES]:
        run_uncached(options, recipes)
    for case in options.cases:
        if case not in RECIPES:
            slow_storage.run(case, options)


def run_uncached(options: argparse.Namespace, recipes: list[str]) -> None:
    with (
        contextlib.closing(JobGroup(1, "benchmarks.runner")) as group,
        distinct_files(options.photos, options.files) as files,
    ):
        os.sync()  # Pages that are yet to be written can't be dropped.
        time.sleep(timeouts.file_settle_s)
        for recipe in recipes:
            with private_server(int(1.25 * files.decoded_bytes)) as environment:
                theirs, ours = (
                    JobSpec(files.folder, potluck, 0, environment=environment, extras={"recipe": recipe})
                    for potluck in (False, True)
                )
                group.run([ours])
                runs = [
                    [uncached_epoch(group, files, h) for h in (theirs, ours)] for _ in range(options.repeats)
                ]
            print_ratio(f"{recipe}, data fits the pool", [(a[0], b[0]) for a, b in runs], None)
            (_, theirs_kb), (_, ours_kb) = runs[-1]
            print(f"  read from storage for each image: torch {theirs_kb:.0f} kB, Potluck {ours_kb:.0f} kB")


if __name__ == "__main__":
    main()

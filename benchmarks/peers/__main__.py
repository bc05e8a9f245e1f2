"""Potluck beside torch's loader, DALI, SPDL and Grain, in one run.

python -m benchmarks.peers PHOTOS
"""

import argparse
import contextlib
import ctypes.util
import dataclasses
import json
import os
import time
from importlib import metadata
from pathlib import Path

from benchmarks.common import describe_machine, distinct_files, parser
from benchmarks.peers import figures, settings
from benchmarks.peers.bench import Bench
from benchmarks.peers.cases import CASES, Case, Entrant
from potluck.cli.demo.job_group import JobGroup
from potluck.machine.cpus import allowed_cpus
from potluck.machine.timeouts import timeouts

_PACKAGES = {"dali": "nvidia-dali-cuda130", "spdl": "spdl", "grain": "grain"}
_INSTALL = "pip install -r benchmarks/peers/requirements.txt"
_FEW_FILES = 300


def _options() -> argparse.Namespace:
    arguments = parser(__doc__, list(CASES))
    arguments.set_defaults(files=10_000)
    libraries = ["potluck", "torch", *_PACKAGES]
    arguments.add_argument("--loaders", nargs="+", choices=libraries, default=libraries)
    arguments.add_argument("--transforms", choices=["v1", "v2"], help="only these, for torch and Potluck")
    arguments.add_argument("--json", type=Path, help="write the figures to this file")
    arguments.add_argument("--chart", type=Path, help="draw them in this PNG file")
    arguments.add_argument("--settings", type=Path, help="the peers' settings; the default suits two cores")
    arguments.add_argument("--search", action="store_true", help="only find the best, and write --settings")
    options = arguments.parse_args()
    if options.search and not options.settings:
        arguments.error("--search needs --settings FILE, to write what it finds")
    if options.settings and not options.search and not options.settings.is_file():
        arguments.error(f"{options.settings} does not exist; add --search to write it")
    if options.repeats < 1 or options.files < 100 * len(allowed_cpus()):
        arguments.error(f"--repeats must be at least 1, and --files at least {100 * len(allowed_cpus())}")
    for path in filter(None, (options.json, options.chart, options.settings)):
        if not path.parent.is_dir():
            arguments.error(f"{path} can't be written, because {path.parent} is not a folder")
    return options


def _installed(libraries: list[str]) -> dict[str, str]:
    """The versions of those peers that can run."""
    versions = {}
    for library in filter(_PACKAGES.__contains__, libraries):
        try:
            versions[library] = metadata.version(_PACKAGES[library])
        except metadata.PackageNotFoundError:
            print(f"Skipping {_PACKAGES[library]}, which is not installed: {_INSTALL}")
    if "spdl" in versions and not ctypes.util.find_library("avfilter"):
        print("Skipping spdl, which needs FFmpeg's libraries: apt-get install ffmpeg")
        del versions["spdl"]
    return versions


def _search(bench: Bench, case: Case, entrants: list[Entrant], repeats: int) -> None:
    def rates(rivals: list[Entrant]) -> list[list[float]]:
        return [[result.rate() for result in results] for results in bench.repeat(case, rivals, repeats)]

    for entrant in entrants:
        bench.settings.search(case, entrant, rates)


def _measure(bench: Bench, case: Case, entrants: list[Entrant], repeats: int) -> figures.Row:
    equal = [bench.check(case, entrant) for entrant in entrants]
    runs = bench.repeat(case, entrants, repeats)
    loaders = {
        entrant.name: figures.Loader(
            entrant.library, bench.settings.of(case, entrant), figures.measured(case, entrant, results), same
        )
        for entrant, results, same in zip(entrants, runs, equal, strict=True)
    }
    return figures.Row(case.title, loaders, list(figures.compared(case, entrants, loaders)))


def _write(options: argparse.Namespace, about: str, rows: dict[str, figures.Row]) -> None:
    if options.json:
        cases = {name: dataclasses.asdict(row) for name, row in rows.items()}
        options.json.write_text(json.dumps({"about": about, "cases": cases}, indent=1) + "\n")
    if options.chart:
        from benchmarks.peers import chart

        chart.draw(list(rows.values()), about, options.chart)


def main() -> None:
    options, began = _options(), time.monotonic()
    versions, cases = _installed(options.loaders), {name: CASES[name] for name in options.cases}
    libraries = [name for name in options.loaders if name in versions or name not in _PACKAGES]
    about = ", ".join([describe_machine(), *(f"{name} {version}" for name, version in versions.items())])
    about += f". {options.files:,} files; the median and the range of {options.repeats} runs."
    print(about, flush=True)
    jobs = max(case.jobs for case in cases.values())
    rows = {}
    with contextlib.ExitStack() as stack:
        counts = (options.files, _FEW_FILES)
        files = [stack.enter_context(distinct_files(options.photos, count)) for count in counts]
        os.sync()
        settled = time.monotonic() + timeouts.file_settle_s
        group = stack.enter_context(contextlib.closing(JobGroup(jobs, "benchmarks.peers.job")))
        time.sleep(max(0, settled - time.monotonic()))  # A dataset's files were not written a moment ago.
        bench = Bench(group, *files, settings.Settings(options.settings or settings.DEFAULT))
        for name, case in cases.items():
            entrants = [entrant for entrant in case.entrants if entrant.library in libraries]
            if only := options.transforms:
                entrants = [
                    entrant for entrant in entrants if entrant.options.get("transforms", only) == only
                ]
            if not entrants or (options.search and name != case.settings):
                continue
            print(f"\n{name}: {case.title}", flush=True)
            if options.search:
                _search(bench, case, entrants, options.repeats)
            else:
                rows[name] = _measure(bench, case, entrants, options.repeats)
                print(*figures.lines(rows[name]), sep="\n", flush=True)
                _write(options, about, rows)
    if verdicts := list(figures.verdicts(rows)):
        print("\nTargets", *verdicts, sep="\n")
    print(f"\nThat took {time.monotonic() - began:.0f} seconds.")


if __name__ == "__main__":
    main()

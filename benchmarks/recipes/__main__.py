"""Potluck's rate over torch's on ten recipes from public training code, with equal batches asserted.

python -m benchmarks.recipes PHOTOS

Both loaders have 2 workers, whose start is part of the timed epoch. For Potluck that is the third.
"""

import argparse
import contextlib
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.common import describe_machine, distinct_files, run_cold
from benchmarks.jobs import JobSpec
from benchmarks.recipes import MEDIAN_TARGETS, RECIPES
from benchmarks.recipes.measure import POOLS, Speed, compare
from potluck.cli.demo.job_group import JobGroup

_SHARING_JOBS, _SHARING_FILES, _SHARING_TARGET = 3, 1000, 2.2


def _print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join([f"{cells[0]:14}", *(f"{cell:>16}" for cell in cells[1:])]), "|", flush=True)


def _measure(name: str, options: argparse.Namespace) -> list[dict[str, Speed]]:
    """Each run has a new process, with the libraries of its own recipe only."""
    runs = []
    with distinct_files(options.photos, options.files or RECIPES[name].files) as files:
        for _ in range(options.runs):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                runs.append(process.submit(compare, name, files, options.pools).result())
    return runs


def table(options: argparse.Namespace) -> None:
    pools, ratios = options.pools, []
    heading = ["Recipe", "torch, samples/s", *(f"{pool} (target)" for pool in pools)]
    heading += [f"CPU µs, {loader}" for loader in ("torch", *pools)]
    _print_row(heading)
    _print_row(["---"] * len(heading))
    for name in options.recipes:
        runs = _measure(name, options)
        ratios.append({pool: median(run[pool].rate / run["torch"].rate for run in runs) for pool in pools})
        cells = [name, f"{median(run['torch'].rate for run in runs):,.0f}"]
        cells += [f"{ratios[-1][pool]:.2f}× ({RECIPES[name].targets[pool]})" for pool in pools]
        cells += [f"{median(run[loader].cpu_us for run in runs):,.0f}" for loader in ("torch", *pools)]
        _print_row(cells)
    medians = [f"{median(row[pool] for row in ratios):.2f}× ({MEDIAN_TARGETS[pool]})" for pool in pools]
    _print_row(["Median", "", *medians, *[""] * (len(pools) + 1)])
    if options.chart:
        from benchmarks.recipes import chart

        chart.draw(dict(zip(options.recipes, ratios, strict=True)), options.chart)


def sharing(options: argparse.Namespace) -> None:
    """Time the third epoch under "all", and the first under "none", where all epochs are alike."""
    with (
        contextlib.closing(JobGroup(_SHARING_JOBS, "benchmarks.runner")) as group,
        distinct_files(options.photos, options.files or _SHARING_FILES) as files,
    ):

        def rate(share: str, epochs: int, pool: float) -> float:
            common = {"environment": {"POTLUCK_SHARE": share}, "extras": {"recipe": "multi-crop"}}
            specs = [
                JobSpec(files.folder, True, seed, epochs, batch_size=32, **common)
                for seed in range(_SHARING_JOBS)
            ]
            return run_cold(group, files, pool, specs).rate(slice(-1, None))

        for _ in range(options.runs):
            alone = rate("none", 1, POOLS["large"])
            for pool in options.pools:
                together = rate("all", 3, POOLS[pool])
                rates = f'"none" {alone:,.0f}/s, "all" {together:,.0f}/s, {together / alone:.2f}×'
                print(f"three multi-crop jobs, {pool}: {rates}, target {_SHARING_TARGET}×", flush=True)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    arguments.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments.add_argument("--pools", nargs="+", choices=POOLS, default=list(POOLS))
    arguments.add_argument("--files", type=int, help="distinct files to make; by default it suits the recipe")
    arguments.add_argument("--runs", type=int, default=1, help="the table has their medians")
    arguments.add_argument("--chart", type=Path, help="draw the table in this PNG file, with matplotlib")
    arguments.add_argument("--sharing", action="store_true", help='three jobs under "all" and under "none"')
    options = arguments.parse_args()
    print(describe_machine(), flush=True)
    (sharing if options.sharing else table)(options)


if __name__ == "__main__":
    main()

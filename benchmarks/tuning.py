"""`tune` and `num_workers="auto"` on five workloads, judged against an exhaustive grid.

python -m benchmarks.tuning PHOTOS --grid grid.json
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import potluck
from benchmarks import tuning_jobs as jobs
from benchmarks.common import describe_machine, distinct_files
from benchmarks.workloads import WORKLOADS
from potluck.machine.cpus import usable_cpus

CASES = ["fast", "auto", "jobs"]
MIXES = [("storage", "storage", "storage"), ("storage", "rare", "step")]
FIXED = [(2, 4), (4, 4), (6, 4), (8, 4), (12, 4)]
LEADERS, RUNS = 3, 3
FED = 0.975  # Of the best rate.

Cell = tuple[int, int | None]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--grid", type=Path, help="a JSON file in which the judge's cells are kept for reruns"
    )
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 1, 2, 3, 4, 6, 8, 12, 16, 24])
    parser.add_argument("--prefetch", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--cell-seconds", type=float, default=2)
    parser.add_argument("--check-seconds", type=float, default=5, help="for each run beside the best cell")
    parser.add_argument("--auto-seconds", type=float, default=20, help="the last quarter is timed")
    parser.add_argument("--fast-seconds", type=float, help="a budget other than the default")
    parser.add_argument("--repeats", type=int, default=3, help="of each comparison; the median is judged")
    parser.add_argument("--files", type=int, default=1000, help="distinct files to make from the photos")
    return parser.parse_args()


class Judge:
    """Times fixed settings. A rate of 0 means that the cap killed the job."""

    def __init__(self, options: argparse.Namespace, photos: str) -> None:
        self._options, self._photos = options, photos
        self._conditions = f"{describe_machine()}; {options.cell_seconds:g} s a cell"
        saved = json.loads(options.grid.read_text()) if options.grid and options.grid.exists() else {}
        self._saved: dict[str, dict[str, list[float]]] = saved
        self._rates = saved.setdefault(self._conditions, {})
        self._grids: dict[str, dict[Cell, float]] = {}

    def check(self, name: str, cell: Cell) -> float:
        """Afresh, as the best cell was picked for its luck and the machine drifts.

        And for longer: a deep queue reads low while some workers are still drawing ahead of the others.
        """
        return self._time(name, cell, self._options.check_seconds)

    def _time(self, name: str, cell: Cell, seconds: float) -> float:
        def job() -> float:
            return jobs.steady_rate(jobs.loader(name, self._photos, *cell), seconds)

        try:
            return jobs.run([job], WORKLOADS[name].cap)[0]
        except jobs.KilledError:
            return 0.0

    def rate(self, name: str, cell: Cell, runs: int = 1) -> float:
        rates = self._rates.setdefault(f"{name} {cell[0]} {cell[1]}", [])
        while len(rates) < runs and all(rates):
            rates.append(self._time(name, cell, self._options.cell_seconds))
            if self._options.grid:
                self._options.grid.write_text(json.dumps(self._saved, indent=1))
        return statistics.fmean(rates) if all(rates) else 0.0

    def grid(self, name: str) -> dict[Cell, float]:
        if name not in self._grids:
            print(f"{name}: {WORKLOADS[name].about}. Samples/s, by prefetch {self._options.prefetch}")
            grid = self._every_cell(name)
            for cell in sorted(grid, key=grid.__getitem__)[-LEADERS:]:
                grid[cell] = self.rate(name, cell, RUNS)
            while grid[best := max(grid, key=grid.__getitem__)] != self.rate(name, best, RUNS):
                grid[best] = self.rate(name, best, RUNS)
            self._grids[name] = grid
            gain = grid[best] / self.baseline(name)
            print(f"  best {best}: {grid[best]:,.0f}/s, {gain:.2f}x DPT's baseline", flush=True)
        return self._grids[name]

    def _every_cell(self, name: str) -> dict[Cell, float]:
        grid: dict[Cell, float] = {}
        for workers in sorted(self._options.workers):
            cells = [(workers, prefetch) for prefetch in (self._options.prefetch if workers else [None])]
            grid |= {cell: self.rate(name, cell) for cell in cells}
            row = "".join(f"{grid[cell]:8,.0f}" if grid[cell] else "  killed" for cell in cells)
            print(f"  {workers:3} workers{row}", flush=True)
            if not any(grid[cell] for cell in cells):
                break  # More workers would be killed too.
        return grid

    def best(self, name: str) -> Cell:
        grid = self.grid(name)
        return max(grid, key=grid.__getitem__)

    def baseline(self, name: str) -> float:
        return self.rate(name, (max(1, int(usable_cpus() // 2)), 2))

    def needed(self, name: str) -> int:
        grid = self.grid(name)
        return min(workers for (workers, _), rate in grid.items() if rate >= FED * max(grid.values()))


def verdict(met: bool, target: str) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


def spread(shares: list[float]) -> str:
    return f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"


def report(label: str, name: str, pairs: list[tuple[float, float]], target: float, judge: Judge) -> None:
    """Each pair is our rate, and the best cell's beside it."""
    rate = statistics.median(ours for ours, _ in pairs)
    shares = [ours / theirs if theirs else math.nan for ours, theirs in pairs]
    figures = (
        f"{rate:,.0f}/s, {rate / judge.baseline(name):.2f}x DPT's baseline, {spread(shares)} of the best"
    )
    print(
        f"  {label}: {figures} ({verdict(statistics.median(shares) >= target, f'{target:.0%}')})", flush=True
    )


def report_workers(name: str, workers: int, spare: int, judge: Judge) -> None:
    if WORKLOADS[name].step_s:
        needed = judge.needed(name)
        print(f"    {workers} workers, {needed} needed ({verdict(workers <= needed + spare, f'+{spare}')})")


def fast(name: str, photos: str, options: argparse.Namespace, judge: Judge) -> None:
    def job() -> tuple[Cell, float, int]:
        loader, began = jobs.loader(name, photos, 0, None), time.monotonic()
        step = WORKLOADS[name].step_s or None
        result = potluck.tune(loader, step=step, seconds=options.fast_seconds, progress=False)
        return (result.num_workers, result.prefetch_factor), time.monotonic() - began, len(result.trials)

    best = judge.best(name)
    chosen, seconds, trials = jobs.run([job], WORKLOADS[name].cap)[0]
    runs = [{cell: judge.check(name, cell) for cell in {chosen, best}} for _ in range(options.repeats)]
    report(f'{name}, "fast" chose {chosen}', name, [(run[chosen], run[best]) for run in runs], 0.95, judge)
    print(f"    {trials} trials in {seconds:.1f} s ({verdict(seconds <= 30, '30 s')})")
    report_workers(name, chosen[0], 0, judge)


def auto(name: str, photos: str, options: argparse.Namespace, judge: Judge) -> None:
    phases, seconds = (name, WORKLOADS[name].then), options.auto_seconds

    def job() -> list[tuple[float, int, int | None]]:
        loader, results = jobs.loader(name, photos, "auto", None), []
        for phase in phases:
            loader.dataset.become(phase)
            began = time.monotonic()
            rate = jobs.rate_between(loader, began + 0.75 * seconds, began + seconds)
            results.append((rate, loader.stats().workers, loader.stats().prefetch_factor))
        return results

    def beside_the_best() -> list[tuple[tuple[float, int, int | None], float]]:
        before = judge.check(name, cells[0])
        results = jobs.run([job], WORKLOADS[name].cap)[0]
        return list(zip(results, [before, judge.check(phases[1], cells[1])], strict=True))

    cells = [judge.best(phase) for phase in phases]
    labels = (f'{name}, "auto"', f'{name} turns into {phases[1]}, "auto"')
    repeats = zip(*(beside_the_best() for _ in range(options.repeats)), strict=True)
    for label, phase, runs in zip(labels, phases, repeats, strict=True):
        settings = [result[1:] for result, _ in runs]
        pairs = [(result[0], top) for result, top in runs]
        report(f"{label} at {seconds:g} s has {settings}", phase, pairs, 0.9, judge)
        report_workers(phase, max(workers for workers, _ in settings), 1, judge)


def together(mix: tuple[str, ...], photos: str, options: argparse.Namespace) -> None:
    def total(workers: int | str, prefetch: int | None, start_s: float, end_s: float) -> float:
        def job(name: str) -> tuple[float, int]:
            loader = jobs.loader(name, photos, workers, prefetch, share="exact")
            return jobs.rate_between(loader, began + start_s, began + end_s), loader.stats().workers

        began = time.monotonic()
        rates, counts = zip(*jobs.run([lambda name=name: job(name) for name in mix]), strict=True)
        each = ", ".join(f"{rate:,.0f}" for rate in rates)
        print(f"  {workers, prefetch}: {sum(rates):,.0f}/s ({each}), workers {counts}", flush=True)
        return sum(rates)

    print(f"Three jobs: {', '.join(mix)}")
    window = (options.cell_seconds, 2.5 * options.cell_seconds)
    best = max(FIXED, key=lambda cell: total(*cell, *window))
    baseline = total(max(1, int(usable_cpus() // 2)), 2, *window)
    ours, shares = [], []
    for _ in range(options.repeats):
        theirs = total(*best, window[0], window[0] + options.auto_seconds / 4)
        ours.append(total("auto", None, 0.75 * options.auto_seconds, options.auto_seconds))
        shares.append(ours[-1] / theirs)
    gain = statistics.median(ours) / baseline
    figures = f"{gain:.2f}x DPT's baseline, {spread(shares)} of the best fixed setting"
    print(f'  "auto": {figures} ({verdict(statistics.median(shares) >= 1, "100%")})', flush=True)


def main() -> None:
    options, began = parse(), time.monotonic()
    print(describe_machine())
    potluck.tune  # noqa: B018 (imported once, and not in each job)
    with distinct_files(options.photos, options.files) as files:
        judge = Judge(options, files.folder)
        for name in options.workloads:
            for case in (case for case in (fast, auto) if case.__name__ in options.cases):
                try:
                    case(name, files.folder, options, judge)
                except jobs.KilledError:
                    print(f'  {name}, "{case.__name__}": killed ({verdict(False, "no kill")})')
                else:
                    if WORKLOADS[name].cap:
                        print(f"    nothing was killed ({verdict(True, 'no kill')}). {jobs.STAND_IN}")
        for mix in MIXES if "jobs" in options.cases else []:
            together(mix, files.folder, options)
    print(f"Took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()

"""A case's figures, from its runs: as plain data for the JSON file and the chart, and as text."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.peers.cases import OTHERS, Case, Entrant, Setting
from potluck.cli.demo.job_group import Result

RATE, STEADY = "samples/s", "once started"
FIRST_WAIT, LATER_WAIT = "first epoch, ms", "later epochs, ms"


@dataclass
class Spread:
    median: float
    low: float
    high: float
    repeats: list[float]

    @staticmethod
    def of(repeats: Sequence[float]) -> "Spread":
        return Spread(statistics.median(repeats), min(repeats), max(repeats), list(repeats))

    def __format__(self, form: str) -> str:
        return f"{self.median:{form}} ({self.low:{form}} to {self.high:{form}})"


@dataclass
class Loader:
    library: str
    setting: Setting
    figures: dict[str, Spread]
    equals_torch: bool  # False where that isn't promised, and so isn't checked.


@dataclass
class Ratio:
    """Taken within each repeat."""

    ours: str
    theirs: str
    why: str
    figures: dict[str, Spread]
    target: float | None
    met: bool | None = field(init=False)  # By the median of the first figure.

    def __post_init__(self) -> None:
        self.met = None if self.target is None else self.main.median >= self.target

    @property
    def main(self) -> Spread:
        return next(iter(self.figures.values()))

    @property
    def verdict(self) -> str:
        return "" if self.met is None else f", target {self.target}x: {'met' if self.met else 'MISSED'}"


@dataclass
class Row:
    title: str
    loaders: dict[str, Loader]
    ratios: list[Ratio] = field(default_factory=list)


def measured(case: Case, entrant: Entrant, results: Sequence[Result]) -> dict[str, Spread]:
    if case.latency:
        waits = [
            [1000 * (timing.ended - timing.began) for timing in result.timings[0][::2]] for result in results
        ]
        return {
            FIRST_WAIT: Spread.of([first for first, *_ in waits]),
            LATER_WAIT: Spread.of([statistics.median(later) for _, *later in waits]),
        }
    starts = {STEADY: 2 * entrant.untimed_epochs} if entrant.untimed_epochs else {RATE: 0, STEADY: 1}
    return {name: Spread.of([r.rate(slice(first, None)) for r in results]) for name, first in starts.items()}


def compared(case: Case, entrants: Sequence[Entrant], loaders: dict[str, Loader]) -> Iterator[Ratio]:
    """Each Potluck against torch on the same code, the fastest of all peers, and whatever else it names."""

    def ratio(ours: str, theirs: str, why: str, target: float | None) -> Ratio:
        figures = {}
        for name, own in loaders[ours].figures.items():
            pairs = zip(own.repeats, loaders[theirs].figures[name].repeats, strict=True)
            figures[name] = Spread.of([b / a if case.latency else a / b for a, b in pairs])
        return Ratio(ours, theirs, why, figures, target)

    def fastest(*libraries: str) -> str:
        names = [name for name, loader in loaders.items() if loader.library in libraries]
        return max(names, key=lambda name: loaders[name].figures[RATE].median)

    for entrant in entrants:
        if entrant.twin is None or entrant.twin.name not in loaders:
            continue
        targets = dict(entrant.targets)
        yield ratio(entrant.name, entrant.twin.name, "the same code", targets.pop("torch", None))
        over_peers = targets.pop("peers", None)
        if all(peer.name in loaders for peer in OTHERS):
            peer = fastest("torch", *(peer.library for peer in OTHERS))
            yield ratio(entrant.name, peer, "the fastest peer", over_peers)
        for other, target in targets.items():
            yield ratio(entrant.name, other, "no sharing", target)


def lines(row: Row) -> Iterator[str]:
    yield _line("", *next(iter(row.loaders.values())).figures)
    for name, loader in row.loaders.items():
        notes = [f"{knob}={value}" for knob, value in loader.setting.items() if knob != "transforms"]
        notes += ["batches equal torch's"] * loader.equals_torch
        yield _line(name, *(f"{spread:,.0f}" for spread in loader.figures.values()), ", ".join(notes))
    for ratio in row.ratios:
        spreads = [f"{spread:.2f}" for spread in ratio.figures.values()]
        yield _line(f"{ratio.ours} / {ratio.theirs}", *spreads, ratio.why + ratio.verdict)


def verdicts(rows: dict[str, Row]) -> Iterator[str]:
    for name, row in rows.items():
        for ratio in filter(lambda ratio: ratio.target, row.ratios):
            pair = f"{name}: {ratio.ours} / {ratio.theirs}"
            yield _line(pair, f"{ratio.main:.2f}", ratio.why + ratio.verdict)


def _line(name: str, *cells: str) -> str:
    return f"  {name:<52}" + "".join(f"{cell:<32}" for cell in cells).rstrip()

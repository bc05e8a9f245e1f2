"""A loader's rate, waiting and workers over time, and a tuning's heat map."""

import itertools
import math
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from potluck.protocol.profile import Moment, Profile
from potluck.report.formatting import amount, duration
from potluck.report.markup import tag
from potluck.stored.heat_maps import HeatMap, axes_of

_WIDTH, _HEIGHT = 300, 140
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 294, 10, 118
_MOST_SPANS, _MOST_EPOCH_LINES = 60, 20

Span = tuple[Moment, Moment]


def over_time(profile: Profile) -> Element | None:
    if not (spans := _spans(profile)):
        return None
    rates = [(b.samples - a.samples) / (b.seconds - a.seconds) for a, b in spans]
    waits = [min(max((b.waited_s - a.waited_s) / (b.seconds - a.seconds), 0.0), 1.0) for a, b in spans]
    workers = [b.workers for _, b in spans]
    return tag(
        "div",
        _chart("Waiting for data", "waiting", spans, waits, 1.0, lambda share: f"{share:.0%}"),
        _chart("Workers", "workers", spans, workers, 2 * (max(workers) // 2 + 1), amount),
        _chart("Samples a second", "rate", spans, rates, _round_up(max(rates)), _short),
        class_="charts",
    )


def rates_table(heat_map: HeatMap) -> Element:
    cells = {(cell.workers, cell.prefetch_factor): cell for cell in heat_map.cells}
    counts, depths = axes_of(heat_map.cells)
    fastest = max((cell.rate for cell in heat_map.cells), default=0.0) or 1.0

    def square(workers: int, depth: int) -> Element:
        if (cell := cells.get((workers, depth))) is None:
            return tag("td")
        share = cell.rate / fastest
        return tag(
            "td",
            amount(cell.rate) if cell.rate else "too large",
            style=f"background:rgba(37,99,235,{0.06 + 0.94 * share**2:.2f})",
            class_=" ".join(["dark"] * (share > 0.75) + ["best"] * cell.chosen),
            colspan=1 if depth else len(depths),
        )

    rows = [
        tag("tr", tag("th", str(n)), *(square(n, depth) for depth in (depths if n else [0]))) for n in counts
    ]
    head = tag("tr", tag("th", "workers"), *(tag("th", f"prefetch {depth}") for depth in depths))
    return tag("div", tag("table", head, *rows, class_="heat"), class_="scrolls")


def _spans(profile: Profile) -> list[Span]:
    """Split the run into spans to plot. Workers deliver in bursts, so a span has a batch from each."""
    if not profile.moments:
        return []
    kept, end = [Moment(0.0, 0.0, 0, 0.0, 0, 1)], profile.moments[-1]
    batch = profile.stretch.samples / max(profile.stretch.batches, 1)
    for moment in profile.moments:
        last = kept[-1]
        enough = moment.samples - last.samples >= batch * moment.workers
        if moment.seconds > last.seconds and enough and moment.at - last.at >= end.at / _MOST_SPANS:
            kept.append(moment)
    if end.seconds > kept[-1].seconds:
        kept[max(len(kept) - 1, 1) :] = [end]
    return list(itertools.pairwise(kept)) if end.at else []


def _chart(
    title: str,
    kind: str,
    spans: list[Span],
    values: Sequence[float],
    top: float,
    label: Callable[[float], str],
) -> Element:
    end = spans[-1][1].at

    def x(at: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * at / end

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / top

    shapes = []
    for level in (0, top / 2, top):
        shapes.append(tag("path", d=f"M{_LEFT} {y(level):.1f}H{_RIGHT}", class_="grid"))
        shapes.append(tag("text", label(level), x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
    for at, anchor in ((0.0, "start"), (end / 2, "middle"), (end, "end")):
        shapes.append(tag("text", duration(at) if at else "0", x=x(at), y=_HEIGHT - 5, text_anchor=anchor))
    if spans[-1][1].epoch <= _MOST_EPOCH_LINES:
        starts = (x(a.at) for a, b in spans if b.epoch > a.epoch)
        shapes += [tag("path", d=f"M{at:.1f} {_TOP}V{_BOTTOM}", class_="epoch") for at in starts]
    line = f"M{_LEFT} {y(values[0]):.1f}"
    line += "".join(f"V{y(value):.1f}H{x(b.at):.1f}" for (_, b), value in zip(spans, values, strict=True))
    shapes += [tag("path", d=f"{line}V{_BOTTOM}H{_LEFT}Z", class_="area"), tag("path", d=line, class_="line")]
    picture = tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, class_=kind)


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value)) if value > 0 else 1.0
    return next(unit * times for times in (1, 2, 3, 4, 6, 8, 10, 20) if unit * times >= value)


def _short(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:,g}"

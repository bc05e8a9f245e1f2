"""The comparison as bars: a panel for each case."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.figures import LATER_WAIT, RATE, STEADY, Row, Spread

_COLOURS = {"potluck": "#0072b2", "torch": "#666666"}
_OTHER_PEERS = "#b0b0b0"


def draw(rows: Sequence[Row], caption: str, path: Path) -> None:
    rows = sorted(rows, key=lambda row: -len(_spreads(row)))  # Neighbours have bars of like thickness.
    columns = min(2, len(rows))
    heights = [len(_spreads(row)) + 0.5 for row in rows[::columns]]
    figure = Figure(
        figsize=(5.5 * columns, 0.26 * sum(heights) + 0.6 * len(heights) + 0.6), layout="constrained"
    )
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    panels = figure.subplots(math.ceil(len(rows) / columns), columns, squeeze=False, height_ratios=heights)
    for panel in panels.flat[len(rows) :]:
        panel.remove()
    for panel, row in zip(panels.flat, rows, strict=False):
        _bars(panel, row)
    figure.supxlabel(
        f"{caption}\nv1 and v2 are torchvision's transforms.", fontsize=8, color="#555555", wrap=True
    )
    figure.savefig(path, dpi=110)


def _spreads(row: Row) -> dict[str, Spread]:
    return {
        name: loader.figures.get(RATE) or loader.figures.get(STEADY) or loader.figures[LATER_WAIT]
        for name, loader in row.loaders.items()
    }


def _bars(panel: Axes, row: Row) -> None:
    is_rate, spreads = RATE in next(iter(row.loaders.values())).figures, _spreads(row)
    names = sorted(spreads, key=lambda name: spreads[name].median, reverse=not is_rate)
    most = max((spread.high for spread in spreads.values()), default=1)
    for name in names:
        spread, library = spreads[name], row.loaders[name].library
        panel.barh(
            name,
            spread.median,
            xerr=[[spread.median - spread.low], [spread.high - spread.median]],
            color=_COLOURS.get(library, _OTHER_PEERS),
            error_kw={"linewidth": 0.8},
        )
        panel.text(spread.high + most / 70, name, f"{spread.median:,.0f}", va="center", fontsize=9)
    unit = "samples a second" if is_rate else "milliseconds in later epochs; shorter is better"
    panel.set_title(f"{row.title}\n{unit}", loc="left", fontsize=9.5)
    panel.set(xlim=(0, 1.18 * most), xticks=[])
    panel.tick_params(length=0, labelsize=9)
    panel.spines[["top", "right", "bottom"]].set_visible(False)

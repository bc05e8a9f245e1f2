"""`potluck tune --plot`: a tuning's heat map, drawn with matplotlib."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from potluck.stored.heat_maps import axes_of
from potluck.stored.tunings import Setting
from potluck.tuning.result import Tuning, format_rate
from potluck.tuning.search.history import TrialHistory, setting_of

_FRAME = {"fill": False, "linewidth": 2.5, "clip_on": False, "zorder": 3}
_BEST = {"edgecolor": "#d62728", "label": "best"}
_BASELINE = {"edgecolor": "#222222", "label": "baseline", "linestyle": "--"}
_STOPPED, _SKIPPED = "#b0b0b0", "#e6e6e6"
_MOST_INCHES = 60


def draw(tuning: Tuning) -> Figure:
    history = TrialHistory(tuning.trials)
    counts, depths = axes_of(history.cells(tuning.best.setting))
    # A loader without workers has no prefetch factor, so it gets a single cell.
    positions = {
        setting_of(count, depth): (column, row)
        for row, count in enumerate(counts)
        for column, depth in enumerate(depths if count else depths[:1])
    }
    size = (max(6.5, 2.5 + 0.8 * len(depths)), max(3.2, 1.8 + 0.36 * len(counts)))
    figure = Figure(figsize=(min(size[0], _MOST_INCHES), min(size[1], _MOST_INCHES)), layout="constrained")
    axes = figure.subplots()
    rates = [[math.nan] * len(depths) for _ in counts]
    for setting, (column, row) in positions.items():
        rates[row][column] = history.rate(setting) or math.nan
        _label(axes, (column, row), setting, history)
    image = axes.imshow(rates, cmap="Blues", vmin=0, aspect="auto", origin="lower")
    figure.colorbar(image, label="samples a second")
    axes.set_xticks(range(len(depths)), [str(depth) for depth in depths])
    axes.set_yticks(range(len(counts)), [str(count) for count in counts])
    gain = f": {tuning.gain:.2f} times the baseline" if tuning.gain else ""
    gain += f"\n{tuning.own_gain:.2f} times your own setting" if tuning.own_gain else ""
    axes.set(xlabel="prefetch_factor", ylabel="num_workers", title=tuning.arguments + gain)
    _mark_cell(axes, positions[tuning.best.setting], **_FRAME, **_BEST)
    if tuning.baseline:
        _mark_cell(axes, positions[tuning.baseline.setting], **_FRAME, **_BASELINE)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _label(axes: Axes, position: tuple[int, int], setting: Setting, history: TrialHistory) -> None:
    summary, fastest, rate = history.summary(setting), history.fastest(), history.rate(setting)
    text = format_rate(rate) if rate else ""
    if history.is_too_large(setting):
        stopped = summary and summary.stopped
        text = f"out of\n{stopped}" if stopped else "too large"
        _mark_cell(axes, position, facecolor=_STOPPED if stopped else _SKIPPED)
    colour = "white" if fastest and rate > 0.6 * fastest.rate else "black"
    axes.text(*position, text, ha="center", va="center", fontsize=8, color=colour)


def _mark_cell(axes: Axes, position: tuple[int, int], **style: Any) -> None:
    axes.add_patch(Rectangle((position[0] - 0.5, position[1] - 0.5), 1, 1, **style))

"""A tuning's rates, drawn as a grid of workers and prefetch factors."""

import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING

from potluck.stored.heat_maps import axes_of
from potluck.stored.tunings import Setting
from potluck.tuning.result import Tuning, format_rate
from potluck.tuning.search.history import TrialHistory, setting_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_BEST, _BASELINE, _STOPPED, _SKIPPED = "#d62728", "#222222", "#b0b0b0", "#e6e6e6"
_MOST_INCHES = 60


def check(path: Path) -> None:
    """Before the trials, so that they are not run in vain."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"--plot needs a file ending in {', '.join(_SUFFIXES)}, but got {path}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot can't write {path.name}, because {path.parent} is not a folder.")


def draw(tuning: Tuning) -> "Figure":
    from matplotlib.figure import Figure

    record = TrialHistory(tuning.trials)
    counts, depths = axes_of(record.cells(tuning.best.setting))
    # A loader without workers has no prefetch factor, so it gets a single cell.
    places = {
        setting_of(count, depth): (column, row)
        for row, count in enumerate(counts)
        for column, depth in enumerate(depths if count else depths[:1])
    }
    size = (max(6.5, 2.5 + 0.8 * len(depths)), max(3.2, 1.8 + 0.36 * len(counts)))
    figure = Figure(figsize=(min(size[0], _MOST_INCHES), min(size[1], _MOST_INCHES)), layout="constrained")
    axes = figure.subplots()
    rates = [[math.nan] * len(depths) for _ in counts]
    for setting, (column, row) in places.items():
        rates[row][column] = record.rate(setting) or math.nan
        _label(axes, (column, row), setting, record)
    image = axes.imshow(rates, cmap="Blues", vmin=0, aspect="auto", origin="lower")
    figure.colorbar(image, label="samples a second")
    axes.set_xticks(range(len(depths)), [str(depth) for depth in depths])
    axes.set_yticks(range(len(counts)), [str(count) for count in counts])
    gain = f": {tuning.gain:.2f} times the baseline" if tuning.gain else ""
    axes.set(xlabel="prefetch_factor", ylabel="num_workers", title=tuning.arguments + gain)
    _frame(axes, places[tuning.best.setting], edgecolor=_BEST, label="best")
    if tuning.baseline:
        _frame(axes, places[tuning.baseline.setting], edgecolor=_BASELINE, linestyle="--", label="baseline")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _label(axes: "Axes", place: tuple[int, int], setting: Setting, record: TrialHistory) -> None:
    from matplotlib.patches import Rectangle

    summary, fastest, rate = record.summary(setting), record.fastest(), record.rate(setting)
    text = format_rate(rate) if rate else ""
    if record.is_too_large(setting):
        stopped = summary and summary.stopped
        text = f"out of\n{stopped}" if stopped else "too large"
        corner = (place[0] - 0.5, place[1] - 0.5)
        axes.add_patch(Rectangle(corner, 1, 1, facecolor=_STOPPED if stopped else _SKIPPED))
    colour = "white" if fastest and rate > 0.6 * fastest.rate else "black"
    axes.text(*place, text, ha="center", va="center", fontsize=8, color=colour)


def _frame(axes: "Axes", place: tuple[int, int], edgecolor: str, label: str, linestyle: str = "-") -> None:
    from matplotlib.patches import Rectangle

    frame = Rectangle(
        (place[0] - 0.5, place[1] - 0.5), 1, 1, fill=False, linewidth=2.5, clip_on=False, zorder=3
    )
    frame.set(edgecolor=edgecolor, label=label, linestyle=linestyle)
    axes.add_patch(frame)

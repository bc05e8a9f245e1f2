"""The tables and the chart of the convergence benchmark."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.convergence_jobs import NETWORKS, Training

# "exact" and "none" are markers alone, because their lines would hide torch's.
STYLES = {
    "torch": {"color": "black"},
    "exact": {"color": "black", "linestyle": "", "marker": "o", "markersize": 8, "fillstyle": "none"},
    "none": {"color": "black", "linestyle": "", "marker": "x", "markersize": 5},
    "order": {"color": "#0072b2", "linestyle": "--"},
    "all": {"color": "#d55e00", "linestyle": "-."},
}
LOADERS = list(STYLES)
COUNTS = ("samples", "decoded", "reused", "steps_reused", "reordered")


def print_accuracies(trainings: Sequence[Training]) -> None:
    print("Final test accuracy in per cent: mean ± standard deviation over the repeats.")
    print("Difference from torch with the same seed, and its standard error over repeats and over all pairs.")
    _print_row("loader", *NETWORKS, "all three", "difference", "by repeat", "by pair")
    baseline = _curves(trainings, "torch")[..., -1]
    for loader in LOADERS:
        finals = _curves(trainings, loader)[..., -1]
        spreads = [f"{row.mean():.2f} ± {row.std(ddof=1):.2f}" for row in (*finals, finals.mean(0))]
        gaps = finals - baseline
        errors = [f"{values.std(ddof=1) / values.size**0.5:.2f}" for values in (gaps.mean(0), gaps)]
        _print_row(loader, *spreads, f"{gaps.mean():+.2f}", *errors)


def print_counts(trainings: Sequence[Training]) -> None:
    print("Totals of loader.stats() over all jobs and repeats.")
    _print_row("loader", *COUNTS)
    for loader in LOADERS[1:]:
        own = [training for training in trainings if training.loader == loader]
        _print_row(loader, *(f"{total(own, count):,}" for count in COUNTS))


def total(trainings: Sequence[Training], count: str) -> int:
    return sum(getattr(training.stats, count) for training in trainings)


def draw(trainings: Sequence[Training], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(NETWORKS), sharey=True)
    for loader, style in STYLES.items():
        label = "torch" if loader == "torch" else f'share="{loader}"'
        for panel, network, curves in zip(panels, NETWORKS, _curves(trainings, loader), strict=True):
            epochs = np.arange(curves.shape[1]) + 1
            panel.plot(epochs, curves.mean(0), label=label, **style)
            if "marker" not in style:
                panel.fill_between(
                    epochs, curves.min(0), curves.max(0), color=style["color"], alpha=0.12, lw=0
                )
            panel.set(title=network, xlabel="Epoch")
            panel.locator_params("x", integer=True)
            panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Test accuracy (%)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(STYLES), frameon=False)
    figure.savefig(path, dpi=100)


def _curves(trainings: Sequence[Training], loader: str) -> np.ndarray:
    """Accuracies by network, repeat and epoch."""
    own = [training for training in trainings if training.loader == loader]
    return np.array([[t.accuracies for t in own if t.network == network] for network in NETWORKS])


def _print_row(*cells: str) -> None:
    print(f"{cells[0]:<8}" + "".join(f"{cell:>14}" for cell in cells[1:]))

"""The recipes' gains as bars."""

from pathlib import Path

from matplotlib.figure import Figure

_BARS = {
    "large": ("Data ten times the size of the pool", "#56b4e9"),
    "pooled": ("The data fits the pool", "#0072b2"),
}


def draw(ratios: dict[str, dict[str, float]], path: Path) -> None:
    """Draw a bar for each recipe and pool, with the weakest recipe at the bottom."""
    names = sorted(ratios, key=lambda name: min(ratios[name].values()))
    figure = Figure(figsize=(7, 0.42 * len(names) + 0.9), layout="constrained")
    panel = figure.subplots()
    for offset, pool in zip((0.2, -0.2), ratios[names[0]], strict=False):
        label, colour = _BARS[pool]
        places = [place + offset for place in range(len(names))]
        bars = panel.barh(places, [ratios[name][pool] for name in names], 0.38, color=colour, label=label)
        panel.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    panel.axvline(1, color="#444444", linewidth=0.8)
    panel.set(yticks=range(len(names)), yticklabels=names, xticks=[1], xticklabels=["torch"])
    panel.set_title("Samples a second, over torch's loader", loc="left", fontsize=10)
    panel.legend(loc="lower right", frameon=False, fontsize=9)
    panel.tick_params(length=0, labelsize=9)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)

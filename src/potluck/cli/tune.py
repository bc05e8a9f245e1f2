"""`potluck tune`: choosing one of a script's loaders, tuning it, and reporting."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from potluck.cli.scripts.capture import FoundLoader, with_loaders
from potluck.machine.notices import printable
from potluck.tuning.result import Tuning
from potluck.tuning.tuner import tune

_OWN_OPTIONS = {"--json", "--plot", "--loader", "--search", "--memory", "--max-workers", "--max-prefetch"}
_SUFFIXES = (".png", ".svg", ".pdf")


def run_tune(
    target: str, arguments: list[str], loader: int | None, as_json: bool, plot: Path | None, **options: Any
) -> Tuning:
    """Tune the target's loader of that number, or else its training loader, and print the result.

    The parameters are the command's, by name. The `options` among them go on to `potluck.tune`.
    """
    plot_file = _checked_plot_file(plot) if plot else None
    if misplaced := [word for word in arguments if word.partition("=")[0] in _OWN_OPTIONS]:
        _say(f"{misplaced[0]} goes to {target}. Potluck's own options go before that name.")
    tuning = with_loaders(target, arguments, functools.partial(_tune_one, loader, options))
    _say("")
    print(tuning.to_json() if as_json else "\n".join(map(printable, str(tuning).split("\n"))), flush=True)
    if plot_file:
        from potluck.cli.plot import draw

        draw(tuning).savefig(plot_file, dpi=150)
        _say(f"The heat map is in {plot_file}.")
    return tuning


def _checked_plot_file(path: Path) -> Path:
    """Return the plot's absolute path if it can be written, so that the trials don't run in vain."""
    path = path.expanduser().absolute()  # The script may change the working directory.
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f"--plot needs a file ending in {', '.join(_SUFFIXES)}, but got {path}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot can't write {path.name}, because {path.parent} is not a folder.")
    return path


def _tune_one(number: int | None, options: dict[str, Any], found: list[FoundLoader]) -> Tuning:
    if number is None:
        number = next((n for n, one in enumerate(found, 1) if one.shuffles), 1)
    for n, one in enumerate(found, 1):
        _say(f"{'*' if n == number else ' '} {one.heading(n)}")
    if number > len(found):
        raise ValueError(
            f"There is no loader {number}. For one that is built after reading has begun, name a function "
            "that returns it, as in `potluck tune data:make_loader`."
        )
    if len(found) > 1:
        _say(f"Tuning loader {number}; --loader chooses another.")
    try:
        return tune(found[number - 1].loader, **options)
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)

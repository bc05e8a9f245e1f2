"""`potluck tune`: choosing one of a script's loaders, tuning it, and reporting."""

import importlib.util
import signal
import sys
from pathlib import Path
from typing import Any

from potluck.cli.scripts.capture import USE_A_FUNCTION, with_loaders
from potluck.cli.scripts.found import FoundLoader
from potluck.machine.notices import printable
from potluck.tuning.result import Tuning
from potluck.tuning.tuner import tune

_OWN_OPTIONS = {"--json", "--plot", "--loader", "--search", "--memory", "--max-workers", "--max-prefetch"}
_SUFFIXES = (".png", ".svg", ".pdf")


def run_tune(
    target: str, arguments: list[str], loader: int | None, as_json: bool, plot: Path | None, **options: Any
) -> int:
    """Tune the target's loader of that number, or else its training loader. Print it, and return the status.

    The parameters are the command's, by name. The `options` among them go on to `potluck.tune`.
    """
    plot_file = _checked_plot_file(plot) if plot else None
    if misplaced := [word for word in arguments if word.partition("=")[0] in _OWN_OPTIONS]:
        _say(f"{misplaced[0]} goes to {target}. Potluck's own options go before that name.")

    def use(found: list[FoundLoader]) -> tuple[list[str], int]:
        try:
            tuning = tune(_choose(loader, found).loader, **options)
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        if plot_file:
            _save_plot(tuning, plot_file)
        _say("")
        text = tuning.to_json() if as_json else str(tuning)
        return text.split("\n"), 128 + signal.SIGINT if tuning.interrupted else 0

    return with_loaders(target, arguments, use)


def _save_plot(tuning: Tuning, file: Path) -> None:
    from potluck.cli.plot import draw

    try:
        draw(tuning).savefig(file, dpi=150)
    except OSError as error:  # The result is still worth printing.
        _say(f"The heat map could not be written: {error}")
    else:
        _say(f"The heat map is in {file}.")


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


def _choose(number: int | None, found: list[FoundLoader]) -> FoundLoader:
    is_guess = number is None
    number = number or 1 + max(range(len(found)), key=lambda n: found[n].rank())
    for n, one in enumerate(found, 1):
        _say(f"{'*' if n == number else ' '} {one.heading(n)}")
    if number > len(found):
        raise ValueError(
            f"There is no loader {number}. For one that is built after reading has begun, name a function "
            "that returns it, as in `potluck tune data:make_loader`."
        )
    if len(found) > 1:
        _say(f"Tuning loader {number}; --loader chooses another.")
    if is_guess and found[number - 1].training_score < 0:
        _say(f"It looks like a loader for validation, and none for training was built yet. {USE_A_FUNCTION}")
    return found[number - 1]


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)

"""`potluck tune`: choosing one of a script's loaders, tuning it, and reporting."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from potluck.cli import plot
from potluck.cli.scripts.capture import FoundLoader, with_loaders
from potluck.machine.notices import printable
from potluck.tuning.result import Tuning
from potluck.tuning.tuner import tune

_OWN_OPTIONS = {"--json", "--plot", "--loader", "--search", "--memory", "--max-workers", "--max-prefetch"}


def run_tune(
    target: str,
    arguments: Sequence[str],
    number: int | None,
    as_json: bool,
    plot_file: Path | None,
    **options: Any,
) -> Tuning:
    """Tune loader `number` of the target, or else its training loader, and print the result."""
    if plot_file:
        plot_file = plot_file.expanduser().absolute()  # The script may change the working directory.
        plot.check(plot_file)
    if misplaced := [word for word in arguments if word.partition("=")[0] in _OWN_OPTIONS]:
        _say(f"{misplaced[0]} goes to {target}. Potluck's own options go before that name.")
    tuning = with_loaders(target, arguments, functools.partial(_tune_one, number, options))
    _say("")
    print(tuning.to_json() if as_json else "\n".join(map(printable, str(tuning).split("\n"))), flush=True)
    if plot_file:
        plot.draw(tuning).savefig(plot_file, dpi=150)
        _say(f"The heat map is in {plot_file}.")
    return tuning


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

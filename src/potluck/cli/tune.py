"""`potluck tune`: choosing one of a script's loaders, tuning it, and reporting."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from potluck.cli import heatmap
from potluck.cli.scripts.capture import Found, with_loaders
from potluck.machine.notices import printable
from potluck.tuning.result import Tuning
from potluck.tuning.tuner import tune

_OWN_OPTIONS = {"--json", "--plot", "--loader", "--search", "--memory", "--max-workers", "--max-prefetch"}


def run_tune(
    target: str,
    arguments: Sequence[str],
    number: int | None,
    as_json: bool,
    plot: Path | None,
    **options: Any,
) -> Tuning:
    if plot:
        heatmap.check(plot := plot.expanduser().absolute())  # The script may change the working directory.
    if misplaced := [word for word in arguments if word.partition("=")[0] in _OWN_OPTIONS]:
        _say(f"{misplaced[0]} goes to {target}. Potluck's own options go before that name.")
    with _output_to_standard_error():
        tuning = with_loaders(target, arguments, functools.partial(_tune_one, number, options))
    _say("")
    print(tuning.to_json() if as_json else "\n".join(map(printable, str(tuning).split("\n"))), flush=True)
    if plot:
        heatmap.draw(tuning).savefig(plot, dpi=150)
        _say(f"The heat map is in {plot}.")
    return tuning


def _tune_one(number: int | None, options: dict[str, Any], found: list[Found]) -> Tuning:
    if number is None:
        number = next((n for n, one in enumerate(found, 1) if _shuffles(one.loader)), 1)
    for n, one in enumerate(found, 1):
        _say(f"{'*' if n == number else ' '} Loader {n} ({one.origin}): {_describe(one.loader)}")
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


def _shuffles(loader: Any) -> bool:
    """The sign of a training loader."""
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else loader.sampler
    random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return random or getattr(sampler, "shuffle", False) is True


def _describe(loader: Any) -> str:
    parts = [type(loader.dataset).__name__]
    with contextlib.suppress(TypeError, NotImplementedError):
        parts[0] += f" of {len(loader.dataset):,}"
    parts += ["shuffled"] * _shuffles(loader)
    return ", ".join([*parts, f"batch_size={loader.batch_size}", f"num_workers={loader.num_workers}"])


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Keeps standard output for the result, whatever the script prints or puts in its place."""
    streams = sys.stdout, sys.stderr
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        sys.stdout, sys.stderr = streams
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)

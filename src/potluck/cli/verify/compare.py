"""`potluck verify`: which passes to make, and what they show."""

import enum
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from potluck.cli.scripts.capture import with_loaders
from potluck.cli.scripts.found import FoundLoader
from potluck.cli.verify.passes import Pass, run_pass
from potluck.cli.verify.steps import find_step
from potluck.client import control
from potluck.client.home import Home
from potluck.integrations import adoption
from potluck.loader import DataLoader
from potluck.loader.config import options
from potluck.tuning.trials import copies

_REPEATS = 2  # Of torch's pass, before a difference counts as Potluck's fault.


class Comparison(enum.IntEnum):
    """The result for a loader, which is also the exit status. 2 is for mistakes on the command line."""

    EQUAL = 0
    DIFFERENT = 1
    UNKNOWN = 3


def run_verify(target: str, arguments: Sequence[str], batches: int) -> int:
    return with_loaders(target, arguments, functools.partial(_verify_all, batches))


def _verify_all(batches: int, found: list[FoundLoader]) -> tuple[list[str], int]:
    report, verdicts = [], set()
    for number, one in enumerate({id(vars(one.loader)): one for one in found}.values(), 1):
        with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
            home = Home(Path(scratch))  # A server of its own, so that the pool starts empty.
            try:
                verdict, lines = _verify(one.loader, home, batches)
            finally:
                control.stop(home)
        lines += _remarks(one.loader)
        report += [one.heading(number), *(f"  {line}" for line in lines)]
        verdicts.add(verdict)
    return report, Comparison.DIFFERENT if Comparison.DIFFERENT in verdicts else max(verdicts)


def _verify(loader: TorchLoader[Any], home: Home, batches: int) -> tuple[Comparison, list[str]]:
    try:
        copies.check(loader)
    except ValueError as error:
        return Comparison.UNKNOWN, [f"Not compared. {str(error).partition('. ')[0]}."]
    torchs, ours = run_pass(loader, None, batches), []
    for pool in ("an empty pool", "a filled pool"):
        ours.append(run_pass(loader, home, batches))
        if difference := torchs.first_difference(ours[-1]):
            return _explain_difference(loader, home, batches, torchs, difference, pool)
    return _explain_agreement(torchs, ours)


def _explain_difference(
    loader: TorchLoader[Any], home: Home, batches: int, torchs: Pass, difference: tuple[int, str], pool: str
) -> tuple[Comparison, list[str]]:
    for _ in range(_REPEATS):
        if own := torchs.first_difference(run_pass(loader, None, batches)):
            return Comparison.UNKNOWN, [
                "Not reproducible: two passes through torch's own loader differ, from one seed.",
                f"First at {own[1]}.",
                f"Where: {find_step(loader, None, own[0], home.folder)}.",
                "Look for an unseeded generator, the clock or changing files. Potluck is not the cause.",
            ]
    return Comparison.DIFFERENT, [
        f"Different: torch's loader repeats itself, and Potluck's, with {pool}, does not match it.",
        f"First at {difference[1]} (torch against Potluck).",
        f"Where: {find_step(loader, home, difference[0], home.folder)}.",
        "This is a fault in Potluck; please report it. POTLUCK_DISABLE=1 gives torch's batches.",
    ]


def _explain_agreement(torchs: Pass, ours: list[Pass]) -> tuple[Comparison, list[str]]:
    count = len(torchs.batches)
    if torchs.error:
        kind, text = torchs.error
        return Comparison.UNKNOWN, [f"Batch {count} fails under torch and Potluck alike, with {kind}: {text}"]
    if not count:
        return Comparison.UNKNOWN, ["Not compared. It gave no batch."]
    decoded, reused, fused = (sum(getattr(one, n) for one in ours) for n in ("decoded", "reused", "fused"))
    lines = [
        f"Equal: {count} batch{'es' * (count != 1)}, bit for bit, with an empty pool and with a filled one.",
        f"Potluck decoded {decoded:,} files, reused {reused:,} and fused {fused:,} runs of steps.",
    ]
    if opaque := {field.name for batch in torchs.batches for field in batch if field.digests is None}:
        lines.append(f"Only the type was compared of {', '.join(sorted(opaque)[:5])}.")
    return Comparison.EQUAL, lines


def _remarks(loader: TorchLoader[Any]) -> list[str]:
    """Return a line for each option with which Potluck doesn't promise torch's batches."""
    proxy, remarks = adoption.proxy_of(loader), []
    if options.is_tuned(loader):
        workers = int(loader.num_workers)
        remarks.append(f'num_workers="auto" was checked as {workers}: in training it draws otherwise.')
    share = proxy.share if isinstance(loader, DataLoader) else options.checked_share(None)
    if share in ("order", "all"):
        remarks.append(
            f'share="{share}" was checked as "exact": in training, its order and draws are its own.'
        )
    if isinstance(loader, DataLoader):
        chosen = [name for name, default in adoption.OPTIONS.items() if getattr(proxy, name) != default]
        remarks += [f"{name} was left out of the check." for name in chosen if name != "share"]
    return remarks

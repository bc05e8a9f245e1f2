"""Samples that raise: saying which they were, and deciding when too many have been skipped."""

import contextlib
import logging
import os
import pickle
import reprlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from potluck.context.torch_internals import ExceptionWrapper
from potluck.loader.epoch.seeding import plain
from potluck.machine.notices import printable
from potluck.protocol.profile import MOST_LISTED

MOST_FAILURES, _MOST_SHARE = 100, 0.05
_MOST_REMEMBERED = 100_000
_LONGEST_CAUSE = 300

_short = reprlib.Repr()
_short.maxlist = _short.maxtuple = 32
_short.maxstring = _short.maxother = 200


class NotedError(ExceptionWrapper):
    """The exception being handled, with a note that is added to it when it is raised again."""

    def __init__(self, where: str, note: str | None = None) -> None:
        super().__init__(where=where)  # type: ignore[no-untyped-call]
        self.note = note

    def reraise(self, *more: str) -> NoReturn:
        try:
            super().reraise()  # type: ignore[no-untyped-call]
        except Exception as error:
            for note in (self.note, *more):
                add_note(error, note)
            raise
        raise AssertionError("unreachable")

    def make_portable(self) -> None:
        kind: Any = self.exc_type
        try:
            pickle.dumps(kind)
        except (pickle.PicklingError, AttributeError):  # Its class is local to a function.
            self.exc_type = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")


def add_note(error: BaseException, note: str | None) -> None:
    """Add a note to an exception once, unless it is frozen. Python 3.10 has no `add_note`."""
    with contextlib.suppress(AttributeError, TypeError):
        if note and note not in (notes := getattr(error, "__notes__", [])):
            error.__notes__ = [*notes, note]  # type: ignore[attr-defined,unused-ignore]


def shown(index: Any) -> str:
    simple = plain(index)
    return _short.repr(index if simple is None else simple)


def with_file(sample: str, error: BaseException, last_file: str | None) -> str:
    named = getattr(error, "filename", None) if isinstance(error, OSError) else None
    file = named if isinstance(named, str | bytes | os.PathLike) else last_file
    return f"{sample}, file {os.fsdecode(file)!r}" if file else sample


def summary(error: BaseException) -> str:
    try:
        text = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
    except Exception:  # Its `__str__` is the user's code too.
        text = ""
    return f"{type(error).__name__}: {text}"


class SampleFailure(NamedTuple):
    """A sample that has raised, and why."""

    name: str  # Tells samples apart.
    sample: str  # With its file.
    cause: str


@dataclass
class Skips:
    """The samples that were skipped in one batch."""

    first: NotedError
    failures: list[SampleFailure] = field(default_factory=list)
    replaced: int = 0
    hopeless: bool = False  # Whether none of a sample's replacements would load.


class SkippedSamples:
    """A loader's skipped samples. The limit is for each epoch, or a few bad files would end any long run."""

    def __init__(self) -> None:
        self.count = 0
        self._logged: set[str] = set()
        self.listed: list[SampleFailure] = []  # The first few, for a report.
        self.begin_epoch()

    def begin_epoch(self, loaded: int = 0) -> None:
        self._first: NotedError | None = None
        self._failed: set[str] = set()
        self.loaded = loaded  # The epoch's samples that have been handed out.

    def note(self, skips: Skips) -> None:
        self._first = self._first or skips.first
        self.count += skips.replaced
        for failure in skips.failures:
            self._failed.add(failure.name)
            self._log(failure)

    def add(self, skips: Skips, samples: int) -> None:
        """Record a batch's skips, and raise the epoch's first error if too many samples have failed."""
        self.note(skips)
        failed = len(self._failed)
        tried = failed + self.loaded + samples
        if skips.hopeless or (failed > MOST_FAILURES and failed > _MOST_SHARE * tried):
            (self._first or skips.first).reraise(
                f'on_error="skip" has stopped, because {failed:,} of the {tried:,} samples tried in this '
                "epoch have failed. This was the first."
            )

    def _log(self, failure: SampleFailure) -> None:
        if failure.sample not in self._logged and len(self._logged) < _MOST_REMEMBERED:
            self._logged.add(failure.sample)
            if len(self.listed) < MOST_LISTED:
                self.listed.append(failure)
            sample, cause = printable(failure.sample), printable(failure.cause)
            logging.getLogger("potluck").warning("potluck: skipped %s: %s", sample, cause)

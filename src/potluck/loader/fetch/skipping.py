"""Handling a sample that raises: recording which one it was, and loading a replacement if asked to."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from potluck.context.fetch import Fetch
from potluck.loader.epoch import failures
from potluck.loader.epoch.replacements import Replacements


class SampleSkipper:
    """Records and replaces the failed samples of one batch. Call it while handling the exception."""

    def __init__(self, fetch: Fetch, replacements: Replacements | None) -> None:
        self._fetch, self._replacements = fetch, replacements
        self._bad: set[str] = set()
        self.note: str | None = None  # For the exception that ends the batch.
        self.skips: failures.Skips | None = None

    def close(self) -> None:
        """Drop the fetch, which holds the batch. `note` and `skips` are read later."""
        del self._fetch

    def note_failure(self, sample: str, error: Exception) -> str:
        sample = failures.with_file(sample, error, self._fetch.last_file)
        self.note = f"Raised while loading {sample}."
        return sample

    def replace(
        self, error: Exception, place: int, batch: list[Any], load: Callable[[Any, int], Any]
    ) -> tuple[Any, Any]:
        """Return a replacement index and its sample. `load` gets an index and the attempt's number."""
        assert self._replacements is not None
        skips, file = self._record(f"index {failures.shown(batch[place])}", error), self._fetch.last_file
        for attempt, index in enumerate(self._replacements.candidates(place, batch), 1):
            if (name := f"index {failures.shown(index)}") in self._bad:
                continue
            try:
                sample = load(index, attempt)
            except Exception as another:
                self._record(name, another)
            else:
                skips.replaced, self.note = skips.replaced + 1, None
                self._fetch.last_file = file  # The failed sample's time is charged to its own file.
                return index, sample
        skips.hopeless = True
        raise error

    def next_of(self, stream: Iterator[Any], position: int, error: Exception) -> tuple[Any, int]:
        """Return the stream's next item that loads, and how many failed, counting the one at `position`."""
        if inspect.isgenerator(stream):
            raise self._unskippable(error)
        skips, last = self._record(item_at(position), error), error
        for failed in range(1, failures.MOST_FAILURES + 1):
            skips.replaced += 1
            self._fetch.last_file = None
            try:
                return next(stream), failed
            except StopIteration:
                if _has_left_a_generator(last):  # Then this is not the stream's real end.
                    skips.replaced -= 1
                    raise self._unskippable(last) from None
                skips.hopeless = position == 0
                if skips.hopeless:
                    raise error from None
                raise
            except Exception as another:
                self._record(item_at(position + failed), last := another)
        skips.hopeless = True
        raise error

    def _unskippable(self, error: Exception) -> Exception:
        self.note = f'{self.note} on_error="skip" can\'t skip it: an exception ends a generator.'
        return error

    def _record(self, name: str, error: Exception) -> failures.Skips:
        sample = self.note_failure(name, error)
        if self.skips is None:
            info = get_worker_info()
            where = f"in DataLoader worker process {info.id}" if info else "in DataLoader"
            self.skips = failures.Skips(failures.NotedError(where, self.note))
        self._bad.add(name)
        self.skips.failures.append(failures.SampleFailure(name, sample, failures.summary(error)))
        return self.skips


def item_at(position: int) -> str:
    info = get_worker_info()
    return f"item {position} of " + (f"worker {info.id}'s stream" if info else "the stream")


def _has_left_a_generator(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame, _ in frames)

"""Which of an epoch's tasks have been handed out, and reading up to that point again."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.loader.epoch import Epoch
from potluck.loader.marks import Marks, Trail
from potluck.loader.reader import Notes
from potluck.loader.seeding import Seeder, Seeds
from potluck.loader.spares import Spares
from potluck.loader.state import Place

Work = tuple[Any, Seeds | None, Spares | None]


class _Issued(NamedTuple):
    indices: Any
    names: list[int]  # As the seeder has counted them.


class Progress:
    """It outlives its iterator, so that a state can be taken after a loop. It holds no process or sampler."""

    def __init__(self, notes: Notes, base_seed: int, pipe_seed: int | None, marks: Marks) -> None:
        self.base_seed, self.marks = base_seed, marks
        self._notes, self._pipe_seed = notes, pipe_seed
        self.trail: Trail | None = None  # Without workers.
        self.seeder: Seeder | None = None
        self.taken: NDArray[np.bool_] | None = None
        self.keeps_waiting = False
        self.finished = self.exhausted = False
        self.delivered = self.turn = self.prefix = self.issued = 0
        self._window: dict[int, _Issued] = {}  # From `prefix` on.
        self._done: set[int] = set()

    def issue(self, indices: Any, names: list[int]) -> int:
        self._window[self.issued] = _Issued(indices, names)
        self.issued += 1
        return self.issued - 1

    def deliver(self, number: int | None) -> None:
        """A batch that raised counts as well. A stream's tasks have no numbers."""
        self.delivered += 1
        if number is None:
            return
        if self.taken is not None:
            self.taken[np.asarray(self._window[number].indices, np.int64)] = True
        self._done.add(number)
        states = self._notes.states
        while self.prefix in self._done:
            self._done.remove(self.prefix)
            del self._window[self.prefix]
            self.prefix += 1
            if self.prefix in states:
                states.pop(self.prefix - 1, None)

    def place(self) -> tuple[Place, tuple[bytes | None, str | None]]:
        """With the sampler's own state."""
        anchor = max((count for count in self._notes.states if count <= self.prefix), default=0)
        later = [name for issued in self._window.values() for name in issued.names]
        waiting = {n: task.indices for n, task in self._window.items() if n not in self._done}
        place = Place(
            opening=self._notes.opening,
            pipe_seed=self._pipe_seed,
            seeded=self.seeder is not None,
            delivered=self.delivered,
            turn=self.turn,
            anchor=anchor,
            prefix=self.prefix,
            done=sorted(self._done),
            issued=self.issued,
            exhausted=self.exhausted,
            waiting={n: task for n, task in waiting.items() if self.keeps_waiting and _is_plain(task)},
            taken=None if self.taken is None else np.packbits(self.taken).tobytes(),
            occurrences=self.seeder.occurrences(without=later) if self.seeder and anchor else None,
        )
        return place, self._notes.states.get(anchor, (None, None))


def _is_plain(indices: Any) -> bool:
    items = indices if type(indices) is list else [indices]
    return all(type(item) is int and abs(item) < 1 << 63 for item in items)


class Tasks:
    """An epoch's tasks that are still to be given out, with their numbers."""

    def __init__(self, epoch: Epoch, progress: Progress, is_stream: bool) -> None:
        self._epoch, self._progress, self._is_stream = epoch, progress, is_stream
        self._ahead: deque[tuple[int | None, Work]] = deque()
        progress.seeder = epoch.seeder

    def next(self) -> tuple[int | None, Work]:
        return self._ahead.popleft() if self._ahead else self._read()

    def catch_up(self, place: Place, on_skip: Callable[[], None]) -> None:
        """Reads the sampler exactly as far as it had been read, so that it has made the same draws."""
        progress = self._progress
        if place.taken is not None:  # The epoch has left out what was delivered.
            progress.prefix = progress.issued = place.delivered
            progress.taken = self._epoch.taken()
        elif not self._is_stream:
            progress.prefix = progress.issued = place.anchor
            self._replay(place, on_skip)
        progress.delivered, progress.turn = place.delivered, place.turn

    def _replay(self, place: Place, on_skip: Callable[[], None]) -> None:
        done = set(place.done)
        for number in range(place.anchor, place.issued + place.exhausted):
            try:
                task = self._read(place.waiting.get(number))
            except StopIteration:
                if number >= place.prefix:
                    return
                raise ValueError(
                    f"Can't resume after {place.prefix:,} batches, since the sampler now ends after "
                    f"{number:,}. Build the loader as it was when the state was saved."
                ) from None
            if number < place.prefix or number in done:
                self._progress.deliver(number)
                on_skip()
            else:
                self._ahead.append(task)

    def _read(self, instead: Any = None) -> tuple[int | None, Work]:
        epoch, progress = self._epoch, self._progress
        try:
            work = epoch.next_task(progress.issued, instead)
        except StopIteration:
            progress.exhausted = True
            raise
        if self._is_stream:
            return None, work
        if progress.taken is None and epoch.is_reordered:
            progress.taken = epoch.taken()
        return progress.issue(work[0], epoch.names), work

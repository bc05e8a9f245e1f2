"""Which of an epoch's tasks have been handed out, and reading up to that point again."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.loader.epoch.plan import Epoch, Work
from potluck.loader.epoch.sampler_reader import SamplerLog
from potluck.loader.state.checkpoints import CheckpointTracker, WorkerCheckpoint, WorkerCheckpoints
from potluck.loader.state.own_states import Snapshot
from potluck.loader.state.saved import EpochPosition, Occurrences
from potluck.machine.notices import say_once

_COMPARED = 16  # Of the first task's indices.


class Progress:
    """Which of an epoch's tasks have been issued, and which delivered.

    It outlives its iterator, so that a state can be taken after a loop, and holds no process or sampler.
    """

    def __init__(
        self, epoch: Epoch, log: SamplerLog, base_seed: int, pipe_seed: int | None, saved: WorkerCheckpoints
    ) -> None:
        self.epoch, self.seeder, self.checkpoints = epoch.number, epoch.seeder, saved
        self.base_seed, self._pipe_seed, self._log = base_seed, pipe_seed, log
        self.iterator: weakref.ref[Any] | None = None
        self.first: list[int] | None = None
        self.tracker: CheckpointTracker | None = None  # Without workers.
        self.taken: NDArray[np.bool_] | None = None
        self.finished = self.exhausted = False
        self.delivered = self.turn = self.prefix = self.issued = 0
        self._window: dict[int, tuple[Any, list[int]]] = {}  # From `prefix` on: indices and the seeder's ids.
        self._done: set[int] = set()
        self._at_anchor: Occurrences | None = None  # Kept once the prefix has passed the anchor.

    @property
    def is_running(self) -> bool:
        """Whether its iterator may still hand out batches."""
        iterator = self.iterator() if self.iterator else None
        return not self.finished and iterator is not None and iterator._progress is self

    def issue(self, indices: Any, ids: list[int]) -> int:
        if not self.issued:
            self.first = _some_of(indices)
        self._window[self.issued] = indices, ids
        self.issued += 1
        return self.issued - 1

    def deliver(self, number: int | None) -> None:
        """Count a task as handed out, even if it raised. A stream's tasks have no numbers."""
        self.delivered += 1
        if number is None:
            return
        if self.taken is not None:
            self.taken[np.asarray(self._window[number][0], np.int64)] = True
        self._done.add(number)
        states = self._log.states
        while self.prefix in self._done:
            if self.prefix and self.prefix in states and self.prefix + 1 not in states:
                self._at_anchor = self._occurrences()
            self._done.remove(self.prefix)
            del self._window[self.prefix]
            self.prefix += 1
            if self.prefix in states:
                for count in [count for count in states if count < self.prefix]:
                    del states[count]

    def _occurrences(self) -> Occurrences | None:
        """Return how often each sample has occurred before the prefix."""
        later = [sample for _, ids in self._window.values() for sample in ids]
        return self.seeder.occurrences(without=later) if self.seeder else None

    def current_checkpoints(self, is_routine: bool = False) -> dict[int, WorkerCheckpoint]:
        if self.tracker:
            return {0: WorkerCheckpoint(**self.tracker.position(is_routine))}
        return dict(self.checkpoints.consumed)

    def position(self) -> tuple[EpochPosition, Snapshot]:
        """Return the epoch's position, and the sampler's own state at that position's anchor."""
        anchor = max((count for count in self._log.states if count <= self.prefix), default=0)
        occurrences = None if not anchor else self._at_anchor if anchor < self.prefix else self._occurrences()
        waiting = {n: indices for n, (indices, _) in self._window.items() if n not in self._done}
        position = EpochPosition(
            opening=self._log.opening,
            pipe_seed=self._pipe_seed,
            seeded=self.seeder is not None,
            delivered=self.delivered,
            turn=self.turn,
            anchor=anchor,
            prefix=self.prefix,
            done=sorted(self._done),
            issued=self.issued,
            exhausted=self.exhausted,
            waiting={n: task for n, task in waiting.items() if self._log.is_users and _is_plain(task)},
            taken=None if self.taken is None else np.packbits(self.taken).tobytes(),
            occurrences=occurrences,
            first=self.first if self.taken is None else None,
        )
        return position, self._log.states.get(anchor, Snapshot())


def _some_of(indices: Any) -> list[int] | None:
    items = indices[:_COMPARED] if type(indices) is list else [indices]
    numbers = [int(item) if isinstance(item, np.integer) else item for item in items]
    return numbers if _is_plain(numbers) else None


def _is_plain(indices: Any) -> bool:
    items = indices if type(indices) is list else [indices]
    return all(type(item) is int and abs(item) < 1 << 63 for item in items)


class Tasks:
    """An epoch's tasks that are still to be given out, with their numbers."""

    def __init__(self, epoch: Epoch, progress: Progress, is_stream: bool) -> None:
        self._epoch, self._progress, self._is_stream = epoch, progress, is_stream
        self._ahead: deque[tuple[int | None, Work]] = deque()

    def next(self) -> tuple[int | None, Work]:
        return self._ahead.popleft() if self._ahead else self._read()

    def catch_up(self, position: EpochPosition, on_skip: Callable[[], None]) -> None:
        """Read the sampler exactly as far as it had been read, so that it has made the same draws."""
        progress = self._progress
        if position.taken is not None:  # The epoch has left out what was delivered.
            progress.prefix = progress.issued = position.delivered
            progress.taken = self._epoch.taken()
        elif not self._is_stream:
            progress.prefix = progress.issued = position.anchor
            if not self._replay(position, on_skip):
                return
        progress.delivered, progress.turn = position.delivered, position.turn

    def _replay(self, position: EpochPosition, on_skip: Callable[[], None]) -> bool:
        """Read the tasks up to the position again. Return False if the epoch starts afresh instead."""
        done = set(position.done)
        for number in range(position.anchor, position.issued + position.exhausted):
            try:
                task = self._read(position.waiting.get(number))
            except StopIteration:
                if number >= position.prefix or position.may_restart:
                    break
                raise ValueError(
                    f"Can't resume after {position.prefix:,} batches, since the sampler now ends after "
                    f"{number:,}. Build the loader as it was when the state was saved."
                ) from None
            if number == 0 and position.first not in (None, self._progress.first):
                _say_order_differs(position.may_restart)
                if position.may_restart:
                    self._ahead.append(task)
                    return False
            if number < position.prefix or number in done:
                self._progress.deliver(number)
                on_skip()
            else:
                self._ahead.append(task)
        return True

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
        return progress.issue(work[0], epoch.ids), work


def _say_order_differs(restarts: bool) -> None:
    effect = "starts again, as with torch's loader" if restarts else "may repeat and miss samples"
    say_once(
        "resume-order",
        f"the resumed epoch {effect}, because the sampler gives another order than before. Give it "
        "state_dict() and load_state_dict(), or build it as it was.",
    )

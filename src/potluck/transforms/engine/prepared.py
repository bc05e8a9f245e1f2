"""Chains that are read once for a batch. For a small image, reading the steps costs more than running them.

The libraries' classes and modules are taken to stay as they are during a batch. The steps are not.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from potluck.context.counters import Counters
from potluck.transforms.engine.chain import Examined, examine
from potluck.transforms.engine.compiled_chain import CompiledChain
from potluck.transforms.engine.snapshot import StepsSnapshot
from potluck.transforms.views.view import CHANNELS, LoadPixels

_SMALLEST_BATCH = 8  # Preparing a chain costs as much as reading it a few times.
_MOST_CHAINS = 16


@dataclass(eq=False)
class Prepared:
    """A chain whose first steps, those that have kernels, are already read. Later ones are read each time."""

    known: list[Examined]
    _later: Sequence[Any] = ()
    _start: int = 0
    holds: Callable[[], bool] | None = None  # Whether the steps are as they were read. None if sealed.
    _compiled: dict[str, CompiledChain | None] = field(default_factory=dict)

    @property
    def steps(self) -> Iterable[Examined]:
        return itertools.chain(self.known, rest) if (rest := self.rest()) else self.known

    def rest(self) -> Iterable[Examined] | None:
        later, start = self._later, self._start
        return examine(itertools.islice(later, start, None)) if start < len(later) else None

    def compiled_for(self, mode: str, load: LoadPixels, counters: Counters) -> CompiledChain | None:
        """Return the prepared steps compiled, if they turn an image of this mode into a tensor."""
        if mode not in self._compiled:
            compiled = CompiledChain(self.known, mode, load, counters) if mode in CHANNELS else None
            self._compiled[mode] = compiled if compiled and compiled.makes_tensor else None
        return self._compiled[mode]


@dataclass
class _TrackedChain:
    listed: Sequence[Any]  # Kept, so that its `id` stays its own.
    runs_to_go: int
    prepared: Prepared | None = None


def _prepare(listed: Sequence[Any]) -> Prepared | None:
    known: list[Examined] = []
    count = 0
    for step in listed:
        found = list(examine([step]))
        if any(isinstance(spec, str) for _, spec in found):
            break
        known, count = known + found, count + 1
    if count and (snapshot := StepsSnapshot(listed, count)).is_complete:
        return Prepared(known, listed, count, snapshot.holds)
    return None


class Chains:
    """The chains that one batch has prepared. Each is checked before use, as user code may change it."""

    def __init__(self, batch_size: int) -> None:
        self._room = _MOST_CHAINS if batch_size >= _SMALLEST_BATCH else 0
        self._tracked: dict[int, _TrackedChain] = {}

    def prepared(self, listed: Sequence[Any]) -> Prepared | None:
        if (tracked := self._tracked.get(id(listed))) is None:
            if len(self._tracked) >= self._room:
                return None
            # Wait for a later chain's second run: the dataset may be making a new one for each sample.
            tracked = self._tracked[id(listed)] = _TrackedChain(listed, 2 if self._tracked else 1)
        tracked.runs_to_go -= 1
        if tracked.runs_to_go == 0:
            tracked.prepared = _prepare(listed)
        elif (prepared := tracked.prepared) and prepared.holds and not prepared.holds():
            tracked.prepared = None  # It probably changes with every sample.
        return tracked.prepared

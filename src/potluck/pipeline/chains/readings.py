"""The readings of one `Compose`'s steps, kept for a batch. Reading costs more than running a small image.

The libraries' classes and modules are taken to stay as they are during a batch. The steps are not.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import is_
from typing import Any

from potluck.pipeline.chains import reading
from potluck.pipeline.chains.fused import FusedChain
from potluck.pipeline.chains.reading import Reading
from potluck.pipeline.chains.snapshot import StepsSnapshot
from potluck.transforms.shortcuts.known import identify

_DEEPEST = 8  # A container may hold itself.


class Readings:
    """Reads steps, and remembers the readings for as long as the steps stay as they were."""

    def __init__(self, is_sealed: bool = False) -> None:
        self.is_sealed = is_sealed  # Then no user code runs, and nothing can change a step.
        self.by_step: dict[int, Reading] = {}  # By the `id` of the step, which its reading keeps alive.
        self._snapshot: StepsSnapshot | None = None
        self._runs = 0
        self._fused: tuple[tuple[Any, ...], FusedChain | None] | None = None  # With its steps.
        self._no_shortcuts: tuple[str | None] | None = None

    def begin_run(self) -> None:
        """Prepare for a run of the chain. A snapshot pays only from the second."""
        self.refresh()
        self._runs += 1
        if self._runs == 2 and not self.is_sealed:
            self._snapshot = StepsSnapshot()

    def refresh(self) -> None:
        """Forget the readings unless the steps are sure to be unchanged. Call this after user code."""
        if not (self.is_sealed or (self._snapshot and self._snapshot.holds())):
            self.by_step.clear()
            self._snapshot = self._no_shortcuts = self._fused = (
                None  # They probably change with every sample.
            )

    def fused(self, steps: Sequence[Any]) -> FusedChain | None:
        """Return the steps as a fused chain, if they can be one and all their readings are remembered."""
        fused = self._fused
        if fused and (self.is_sealed or (len(steps) == len(fused[0]) and all(map(is_, steps, fused[0])))):
            return fused[1]
        readings = [self.by_step[id(step)] for step in steps if id(step) in self.by_step]
        if len(readings) < len(steps):
            return None
        self._fused = tuple(steps), FusedChain.of(readings)
        return self._fused[1]

    def read(self, step: Any) -> Reading:
        found = self._read(step)
        if found.refusal or self._snapshot is None or self._snapshot.add(step):
            self.by_step[id(step)] = found
        return found

    def read_all(self, steps: Iterable[Any], depth: int = 0) -> Iterator[Reading]:
        """Read the steps, and those inside them."""
        for step in steps:
            yield (found := self.read(step) if depth < _DEEPEST else Reading(step, reading.NO_KERNEL))
            if found.is_compose or found.choice:
                yield from self.read_all(step.transforms, depth + 1)

    def _read(self, step: Any) -> Reading:
        if (known := identify(step)) is None:
            return Reading(step, reading.NO_KERNEL)
        if not known.is_plain(step):
            return Reading(step, "it has hooks or patched methods")
        if known.rule is None:
            return (
                Reading(step, is_compose=True)
                if reading.steps_of(step)
                else Reading(step, reading.NOT_A_LIST)
            )
        self._no_shortcuts = self._no_shortcuts or (reading.why_no_shortcuts(),)
        if refusal := self._no_shortcuts[0]:
            return Reading(step, refusal)
        if known.matches_library is None:
            from potluck.pipeline.chains import check  # Imports torchvision, which is loaded by now.

            known.matches_library, known.matches_on_tensors = check.matches_library(step, known.rule)
        if not known.matches_library:
            return Reading(step, "its kernel differs from torchvision")
        return reading.by_rule(step, known.rule, known.matches_on_tensors)

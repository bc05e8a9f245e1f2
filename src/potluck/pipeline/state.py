"""What the pipeline remembers about a dataset's chains for the length of one fetch."""

from typing import Any

from potluck.context.fetch import LayerState
from potluck.pipeline.chains.readings import Readings
from potluck.transforms.lookup_table import BatchSlot

_MOST_CHAINS = 64  # A dataset may make a new one for each sample.


class PipelineState(LayerState):
    """The readings of one batch, by the `id` of their `Compose`, and what sealing has found."""

    def __init__(self) -> None:
        self.readings: dict[int, tuple[Any, Readings]] = {}  # With the `Compose`, so that its `id` stays.
        self.is_sealed = False
        self.slot: BatchSlot | None = None  # Only sealed chains may write to it.
        self.draws_only_from_torch = False  # Whether Python's and NumPy's generators need no seeding.

    def readings_of(self, compose: Any) -> Readings:
        if (entry := self.readings.get(id(compose))) is None:
            entry = compose, Readings()
            if len(self.readings) < _MOST_CHAINS:
                self.readings[id(compose)] = entry
        return entry[1]

"""What the pipeline remembers about a dataset's chains for the length of one fetch."""

from collections.abc import Callable
from typing import Any

from potluck.context.fetch import LayerState
from potluck.pipeline.chains.readings import Readings
from potluck.transforms.lookup_table import BatchSlot

_MOST_CHAINS = 64  # A dataset may make a new one for each sample.


class PipelineState(LayerState):
    """The readings and fast paths of one batch, keyed by the `id` of the object that each serves."""

    def __init__(self) -> None:
        self.readings: dict[int, tuple[Any, Readings]] = {}  # With the `Compose`, so that its `id` stays.
        self.slot: BatchSlot | None = None  # Only sealed chains may write to it.
        self.draws_only_from_torch = False  # Whether Python's and NumPy's generators need no seeding.
        self.folder_sources: dict[int, Callable[[Any], Any]] = {}

    def readings_of(self, compose: Any) -> Readings:
        if (entry := self.readings.get(id(compose))) is None:
            entry = compose, Readings()
            if len(self.readings) < _MOST_CHAINS:
                self.readings[id(compose)] = entry
        return entry[1]

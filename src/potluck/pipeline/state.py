"""What the pipeline remembers about a dataset's chains for the length of one fetch."""

import functools
from collections.abc import Callable
from typing import Any

from potluck.context.fetch import LayerState
from potluck.pipeline.prefix import CacheablePrefix
from potluck.pipeline.step_keys import Tokens
from potluck.transforms.engine.chain import Examined
from potluck.transforms.engine.prepared import Chains, Prepared
from potluck.transforms.views.lookup_table import BatchSlot


class PipelineState(LayerState):
    """The prepared chains and fast paths of one batch, keyed by the `id` of the object that each serves."""

    def __init__(self, batch_size: int = 0) -> None:
        self.chains = Chains(batch_size)  # Those of a dataset that is not sealed.
        self.sealed_chains: dict[int, Prepared] = {}
        self.slot: BatchSlot | None = None  # Only sealed chains may write to it.
        self.draws_only_from_torch = False  # Whether Python's and NumPy's generators need no seeding.
        self.prefixes: dict[int, tuple[CacheablePrefix, list[Examined]]] = {}  # With the steps after them.
        self.folder_sources: dict[int, Callable[[Any], Any]] = {}
        self.repeats: dict[int, Callable[[Any], Any] | None] = {}  # The fast paths for small images.

    @functools.cached_property
    def tokens(self) -> Tokens:
        return Tokens()

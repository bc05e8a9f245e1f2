"""Making some samples of a task, uncollated, exactly as a worker that made the whole batch would."""

import pickle
from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from potluck.context.counters import Counters
from potluck.loader.fetch.fetcher import WHOLE, Fetcher, FetchOptions


class SampleMaker(Fetcher):
    """A fetcher that returns chosen samples of a task in place of a batch."""

    def __init__(self, dataset: Any, batched: bool) -> None:
        # No `collate_fn` of the user's sees these samples, so none keeps the dataset from being sealed.
        recipe = FetchOptions(False, batched, default_collate, drop_last=False, ranks=(1, 0), collates=False)
        super().__init__(dataset, recipe)
        self.start_epoch()

    def make(self, task: bytes, positions: Sequence[int], counters: Counters) -> dict[int, Any]:
        """Return the samples at these positions. `WHOLE` stands for all that would be collated."""
        indices, seeds, _ = pickle.loads(task)
        if positions[0] == WHOLE:
            return {WHOLE: self.fetch(indices, seeds, None, counters)[0]}
        indices = list(indices)
        seeds = seeds._replace(samples=[seeds.samples[position] for position in positions], digested={})
        samples, _ = self.fetch([indices[position] for position in positions], seeds, None, counters)
        return dict(zip(positions, samples, strict=True))

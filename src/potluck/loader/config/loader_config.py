"""A frozen copy of a loader's attributes, which is all that the code below `DataLoader` knows of it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.loader.config.options import is_tuned


class LoaderConfig(NamedTuple):
    """A loader's attributes at one moment. Scripts change them, so each epoch takes a new copy."""

    index_sampler: Any  # The batch sampler, or else the sampler.
    is_stream: bool
    batched: bool
    stated_length: int | None  # What `len(loader)` has found for a stream.
    is_tuned: bool
    num_workers: int
    prefetch_factor: int  # 0 without workers.
    # The rest are the attributes of the same names.
    dataset: Any
    batch_size: int | None
    batch_sampler: Any
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    generator: torch.Generator | None
    persistent_workers: bool
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    pin_memory: bool
    pin_memory_device: str
    # These are as the script has left them. The code that uses one checks it.
    share: object
    on_error: object
    device: object

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "LoaderConfig":
        """Copy the attributes of Potluck's loader or torch's, with no reference to the loader itself."""
        derived = (
            loader._index_sampler,
            isinstance(loader.dataset, IterableDataset),
            loader._auto_collation,
            loader._IterableDataset_len_called,
            is_tuned(loader),
            operator.index(loader.num_workers or 0),  # A float gets torch's error.
            loader.prefetch_factor if loader.num_workers else 0,  # So does None.
        )
        return cls._make([*derived, *[getattr(loader, name, None) for name in cls._fields[len(derived) :]]])

    @property
    def samples_per_batch(self) -> int | None:
        """The batch sampler's size, if it states one. `batch_size` is None beside a user's batch sampler."""
        size = getattr(self.batch_sampler, "batch_size", None)
        return size if type(size) is int else None

"""A frozen copy of a loader's attributes, which is all that the code below `DataLoader` knows of it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.loader.config.options import is_tuned


@dataclass(frozen=True, slots=True)
class LoaderConfig:
    """A loader's attributes at one moment. Scripts change them, so each epoch takes a new copy."""

    dataset: Any
    index_sampler: Any  # The batch sampler, or else the sampler.
    is_stream: bool
    batched: bool
    batch_size: int | None
    batch_sampler: Any
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    generator: torch.Generator | None
    stated_length: int | None  # What `len(loader)` has found for a stream.
    num_workers: int
    is_tuned: bool
    prefetch_factor: int  # 0 without workers.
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
        values: dict[str, Any] = {
            "index_sampler": loader._index_sampler,
            "is_stream": isinstance(loader.dataset, IterableDataset),
            "batched": loader._auto_collation,
            "stated_length": loader._IterableDataset_len_called,
            "is_tuned": is_tuned(loader),
            "num_workers": operator.index(loader.num_workers or 0),  # A float gets torch's error.
            "prefetch_factor": loader.prefetch_factor if loader.num_workers else 0,  # So does None.
        }
        values |= {f.name: getattr(loader, f.name, None) for f in fields(cls) if f.name not in values}
        return cls(**values)

    @property
    def samples_per_batch(self) -> int | None:
        """The batch sampler's size, if it states one. `batch_size` is None beside a user's batch sampler."""
        size = getattr(self.batch_sampler, "batch_size", None)
        return size if type(size) is int else None

"""Copies of a loader with another setting.

They are not built through the constructor, because a subclass's arguments can't be told from its attributes.
"""

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, IterDataPipe

from potluck.loader import DataLoader
from potluck.loader.config.requirements import process_group
from potluck.loader.iterator import BaseIterator
from potluck.stored.tunings import Setting

# What torch refuses without workers, and the value that it wants then.
_NEEDS_WORKERS = {"persistent_workers": False, "timeout": 0, "multiprocessing_context": None}


def check(loader: object) -> None:
    if not isinstance(loader, TorchLoader):
        raise TypeError(f"tune() needs a DataLoader, torch's or Potluck's, but got {type(loader).__name__}.")
    if inner := wrapped_names(loader):
        raise ValueError(f"This {type(loader).__name__} only wraps another loader. Tune its `{inner[0]}`.")
    if isinstance(loader.dataset, IterDataPipe) and process_group():
        raise ValueError(
            "A data pipe's loader talks to the other ranks. Tune it before init_process_group()."
        )


def wrapped_names(loader: TorchLoader[Any]) -> list[str]:
    return [name for name, value in vars(loader).items() if isinstance(value, TorchLoader)]


def is_stream(loader: TorchLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def dropped_arguments(loader: TorchLoader[Any], setting: Setting) -> list[str]:
    return [] if setting.workers else [name for name in _NEEDS_WORKERS if getattr(loader, name)]


def with_setting(loader: TorchLoader[Any], setting: Setting, **attributes: Any) -> Any:
    """Return a copy with the original's dataset, sampler and generator, but not its workers or totals."""
    clone = object.__new__(type(loader))
    vars(clone).update(vars(loader), _iterator=None)
    if isinstance(loader, DataLoader):
        clone._runtime = copy.copy(loader._runtime)
        if type(loader) is DataLoader:
            clone.cluster = None  # A number of workers can't use it.
    if not setting.workers:
        clone.multiprocessing_context = None
        vars(clone).update(persistent_workers=False, timeout=0)
    clone.num_workers, clone.prefetch_factor = setting.workers, setting.prefetch_factor
    vars(clone).update(attributes)
    # Ultralytics' and timm's subclasses keep one iterator for all epochs, which must not be shared.
    for name, value in list(vars(clone).items()):
        if isinstance(value, torch.utils.data.dataloader._BaseDataLoaderIter | BaseIterator):
            vars(clone)[name] = clone._get_iterator()
    return clone

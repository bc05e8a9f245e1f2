"""Guessing which jobs read the same samples. A wrong guess loses some sharing and can't change any data."""

import os
from pathlib import PurePath
from typing import Any

import xxhash
from torch.utils.data import ConcatDataset, IterableDataset, Subset

_PATHS_COMPARED = 8


def dataset_hint(dataset: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(_traits(dataset)).encode())


def _traits(dataset: Any) -> object:
    attributes = getattr(dataset, "__dict__", {})
    if isinstance(dataset, Subset) and "dataset" in attributes:
        return _traits(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and "datasets" in attributes:
        return [_traits(part) for part in dataset.datasets]
    lists = [value for value in attributes.values() if type(value) in (list, tuple) and value]
    if files := max((items for items in lists if _is_file(items[0])), key=len, default=None):
        spread = [files[len(files) * number // _PATHS_COMPARED] for number in range(_PATHS_COMPARED)]
        return len(files), [os.path.realpath(_path(item)) for item in spread if _is_file(item)]
    try:
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    except Exception:  # With a sampler of its own, a dataset needs no working length.
        return None


def _path(item: Any) -> Any:
    """Datasets list either paths or, like `ImageFolder`, pairs of a path and a label."""
    return item[0] if type(item) in (list, tuple) and item else item


def _is_file(item: object) -> bool:
    return isinstance(path := _path(item), str | PurePath) and os.path.isfile(path)

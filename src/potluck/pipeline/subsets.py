"""Looking through a `Subset`, whose `__getitems__` is only a loop, to fetch its samples one by one."""

from typing import Any

from torch.utils.data import Subset


def unwrapped(dataset: Any) -> tuple[list[Any], Any]:
    """The indices of each subset on the way, and the dataset inside."""
    subsets = []
    while _is_plain(dataset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return subsets, dataset


def within(subsets: list[Any], index: Any) -> Any:
    for indices in subsets:
        index = indices[index]
    return index


def _is_plain(dataset: Any) -> bool:
    own = getattr(dataset, "__getitems__", None)
    return isinstance(dataset, Subset) and getattr(own, "__func__", None) is Subset.__getitems__

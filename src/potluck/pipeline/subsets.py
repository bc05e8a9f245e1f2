"""Looking through torch's `Subset` and `ConcatDataset` to the datasets inside."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

_END: Any = object()


def is_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and {"dataset", "indices"} <= vars(dataset).keys()


def is_concatenation(dataset: Any) -> bool:
    return isinstance(dataset, ConcatDataset) and {"datasets", "cumulative_sizes"} <= vars(dataset).keys()


def walk(dataset: Any) -> Iterator[Any]:
    """Yield the dataset and every dataset inside it, each before its parts and the last part first.

    This does not recurse, because adding datasets up in a loop nests them as deeply as there are many.
    """
    pending: list[Iterator[Any]] = [iter([dataset])]
    while pending:
        if (part := next(pending[-1], _END)) is _END:
            pending.pop()
            continue
        yield part
        if is_subset(part):
            pending.append(iter([part.dataset]))
        elif is_concatenation(part):
            pending.append(reversed(part.datasets))  # Not copied: sealing looks at a few for every batch.


def _only_loops(dataset: Any) -> bool:
    own = getattr(dataset, "__getitems__", None)
    return isinstance(dataset, Subset) and getattr(own, "__func__", None) is Subset.__getitems__


def unwrapped(dataset: Any, is_plain: Callable[[Any], bool] = _only_loops) -> tuple[list[Any], Any]:
    """Return the indices of each plain subset around a dataset, outermost first, and that dataset.

    By default a subset is plain if it has torch's own `__getitems__`, which is only a loop over the samples.
    """
    subsets = []
    while is_plain(dataset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return subsets, dataset


def within(subsets: list[Any], index: Any) -> Any:
    """Translate an index of the outermost subset into an index of the dataset inside."""
    for indices in subsets:
        index = indices[index]
    return index

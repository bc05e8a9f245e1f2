"""Recognising datasets that hand their chain's result to the collation unseen."""

import sys
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from potluck.steps.known import identify
from potluck.steps.originals import is_original


def final_chains(dataset: Any) -> list[Any]:
    """The chains whose results no user code can see or keep, so kernels may write them into the batch."""
    chains: list[Any] = []
    return chains if _collect(dataset, chains) else []


def _collect(dataset: Any, chains: list[Any]) -> bool:
    cls = type(dataset)
    folders = sys.modules.get("torchvision.datasets.folder")
    if folders is None or cls not in (Subset, ConcatDataset, folders.ImageFolder, folders.DatasetFolder):
        return False
    if not is_original(cls.__getitem__) or not vars(dataset).keys().isdisjoint(
        ["__getitem__", "__getitems__"]
    ):
        return False
    if hasattr(cls, "__getitems__") and not is_original(cls.__getitems__):
        return False
    if cls is Subset:
        return _collect(dataset.dataset, chains)
    if cls is ConcatDataset:
        return all(_collect(part, chains) for part in dataset.datasets)
    chain, known = dataset.transform, identify(dataset.transform)
    chains.append(chain)
    # User code that ran during a sample could call the same chain, and keep what it returns.
    return bool(
        is_original(dataset.loader)
        and is_original(folders.pil_loader)
        and known
        and known.row is None
        and known.is_plain(chain)
    )

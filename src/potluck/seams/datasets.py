"""Recognising datasets in which no user code runs."""

import sys
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from potluck.steps.chain import Examined, examine, steps_of
from potluck.steps.known import identify
from potluck.steps.originals import is_original

_GETTERS = ("__getitem__", "__getitems__")


def sealed_chains(dataset: Any) -> dict[int, list[Examined]]:
    """The dataset's chains by `id`, if fetching from it runs no code but the libraries' own.

    Then nothing can change a step during a batch, so each is read once. And nothing can keep a sample, so
    kernels may write straight into the batch.
    """
    folders: list[Any] = []
    if not _collect_folders(dataset, folders):
        return {}
    composes = {id(folder.transform): folder.transform for folder in folders}
    chains = {name: list(examine(compose.transforms)) for name, compose in composes.items()}
    refused = any(isinstance(verdict, str) for steps in chains.values() for _, verdict in steps)
    return {} if refused else chains


def _collect_folders(dataset: Any, folders: list[Any]) -> bool:
    cls = type(dataset)
    module = sys.modules.get("torchvision.datasets.folder")
    if module is None or cls not in (Subset, ConcatDataset, module.ImageFolder, module.DatasetFolder):
        return False
    getters = [getattr(cls, name) for name in _GETTERS if hasattr(cls, name)]
    if not all(map(is_original, getters)) or not vars(dataset).keys().isdisjoint(_GETTERS):
        return False
    if cls is Subset:
        return _collect_folders(dataset.dataset, folders)
    if cls is ConcatDataset:
        return all(_collect_folders(part, folders) for part in dataset.datasets)
    folders.append(dataset)
    chain, known = dataset.transform, identify(dataset.transform)
    return bool(
        dataset.target_transform is None
        and is_original(dataset.loader)
        and is_original(module.pil_loader)
        and known
        and known.row is None
        and known.is_plain(chain)
        and steps_of(chain)
    )

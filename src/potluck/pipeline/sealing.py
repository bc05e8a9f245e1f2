"""Recognising sealed datasets: those in which no user code runs, since every step has a shortcut."""

import sys
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from potluck.context.originals import PatchDetector, is_default_collate, is_original
from potluck.pipeline.chains.presets import as_compose
from potluck.pipeline.chains.reading import name_of, steps_of
from potluck.pipeline.chains.readings import Readings
from potluck.pipeline.state import PipelineState
from potluck.pipeline.subsets import walk
from potluck.transforms.shortcuts.known import identify

_GETTERS = ("__getitem__", "__getitems__")
_MOST_PARTS = 64  # Each is looked at for every batch.
_DRAWING_FROM_PYTHON = frozenset({"RandomChoice", "RandomOrder"})
_FOLDERS = "torchvision.datasets.folder"
_IN_MEMORY = {  # torchvision's classes that make an image of a row of `data`, and where they keep the labels.
    **dict.fromkeys(("CIFAR10", "CIFAR100", "USPS"), "targets"),
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST"), "targets"),
    **dict.fromkeys(("SVHN", "STL10"), "labels"),
}
_COLUMNS = (np.ndarray, torch.Tensor, list, type(None))
_FROM_ARRAYS = PatchDetector(Image, ("fromarray", "frombuffer", "frombytes"))


def seal(dataset: Any, collate_fn: object, state: PipelineState) -> bool:
    """Return whether the dataset is sealed, and if so, read its chains into `state`.

    Nothing can change a sealed dataset's steps during a batch, so each is read once. And nothing can keep a
    sample, so kernels may write straight into the batch.
    """
    composes = {
        id(compose): compose for compose in (as_compose(one.transform) for one in _folders_of(dataset))
    }
    if not (composes and is_default_collate(collate_fn)):
        return False
    chains = {name: (compose, Readings(is_sealed=True)) for name, compose in composes.items()}
    found = [reading for compose, readings in chains.values() for reading in readings.read_all([compose])]
    if any(reading.refusal for reading in found):
        return False
    state.is_sealed = True
    state.readings.update(chains)
    state.draws_only_from_torch = _DRAWING_FROM_PYTHON.isdisjoint(name_of(reading.step) for reading in found)
    return True


def _folders_of(dataset: Any) -> list[Any]:
    """Return the datasets inside the subsets and concatenations, or none if any part may run user code."""
    folders = []
    for count, part in enumerate(walk(dataset)):
        if count == _MOST_PARTS or not _is_plain(part):
            return []
        if type(part) not in (Subset, ConcatDataset):
            folders.append(part)
    return folders


def is_folder(dataset: Any) -> bool:
    module = sys.modules.get(_FOLDERS)
    return module is not None and type(dataset) in (module.ImageFolder, module.DatasetFolder)


def _is_plain(dataset: Any) -> bool:
    cls = type(dataset)
    if (module := sys.modules.get(_FOLDERS)) is None:
        return False
    if not (is_folder(dataset) or cls in (Subset, ConcatDataset) or _is_in_memory(dataset)):
        return False
    getters = [getattr(cls, name) for name in _GETTERS if hasattr(cls, name)]
    if not all(map(is_original, getters)) or not vars(dataset).keys().isdisjoint(_GETTERS):
        return False
    if cls in (Subset, ConcatDataset):
        return True
    known = identify(chain := as_compose(dataset.transform))
    return bool(
        dataset.target_transform is None
        and (not is_folder(dataset) or (is_original(dataset.loader) and is_original(module.pil_loader)))
        and known
        and known.rule is None
        and known.is_plain(chain)
        and steps_of(chain)
    )


def _is_in_memory(dataset: Any) -> bool:
    cls = type(dataset)
    labels = _IN_MEMORY.get(cls.__name__)
    if labels is None or not str(cls.__module__).startswith("torchvision.datasets."):
        return False
    columns = [vars(dataset).get(name, ()) for name in ("data", labels)]
    return all(type(column) in _COLUMNS for column in columns) and _FROM_ARRAYS.intact()

"""Recognising datasets in which no user code runs."""

import itertools
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch.utils.data import ConcatDataset, Subset

from potluck.context.originals import PatchDetector, is_default_collate, is_original
from potluck.pipeline.state import PipelineState
from potluck.pipeline.step_keys import DETERMINISTIC, RANDOM, Token
from potluck.pipeline.subsets import walk
from potluck.transforms.engine.chain import examine, steps_of
from potluck.transforms.engine.prepared import Prepared
from potluck.transforms.rules.known import identify

_GETTERS = ("__getitem__", "__getitems__")
_MOST_PARTS = 64  # Each is looked at for every batch.
_TORCH_STEPS = (DETERMINISTIC | RANDOM) - {"RandomApply"}  # That may hold a step that draws from `random`.
_FOLDERS = "torchvision.datasets.folder"
_IN_MEMORY = {  # torchvision's classes that make an image of a row of `data`, and where they keep the labels.
    **dict.fromkeys(("CIFAR10", "CIFAR100", "USPS"), "targets"),
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST"), "targets"),
    **dict.fromkeys(("SVHN", "STL10"), "labels"),
}
_COLUMNS = (np.ndarray, torch.Tensor, list, type(None))
_FROM_ARRAYS = PatchDetector(Image, ("fromarray", "frombuffer", "frombytes"))
_JPEG = PatchDetector(JpegImageFile, ("_open", "load", "load_prepare", "load_read", "load_end"))


def seal(dataset: Any, collate_fn: object, state: PipelineState) -> bool:
    """Set the fetch up for a dataset that runs no user code, if this is one."""
    if not (chains := _sealed_chains(dataset, state)) or not is_default_collate(collate_fn):
        return False
    state.sealed_chains = chains
    names = {type(step).__name__ for chain in chains.values() for step, _ in chain.known}
    state.draws_only_from_torch = names <= _TORCH_STEPS
    return True


def _sealed_chains(dataset: Any, state: PipelineState) -> dict[int, Prepared]:
    """The dataset's chains by `id`, if fetching from it runs no code but the libraries' own.

    Then nothing can change a step during a batch, so each is read once. And nothing can keep a sample, so
    kernels may write straight into the batch.
    """
    folders = _folders_of(dataset)
    composes = {id(folder.transform): folder.transform for folder in folders}
    chains = {name: list(examine(compose.transforms)) for name, compose in composes.items()}
    unfused = [step for steps in chains.values() for step in steps if isinstance(step[1], str)]
    if unfused and not (
        state.tokens.settings_digest and all(type(state.tokens.of(s)) is Token for s in unfused)
    ):
        return {}
    return {name: Prepared(steps) for name, steps in chains.items()}


def opens_jpeg_plainly() -> bool:
    """Whether Pillow would open and convert a JPEG with its own code."""
    functions = (Image.open, Image.Image.convert, Image.Image.copy, *Image.OPEN.get("JPEG", [None]))
    earlier = itertools.takewhile("JPEG".__ne__, Image.ID)  # Those formats are offered the file first.
    others_first = any(
        not getattr(Image.OPEN[name][0], "__module__", "").startswith("PIL.") for name in earlier
    )
    return (
        all(map(is_original, functions)) and _JPEG.intact() and not (others_first or "jpeg" in Image.DECODERS)
    )


def _folders_of(dataset: Any) -> list[Any]:
    """Empty unless all of its parts are plain."""
    folders = []
    for count, part in enumerate(walk(dataset)):
        if count == _MOST_PARTS or not _is_plain(part):
            return []
        if type(part) not in (Subset, ConcatDataset):
            folders.append(part)
    return folders


def _is_plain(dataset: Any) -> bool:
    cls = type(dataset)
    if (module := sys.modules.get(_FOLDERS)) is None:
        return False
    is_folder = cls in (module.ImageFolder, module.DatasetFolder)
    if not (is_folder or cls in (Subset, ConcatDataset) or _is_in_memory(dataset)):
        return False
    getters = [getattr(cls, name) for name in _GETTERS if hasattr(cls, name)]
    if not all(map(is_original, getters)) or not vars(dataset).keys().isdisjoint(_GETTERS):
        return False
    if cls in (Subset, ConcatDataset):
        return True
    chain, known = dataset.transform, identify(dataset.transform)
    return bool(
        dataset.target_transform is None
        and (not is_folder or (is_original(dataset.loader) and is_original(module.pil_loader)))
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

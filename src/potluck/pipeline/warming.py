"""Checking the kernels and decoders once in the loader's process, so that workers inherit the results."""

from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from potluck.decode.jpeg import choice
from potluck.pipeline.chains.presets import as_compose
from potluck.pipeline.chains.readings import Readings
from potluck.pipeline.subsets import walk
from potluck.transforms import kernels, lookup_table
from potluck.transforms.shortcuts.known import identify


def warm_up(dataset: Any) -> None:
    """Check the dataset's chains, without running user code. Each worker checks any that this misses."""
    kernels.unavailable()
    for chain in filter(identify, map(as_compose, _attributes(dataset))):
        pointwise = [reading for reading in Readings().read_all([chain]) if reading.parameters]
        if pointwise and pointwise[0].makes_tensor:
            steps, parameters = zip(
                *((reading.step, reading.parameters) for reading in pointwise), strict=True
            )
            lookup_table.table_for("RGB", steps, parameters)
        Image.preinit()
        choice.check_decoders()


def _attributes(dataset: Any) -> list[Any]:
    """Return the attributes of the dataset, or of its last part if it has several."""
    dataset = next((part for part in walk(dataset) if type(part) not in (Subset, ConcatDataset)), None)
    try:
        return list(object.__getattribute__(dataset, "__dict__").values())
    except AttributeError:
        return []

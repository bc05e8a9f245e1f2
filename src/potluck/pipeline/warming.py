"""Checking the kernels and decoders once in the loader's process, so that workers inherit the results."""

from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from potluck.context.counters import Counters
from potluck.decode.jpeg import choice
from potluck.pipeline.step_keys import Tokens
from potluck.pipeline.subsets import walk
from potluck.transforms import kernels
from potluck.transforms.engine.chain import examine
from potluck.transforms.engine.compiled_chain import CompiledChain
from potluck.transforms.rules.known import identify


def warm_up(dataset: Any) -> None:
    """Check the dataset's chains, without running user code. Each worker checks any that this misses."""
    kernels.unavailable()
    if steps := [value for value in _attributes(dataset) if identify(value)]:
        for step in steps:  # Compiling a chain builds its lookup table.
            CompiledChain(list(examine([step])), "RGB", lambda _: None, Counters())
        Tokens()
        Image.preinit()
        choice.check_decoders()


def _attributes(dataset: Any) -> list[Any]:
    """Return the attributes of the dataset, or of its last part if it has several."""
    dataset = next((part for part in walk(dataset) if type(part) not in (Subset, ConcatDataset)), None)
    try:
        return list(object.__getattribute__(dataset, "__dict__").values())
    except AttributeError:
        return []

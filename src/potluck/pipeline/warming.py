"""Making the checks before a kernel's first use once, in the loader's process, for workers to inherit."""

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
    """Runs none of the user's code. A chain that is not found here is checked by each worker."""
    kernels.unavailable()
    if steps := [value for value in _attributes(dataset) if identify(value)]:
        for step in steps:
            CompiledChain(
                list(examine([step])), "RGB", lambda _: None, Counters()
            )  # It learns the chain's table.
        Tokens()
        Image.preinit()
        choice.check_decoders()


def _attributes(dataset: Any) -> list[Any]:
    """Of its last part, if it has several."""
    dataset = next((part for part in walk(dataset) if type(part) not in (Subset, ConcatDataset)), None)
    try:
        return list(object.__getattribute__(dataset, "__dict__").values())
    except AttributeError:
        return []

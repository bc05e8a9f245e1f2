"""Making the checks before a kernel's first use once, in the loader's process, for workers to inherit."""

from collections import deque
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from potluck.seams import jpeg
from potluck.steps import kernels
from potluck.steps.chain import examine
from potluck.steps.known import identify
from potluck.steps.tokens import Tokens

_MOST_PARTS = 8


def warm_up(dataset: Any) -> None:
    """Runs none of the user's code. A chain that is not found here is checked by each worker."""
    kernels.unavailable()
    if steps := [value for value in _attributes(dataset) if identify(value)]:
        deque(examine(steps), maxlen=0)
        Tokens()
        Image.preinit()
        jpeg.check_decoders()


def _attributes(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return _attributes(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [value for part in dataset.datasets[:_MOST_PARTS] for value in _attributes(part)]
    try:
        return list(object.__getattribute__(dataset, "__dict__").values())
    except AttributeError:
        return []

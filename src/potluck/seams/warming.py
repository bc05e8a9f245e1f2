"""Making the checks before a kernel's first use once, in the loader's process, for workers to inherit."""

from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from potluck.seams import jpeg
from potluck.steps import kernels
from potluck.steps.chain import examine
from potluck.steps.known import identify
from potluck.steps.tail import Tail
from potluck.steps.tally import Tally
from potluck.steps.tokens import Tokens


def warm_up(dataset: Any) -> None:
    """Runs none of the user's code. A chain that is not found here is checked by each worker."""
    kernels.unavailable()
    if steps := [value for value in _attributes(dataset) if identify(value)]:
        for step in steps:
            Tail(list(examine([step])), "RGB", lambda _: None, Tally())  # It learns the chain's table.
        Tokens()
        Image.preinit()
        jpeg.check_decoders()


def _attributes(dataset: Any) -> list[Any]:
    """Of its last part, if it has several."""
    while type(dataset) in (Subset, ConcatDataset):
        dataset = dataset.dataset if type(dataset) is Subset else dataset.datasets[-1]
    try:
        return list(object.__getattribute__(dataset, "__dict__").values())
    except AttributeError:
        return []

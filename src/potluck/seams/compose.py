"""The patches of torchvision's two `Compose` classes."""

import functools
from typing import Any

from potluck.seams.fetch import current
from potluck.seams.pillow import packed_pixels
from potluck.steps.chain import run_chain
from potluck.steps.originals import is_original


def install(cls: type, method: str) -> None:
    original = getattr(cls, method)
    if not is_original(original):
        return

    @functools.wraps(original)
    def patched(self: Any, *inputs: Any, **named: Any) -> Any:
        if (fetch := current.fetch) is None:
            return original(self, *inputs, **named)
        if len(inputs) != 1 or named or not self.transforms:
            fetch.tally.leave("Compose", "only chains with a single input have kernels")
            return original(self, *inputs, **named)
        outlet = fetch.outlet if any(self is chain for chain in fetch.final_chains) else None
        return run_chain(self.transforms, inputs[0], packed_pixels, fetch.tally, outlet)

    setattr(cls, method, patched)

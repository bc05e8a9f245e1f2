"""The patches of torchvision's two `Compose` classes."""

import functools
from typing import Any

from potluck.seams.fetch import current
from potluck.seams.pillow import packed_pixels
from potluck.steps.chain import NOT_A_LIST, examine, run_chain, steps_of
from potluck.steps.originals import is_original


def install(cls: type, method: str) -> bool:
    original = getattr(cls, method)
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, *inputs: Any, **named: Any) -> Any:
        if (fetch := current.fetch) is None:
            return original(self, *inputs, **named)
        if len(inputs) != 1 or named:
            fetch.tally.leave("Compose", "only chains with a single input have kernels")
            return original(self, *inputs, **named)
        if steps := fetch.sealed_chains.get(id(self)):
            return run_chain(steps, inputs[0], packed_pixels, fetch.tally, fetch.outlet)
        if (listed := steps_of(self)) is None:
            fetch.tally.leave("Compose", NOT_A_LIST)
            return original(self, *inputs)
        return run_chain(examine(listed), inputs[0], packed_pixels, fetch.tally, None)

    setattr(cls, method, patched)
    return True

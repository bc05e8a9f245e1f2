"""Checking a known step against the installed library, before its first use."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision.transforms import functional

from potluck.steps.known import Row
from potluck.steps.pending import Pending, Reading, read
from potluck.steps.tally import Tally

_DRAWS = {"rand", "randint", "randperm", "uniform_", "random_"}


class _PrivateDraws(TorchFunctionMode):
    """Sends this thread's draws to a generator of its own, so that the job's generator doesn't move."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": self.generator}
        return func(*args, **(kwargs or {}))


def matches_library(step: Any, row: Row) -> bool:
    """Whether the row's examples give the library's pixels, type and strides, and make the same draws."""
    noise = np.random.RandomState(0).randint(256, size=(29, 37, 3), dtype=np.uint8)
    # A step without parameters is its own example. Building v2's ToTensor would warn a second time.
    examples = (type(step)(**arguments) if arguments else step for arguments in row.examples)
    try:
        return all(_agree(example, row, Image.fromarray(noise)) for example in examples)
    except Exception:  # Another version may fail on an example in any way. That is no fault of the job's.
        return False


def _agree(step: Any, row: Row, image: Image.Image) -> bool:
    image.info["note"] = "Some steps keep this."
    pending, start = Pending(image, lambda source: memoryview(source.tobytes()), Tally()), image
    if not (row.move or row.makes_tensor):
        pending.add(functional.to_tensor, Reading(None, "to_tensor", makes_tensor=True))
        start = functional.to_tensor(image)
    with _PrivateDraws() as theirs:
        expected = step(start)
    with _PrivateDraws() as ours:
        reading = read(step, row)
        refusal = reading if isinstance(reading, str) else pending.add(step, reading)
    same_draws = torch.equal(ours.generator.get_state(), theirs.generator.get_state())
    return refusal is None and same_draws and _describe(pending.finish()) == _describe(expected)


def _describe(value: Any) -> tuple[object, ...]:
    if isinstance(value, Image.Image):
        return (type(value), value.mode, value.size, value.info, value.tobytes())
    return (type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes())

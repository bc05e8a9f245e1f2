"""torchvision's random draws, made from the same generator in the same order, with far fewer tensors.

Every draw is still made by torch's own kernels. Each step is checked against torchvision before first use.
"""

import functools
import math
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from potluck.transforms.kernels import Box

_ATTEMPTS = 10
_EXP_ERROR = 2e-6  # A generous bound on the error of torch's `exp`, which runs only where that matters.
_NARROW = 1 << 24  # For a range below this, torch takes the remainder of one 32-bit number.


class _Scratch(threading.local):
    """Tiny tensors to draw into, and views that read them without a call to torch."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.zeros(1, dtype=torch.float32, device="cpu")
            self.whole = torch.zeros(1, dtype=torch.int64, device="cpu")
            self.pair = torch.zeros(2, dtype=torch.int64, device="cpu")
        self.reals, self.wholes = self.real.numpy().data, self.whole.numpy().data
        self.pairs = self.pair.numpy().data


_scratch = _Scratch()


@functools.lru_cache(maxsize=64)
def as_float32(number: float) -> float:
    """Round a number as torch does before it compares the number with a float32 tensor."""
    return float(struct.unpack("f", struct.pack("f", number))[0])


@functools.lru_cache(maxsize=64)
def logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], dtype=torch.float32).log().tolist()


def happens(probability: float) -> bool:
    """Draw `torch.rand(1) < probability`. The two other forms below differ from it on rare draws."""
    scratch = _scratch
    scratch.real.uniform_()
    return bool(scratch.reals[0] < as_float32(probability))


def happens_at_most(probability: float) -> bool:
    """Draw `torch.rand(1) <= probability`."""
    return between(0.0, 1.0) <= as_float32(probability)


def happens_by_item(probability: float) -> bool:
    """Draw `torch.rand(1).item() < probability`."""
    return between(0.0, 1.0) < probability


def python_random(step: Any) -> Any:
    """Return Python's `random` as the step's own code sees it. The check of a step swaps in another."""
    return type(step).__call__.__globals__["random"]


def between(low: float, high: float) -> float:
    scratch = _scratch
    scratch.real.uniform_(low, high)
    return scratch.reals[0]


def up_to(most: int) -> int:
    scratch = _scratch
    scratch.whole.random_(0, most + 1)
    return scratch.wholes[0]


def two_up_to(first: int, second: int) -> tuple[int, int]:
    """Make two draws of `up_to` in one call. A remainder by a multiple of n keeps the remainder by n."""
    if (both := (first + 1) * (second + 1)) >= _NARROW:
        return up_to(first), up_to(second)
    scratch = _scratch
    scratch.pair.random_(0, both)
    return scratch.pairs[0] % (first + 1), scratch.pairs[1] % (second + 1)


def _sides(area: float, ratio: float) -> tuple[int, int]:
    return round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))


def resized_crop_box(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float], log_ratio: Sequence[float]
) -> Box:
    """Draw a box with a random area and aspect ratio; failing that, take the centre at an allowed ratio."""
    cell, drawn = _scratch.real, _scratch.reals
    for _ in range(_ATTEMPTS):
        cell.uniform_(scale[0], scale[1])
        area = height * width * drawn[0]
        cell.uniform_(log_ratio[0], log_ratio[1])
        aspect = math.exp(drawn[0])
        if area * aspect > (width + 1) ** 2 * 1.001 or area > aspect * (height + 1) ** 2 * 1.001:
            continue  # It is too large, however it is rounded.
        across, down = _sides(area, aspect * (1 - _EXP_ERROR))
        if (across, down) != _sides(area, aspect * (1 + _EXP_ERROR)):
            cell.exp_()
            across, down = _sides(area, drawn[0])
        if 0 < across <= width and 0 < down <= height:
            return *two_up_to(height - down, width - across), down, across
    down = round(width / min(ratio)) if width / height < min(ratio) else height
    across = round(height * max(ratio)) if width / height > max(ratio) else width
    return (height - down) // 2, (width - across) // 2, down, across

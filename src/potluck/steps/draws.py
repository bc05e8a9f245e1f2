"""torchvision's random draws, made from the same generator in the same order, with far fewer tensors.

Every number still comes from torch's own kernels. Each step is checked against torchvision before first use.
"""

import functools
import math
import threading
from collections.abc import Sequence

import torch

from potluck.steps.kernels import Box

_ATTEMPTS = 10


class _Cells(threading.local):
    """One-element tensors to draw into, and views that read them without a call to torch."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.zeros(1, dtype=torch.float32, device="cpu")
            self.whole = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.reals, self.wholes = self.real.numpy().data, self.whole.numpy().data


_cells = _Cells()


@functools.lru_cache(maxsize=64)
def _as_float32(number: float) -> float:
    return torch.tensor(number, dtype=torch.float32).item()


@functools.lru_cache(maxsize=64)
def logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], dtype=torch.float32).log().tolist()


def happens(probability: float) -> bool:
    cells = _cells
    cells.real.uniform_()
    return bool(cells.reals[0] < _as_float32(probability))


def between(low: float, high: float) -> float:
    cells = _cells
    cells.real.uniform_(low, high)
    return cells.reals[0]


def up_to(most: int) -> int:
    cells = _cells
    cells.whole.random_(0, most + 1)
    return cells.wholes[0]


def resized_crop_box(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float], log_ratio: Sequence[float]
) -> Box:
    """A random share of the area at a random aspect ratio; failing that, the centre at an allowed ratio."""
    cell, drawn = _cells.real, _cells.reals
    for _ in range(_ATTEMPTS):
        cell.uniform_(scale[0], scale[1])
        area = height * width * drawn[0]
        cell.uniform_(log_ratio[0], log_ratio[1]).exp_()
        across, down = round(math.sqrt(area * drawn[0])), round(math.sqrt(area / drawn[0]))
        if 0 < across <= width and 0 < down <= height:
            return up_to(height - down), up_to(width - across), down, across
    down = round(width / min(ratio)) if width / height < min(ratio) else height
    across = round(height * max(ratio)) if width / height > max(ratio) else width
    return (height - down) // 2, (width - across) // 2, down, across

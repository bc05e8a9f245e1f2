"""`RandomErasing` of a tensor that a kernel has just written.

Nothing else refers to such a tensor, so the library's own step erases it in place, even where it lies in the
batch. That saves two copies of it, and imitates nothing.
"""

from collections.abc import Callable
from typing import Any

import torch

from potluck.context.originals import Bypassed
from potluck.transforms.shortcuts.options import are_numbers, is_probability

Erasure = Callable[[torch.Tensor], torch.Tensor]

_CALLED = Bypassed(
    {
        ("torchvision.transforms.functional", None): ("erase",),
        ("torchvision.transforms._functional_tensor", None): ("erase",),
        ("torchvision.transforms.v2.functional", None): ("erase",),
    }
)


def random_erasing(step: Any) -> Erasure | str:
    if not _CALLED.intact():
        return "torchvision's erase has been patched"
    plain_value = type(step.value) in (int, float, str, type(None)) or are_numbers(step.value)
    plain_ranges = are_numbers(step.scale) and are_numbers(step.ratio)
    if not (plain_value and plain_ranges and is_probability(step.p)):
        return "its parameters are not plain numbers"
    in_place = object.__new__(type(step))
    vars(in_place).update(vars(step), inplace=True)
    erase: Erasure = in_place.forward
    return erase

"""A fast path for the usual recipe on small images of one size: a border, a random crop, flips, a tensor.

All but the draws is worked out once, because for such images the rest of a view's work outweighs the kernel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from potluck.transforms.rules import draws, geometry
from potluck.transforms.rules.known import identify
from potluck.transforms.rules.options import is_v2
from potluck.transforms.views.lookup_table import BatchSlot, LookupTable
from potluck.transforms.views.padding import Border, Fill, padded, read_border, read_fill, read_padding
from potluck.transforms.views.view import CHANNELS, View

_NO_BORDER = (0, 0, 0, 0)
_MOST_PIXELS = 128 * 128  # With the border.


class SmallImagePlan:
    """The padded canvas and the draws of such a recipe. The canvas is reused, so this is for one thread."""

    def __init__(self, mode: str, size: tuple[int, int], table: LookupTable) -> None:
        self._mode, self._table = mode, table
        self._shape = (size[1], size[0], CHANNELS[mode])
        self._height, self._width = size[1], size[0]  # Of the result.
        self._border: Border = _NO_BORDER
        self._fill: Fill = (0,)
        self._slack = (0, 0)  # How far the crop can lie down and across.
        self._draws: list[tuple[float | None, bool]] = []  # A flip's chance and axis; or None for the crop.

    @staticmethod
    def of(
        steps: Sequence[Any], mode: str, size: tuple[int, int], table: LookupTable
    ) -> "SmallImagePlan | None":
        """Return a plan for these steps, which are all operations on a view, or None for another recipe."""
        plan = SmallImagePlan(mode, size, table)
        suits = all(map(plan._add, steps)) and min(plan._height, plan._width) > 1
        return plan if suits and plan._lay_out() else None

    def run(self, pixels: memoryview, slot: BatchSlot | None) -> torch.Tensor:
        top = left = 0
        flip_x = flip_y = False
        for chance, horizontally in self._draws:
            if chance is None:
                top, left = draws.two_up_to(*self._slack)
                top, left = self._slack[0] - top if flip_y else top, self._slack[1] - left if flip_x else left
            elif draws.happens(chance):
                flip_x, flip_y = flip_x ^ horizontally, flip_y ^ (not horizontally)
        if isinstance(self._fill, str):
            self._canvas[:] = padded(pixels, self._shape, self._border, self._fill)
        else:
            self._inside[...] = np.ndarray(self._shape, np.uint8, pixels)
        self._view.set_crop(top, left, flip_x, flip_y)
        return self._table.apply(self._view, slot)

    def _add(self, step: Any) -> bool:
        known, v2 = identify(step), is_v2(step)
        op = known and known.rule and known.rule.op
        if op is geometry.horizontal_flip or op is geometry.vertical_flip:
            self._draws.append((step.p, op is geometry.horizontal_flip))
            return True
        if op is geometry.pad:
            return self._pad(read_border(step.padding, parsed=False), read_fill(step, v2))
        if op is not geometry.random_crop or any(self._slack) or not (padding := read_padding(step, v2)):
            return False
        border = padding.border_for((self._height, self._width), *step.size)
        if border and not self._pad(border, padding.fill):
            return False
        self._slack = (self._height - step.size[0], self._width - step.size[1])
        self._height, self._width = step.size
        self._draws.append((None, False))
        return min(self._slack) > 0

    def _pad(self, border: Border | None, fill: Fill | None) -> bool:
        """Add the border if it can be applied first. After a flip, only a symmetric border can."""
        if border is None or fill is None or self._border != _NO_BORDER or any(self._slack):
            return False
        left, top, right, bottom = self._border = border
        self._fill = fill
        self._height, self._width = top + self._height + bottom, left + self._width + right
        suits = isinstance(fill, str) or len(fill) <= self._shape[2]
        return suits and (not self._draws or (left, top) == (right, bottom))

    def _lay_out(self) -> bool:
        height, width = self._height + self._slack[0], self._width + self._slack[1]
        if height * width > min(_MOST_PIXELS, Image.MAX_IMAGE_PIXELS or _MOST_PIXELS):
            return False
        (rows, columns, channels), (left, top, _, _) = self._shape, self._border
        blank = memoryview(bytes(rows * columns * channels))
        self._canvas = padded(blank, self._shape, self._border, self._fill)
        whole = np.ndarray((height, width, channels), np.uint8, self._canvas)
        self._inside = whole[top : top + rows, left : left + columns]
        self._view = View.over(self._mode, (width, height), self._canvas, lambda _: None)
        self._view.crop(0, 0, self._height, self._width)
        return True

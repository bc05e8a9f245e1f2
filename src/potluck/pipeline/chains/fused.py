"""The usual recipe as one call of a kernel: a border, crops, a resize and flips, and then a tensor.

The steps' shortcuts act on a `Fusion` instead of a view, so nothing is recorded. That saves a third of the
time for a pooled photo, and half for a small image. It is for runs that are neither timed nor shared.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from potluck.pipeline.chains.reading import Reading
from potluck.pipeline.fusion import Fusion
from potluck.transforms import lookup_table
from potluck.transforms.kernels import Box
from potluck.transforms.operations.calls import MOST_PIXELS
from potluck.transforms.operations.packing import PLAIN_MODES
from potluck.transforms.operations.table import PLACE
from potluck.transforms.shortcuts.padding import Border, Fill
from potluck.transforms.shortcuts.view import TALLEST, padding_operation

_Read = Callable[[Box | None], memoryview]
_Target = tuple[torch.Tensor, memoryview, bool]


class _PaddedFusion(Fusion):
    """A fusion that may start with a border. It has all the methods of a view that geometric steps call."""

    padding: tuple[Any, ...] = ()  # The operation and its arguments.

    def load(self) -> None:
        """The image has been loaded."""

    def pad(self, border: Border, fill: Fill) -> None:
        """The border is added first, so it is mirrored if flips have come before it."""
        if self.padding or self.box or (self.height, self.width) != self._size:
            self.fits = False
        left, top, right, bottom = border
        size = self.width, self.height = left + self.width + right, top + self.height + bottom
        if self._flip_x:
            left, right = right, left
        if self._flip_y:
            top, bottom = bottom, top
        self.padding = padding_operation((left, top, right, bottom), fill, size, self.channels)
        self._shape, self._size = (size[1], size[0], self.channels), size[::-1]

    def write(self, read: _Read, size: tuple[int, int], target: _Target, table: memoryview | None) -> None:
        if padding := self.padding:
            pixels = padding[0].kernel(read(None), (size[1], size[0], self.channels), *padding[1:])
        else:
            pixels = read(self.region())
        self.render(pixels, target[1], target[2], table)

    def is_ordinary(self) -> bool:
        """Whether Pillow would neither warn of a size nor resize in two calls, and strides are as usual."""
        most, box = Image.MAX_IMAGE_PIXELS or MOST_PIXELS, self.box
        is_small = self._shape[0] * self._shape[1] <= most >= self._size[0] * self._size[1]
        return is_small and self.height > 1 < self.width and not (box and box[2] > TALLEST * box[3])


class FusedChain:
    """The shortcuts of such a recipe, and its lookup tables."""

    _sure_to_fit: object = None  # A mode and size. Without a resize, no draw decides whether they fit.

    def __init__(self, moves: list[Reading], pointwise: list[Reading], erasures: list[Reading]) -> None:
        self._ops: list[Any] = [reading.op for reading in moves]
        self._erasures: list[Any] = [reading.erase for reading in erasures]
        steps, parameters = [one.step for one in pointwise], tuple(one.parameters for one in pointwise)
        self._tables = {mode: lookup_table.table_for(mode, steps, parameters) for mode in PLAIN_MODES}

    @staticmethod
    def of(readings: Sequence[Reading]) -> "FusedChain | None":
        """Return None if the steps are another recipe."""
        moves = list(itertools.takewhile(lambda one: one.is_geometric, readings))
        pointwise = list(itertools.takewhile(lambda one: one.parameters, readings[len(moves) :]))
        erasures = list(readings[len(moves) + len(pointwise) :])
        makers = [number for number, reading in enumerate(pointwise) if reading.makes_tensor]
        is_usual = makers == [0] and all(reading.erase for reading in erasures)
        return FusedChain(moves, pointwise, erasures) if is_usual and PLACE.matches_pillow else None

    def run(
        self,
        mode: str,
        size: tuple[int, int],
        read: _Read,
        slot: lookup_table.BatchSlot | None,
        put_off: Callable[[Callable[[], None]], None] | None = None,
    ) -> torch.Tensor | None:
        """Return the steps' result for an image whose pixels `read` gives; or None, having drawn nothing.

        With `put_off`, the result may still be empty, and that function gets the call that fills it.
        """
        if (table := self._tables.get(mode)) is None:
            return None
        fusion = _PaddedFusion(mode, size)
        state = None if (mode, size) == self._sure_to_fit else torch.default_generator.get_state()
        for op in self._ops:
            if op(fusion):
                fusion.fits = False
        if state is not None:
            if not (fusion.fits and fusion.is_ordinary()):
                torch.default_generator.set_state(state)
                self._tables = {}  # The next image would probably fare no better.
                return None
            self._sure_to_fit = None if fusion.box else (mode, size)
        target = table.target((fusion.channels, fusion.height, fusion.width), slot)
        if put_off is None or self._erasures:
            fusion.write(read, size, target, table.values)
        else:
            put_off(functools.partial(fusion.write, read, size, target, table.values))
        tensor = target[0]
        for erase in self._erasures:
            tensor = erase(tensor)
        return tensor

"""Known steps that have been accepted for an image and not yet carried out."""

import dataclasses
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch

from potluck.context.counters import Counters
from potluck.machine.linux import bytes_at
from potluck.transforms.rules.erasing import Erasure
from potluck.transforms.rules.geometry import Move
from potluck.transforms.rules.table import StepRule
from potluck.transforms.views import lookup_table, tensor_ops
from potluck.transforms.views.tensor_ops import TensorOps
from potluck.transforms.views.view import View, Wrapper

ON_A_TENSOR = "its input is not a Pillow image"


class StepSpec(NamedTuple):
    """A known step with its parameters read."""

    move: Move | None
    parameters: Hashable = None
    makes_tensor: bool = False
    erase: Erasure | None = None
    sketched: bool = False  # Whether the move also serves for a tensor of bytes.
    may_refuse: bool = False  # Such a tensor.


def read(step: Any, row: StepRule, on_tensors: bool = False) -> StepSpec | str:
    """Or the reason why the kernels can't stand in for the step."""
    if row.move:
        move = row.move(step)
        if isinstance(move, str):
            return move
        return StepSpec(move, sketched=on_tensors and tensor_ops.suits(step), may_refuse=row.may_refuse)
    if row.erase:
        erase = row.erase(step)
        return erase if isinstance(erase, str) else StepSpec(None, erase=erase)
    if (parameters := row.parameters(step)) is None:
        return "its parameters are not plain numbers"
    return StepSpec(None, (row.name, type(step).__module__, parameters), row.makes_tensor)


class Pending:
    """Moves of an image; steps that make a tensor and change its levels, or sketch on it; and erasures."""

    _sketch: TensorOps | None = None
    _sketch_at = 0  # How many of the levels come before it.
    _tensor: torch.Tensor | None = None  # The input, if it is one. The view shows its memory.
    _erasures: tuple[tuple[Any, Erasure], ...] = ()  # They draw when they are run.

    def __init__(self, view: View, counters: Counters, counted: bool = False) -> None:
        """`counted` is whether the view's owner counts the kernel's run."""
        self._view, self._counted = view, counted
        self._counters = counters
        self._levels: list[Any] = []
        self._parameters: list[Hashable] = []

    @staticmethod
    def of_tensor(tensor: torch.Tensor, counters: Counters) -> "Pending":
        """For one that `sketch.holds_pixels`."""
        pixels, maker = bytes_at(tensor.data_ptr(), tensor.nbytes), tensor_ops.maker_of(tensor)
        pending = Pending(
            View.over("RGB", (tensor.shape[2], tensor.shape[1]), pixels, lambda _: None), counters
        )
        pending.add(maker, StepSpec(None, maker.__name__, makes_tensor=True))
        pending._tensor, pending._sketch_at = tensor, 1
        return pending

    def add(self, step: Any, reading: StepSpec) -> str | None:
        """Take the step on, making its random draws now; or say why not, having done nothing."""
        move, parameters, makes_tensor, erase, sketched, _ = reading
        if self._erasures and erase is None:
            return "it follows an erasure"
        if (move is not None or makes_tensor) == bool(self._levels):
            if move and sketched:
                return self._add_to_sketch(move)
            return ON_A_TENSOR if self._levels else "its input is not a tensor"
        if move is not None:
            return move(self._view)
        if erase is not None:
            self._erasures += ((step, erase),)
            return None
        self._levels.append(step)
        self._parameters.append(parameters)
        return None

    def lets_draws_pass(self) -> bool:
        """Whether a later step may draw now, as finishing will neither draw nor raise. It loads the file."""
        if not self._levels:
            return True
        if self._erasures or self._table() is None or (self._sketch and not self._sketch.fits):
            return False
        self._view.touch()
        return True

    def _add_to_sketch(self, move: Move) -> str | None:
        view = self._view
        if view.channels != 3 or (table := self._table()) is None or table.dtype is not torch.uint8:
            return "on a tensor, only bytes of three channels have a kernel"
        if self._sketch and self._ends_with_level():
            return "it follows a conversion between two moves"
        if not self.lets_draws_pass():
            return "it follows a move that has no kernel at this size"
        if self._sketch is None:
            self._sketch = TensorOps(view.height, view.width, table.layout)
            self._sketch_at = len(self._levels)
        try:
            return move(cast(View, self._sketch))
        except tensor_ops.NeedsPadding:
            return "on a tensor, padding has no kernel"

    def _ends_with_level(self) -> bool:
        return len(self._levels) > self._sketch_at

    @property
    def size(self) -> int:
        """Of the result so far, taking a tensor for one of floats unless its pixels have just been moved."""
        canvas = self._sketch or self._view
        return canvas.height * canvas.width * canvas.channels * (4 if self._ends_with_level() else 1)

    def finish(self, slot: lookup_table.BatchSlot | None = None, wrap: Wrapper | None = None) -> Any:
        result = self._to_tensor(slot) if self._levels else self._view.to_image(wrap)
        self._counters.fused += self._view.kernel_ran and not self._counted
        for refusal in self._view.refusals:
            self._counters.leave(*refusal)
        return result

    def _table(self) -> lookup_table.LookupTable | None:
        view = self._view
        # The library's strides for a side of one pixel follow no pattern that is worth imitating.
        if min(view.height, view.width) <= 1:
            return None
        return lookup_table.table_for(view.mode, self._levels, tuple(self._parameters))

    def _to_tensor(self, slot: lookup_table.BatchSlot | None) -> Any:
        table, drawn = self._table(), self._sketch
        if table is None or (drawn and not (drawn.fits and (drawn.is_copy or table.values))):
            return self._by_library()
        if drawn:
            drawn.draw_on(self._view)
            table = table if table.layout == drawn.layout else dataclasses.replace(table, layout=drawn.layout)
        tensor = table.apply(self._view, slot)
        for _, erase in self._erasures:
            tensor = erase(tensor)
        return tensor

    def _by_library(self) -> Any:
        value = self._view.to_image() if self._tensor is None else self._tensor
        before = self._levels[self._tensor is not None : self._sketch_at]
        moves, after = self._sketch.calls if self._sketch else (), self._levels[self._sketch_at :]
        for step in (*before, *moves, *after, *(step for step, _ in self._erasures)):
            name = "moving a tensor's pixels" if type(step) is FunctionType else type(step).__name__
            self._counters.leave(name, "no kernel gives this type or shape")
            value = step(value)
        return value

"""Consecutive shortcuts that have made their draws for one image, and whose result has yet to be made."""

import dataclasses
from collections.abc import Hashable
from types import FunctionType
from typing import Any, cast

import torch

from potluck.context.counters import Counters
from potluck.context.plain_tensors import memory_of
from potluck.pipeline.chains.reading import Reading
from potluck.transforms import lookup_table
from potluck.transforms.operations.recording import Recording
from potluck.transforms.shortcuts import tensor_ops
from potluck.transforms.shortcuts.geometry import ViewOp
from potluck.transforms.shortcuts.tensor_ops import TensorOps
from potluck.transforms.shortcuts.view import Images, View, blank_image

ON_A_TENSOR = "its input is not a Pillow image"


def reading_of_maker(function: Any) -> Reading:
    """Return the reading of a function that turns an image into a tensor."""
    return Reading(function, parameters=function.__name__, makes_tensor=True)


class Pending:
    """The steps that end in one result, in order: operations on a view, the tensor's steps, erasures."""

    _pointwise: tuple[Any, ...] = ()  # The step that makes the tensor, and those that change each value.
    _parameters: tuple[Hashable, ...] = ()
    _tensor_ops: TensorOps | None = None  # Operations on a uint8 tensor, among the pointwise steps.
    _tensor_ops_at = 0  # How many of the pointwise steps come before the tensor operations.
    _tensor: torch.Tensor | None = None  # The input, if it is one. The view shows its memory.
    _erasures: tuple[Reading, ...] = ()  # They draw when they are run.

    def __init__(self, view: View, counters: Counters) -> None:
        self._view, self._counters = view, counters

    @staticmethod
    def of_tensor(tensor: torch.Tensor, images: Images, counters: Counters) -> "Pending":
        """Start from a tensor that passes `tensor_ops.is_packed_rgb`, as if it had been made of an image."""
        view = View(blank_image("RGB", size := (tensor.shape[2], tensor.shape[1])), images)
        view.recording = Recording.of_pixels("RGB", size, memory_of(tensor))
        pending = Pending(view, counters)
        pending.add(reading_of_maker(tensor_ops.maker_of(tensor)))
        pending._tensor, pending._tensor_ops_at = tensor, 1
        return pending

    def add(self, reading: Reading) -> str | None:
        """Queue the step and make its random draws now; or return why not, having done nothing."""
        op = reading.op
        if not self._pointwise:
            if op is not None:
                return op(self._view)
            if not reading.makes_tensor:
                return "its input is not a tensor"
        elif reading.erase is not None:
            self._erasures += (reading,)
            return None
        elif self._erasures:
            return "it follows an erasure"
        elif op is not None or reading.makes_tensor:
            return self._add_tensor_op(op) if op and reading.on_tensors else ON_A_TENSOR
        self._pointwise += (reading.step,)
        self._parameters += (reading.parameters,)
        return None

    def allows_later_draws(self) -> bool:
        """Whether a later step may draw now, as `finish` will neither draw nor raise. Loads the file."""
        if not self._pointwise:
            return True
        if self._erasures or self._table() is None or (self._tensor_ops and not self._tensor_ops.fits):
            return False
        self._view.load()
        return True

    def _add_tensor_op(self, op: ViewOp) -> str | None:
        if self._view.channels != 3 or (table := self._table()) is None or table.dtype is not torch.uint8:
            return "on a tensor, only bytes of three channels have a kernel"
        if self._tensor_ops and self._ends_pointwise():
            return "it follows a conversion between two operations"
        if not self.allows_later_draws():
            return "it follows an operation that has no kernel at this size"
        if self._tensor_ops is None:
            self._tensor_ops = TensorOps(self._view.load(), table.layout)
            self._tensor_ops_at = len(self._pointwise)
        try:
            return op(cast(View, self._tensor_ops))
        except tensor_ops.NeedsPadding:
            return "on a tensor, padding has no kernel"

    def _ends_pointwise(self) -> bool:
        return len(self._pointwise) > self._tensor_ops_at

    @property
    def recording(self) -> Recording | None:
        """The operations so far, if the image has been loaded and kernels can do them."""
        if (ops := self._tensor_ops) is None:
            return self._view.recorded()
        return ops.recording if ops.fits else None

    @property
    def size(self) -> int:
        """The bytes of the result so far."""
        result, table = self._tensor_ops or self._view, self._pointwise and self._table()
        return result.height * result.width * result.channels * (table.dtype.itemsize if table else 1)

    def finish(self, slot: lookup_table.BatchSlot | None = None) -> Any:
        if not self._pointwise:
            return self._view.to_image()
        table, ops = self._table(), self._tensor_ops
        if table is None or (ops and not (ops.fits and (ops.is_copy or table.values))):
            return self._run_library()
        if ops and table.layout != ops.layout:
            table = dataclasses.replace(table, layout=ops.layout)
        tensor = table.apply(ops.recording if ops else self._view.load(), self._view.images.write, slot)
        for reading in self._erasures:
            assert reading.erase is not None
            tensor = reading.erase(tensor)
        return tensor

    def _table(self) -> lookup_table.LookupTable | None:
        view = self._view
        # The library's strides for a side of one pixel follow no pattern that is worth imitating.
        if view.height <= 1 or view.width <= 1:
            return None
        return lookup_table.table_for(view.mode, self._pointwise, self._parameters)

    def _run_library(self) -> Any:
        value = self._view.to_image() if self._tensor is None else self._tensor
        before = self._pointwise[self._tensor is not None : self._tensor_ops_at]
        ops = self._tensor_ops.calls if self._tensor_ops else ()
        after = self._pointwise[self._tensor_ops_at :]
        for step in (*before, *ops, *after, *(reading.step for reading in self._erasures)):
            name = "moving a tensor's pixels" if type(step) is FunctionType else type(step).__name__
            self._counters.leave(name, "no kernel gives this type or shape")
            value = step(value)
        return value

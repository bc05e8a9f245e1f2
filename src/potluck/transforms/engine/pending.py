"""Known steps that have made their draws for one image, and whose kernel has yet to run."""

import dataclasses
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch

from potluck.context.counters import Counters
from potluck.machine.linux import bytes_at
from potluck.transforms.rules.erasing import Erasure
from potluck.transforms.rules.geometry import ViewOp
from potluck.transforms.rules.table import StepRule
from potluck.transforms.views import lookup_table, tensor_ops
from potluck.transforms.views.tensor_ops import TensorOps
from potluck.transforms.views.view import View, WrapPixels

ON_A_TENSOR = "its input is not a Pillow image"


class StepSpec(NamedTuple):
    """A known step with its parameters read."""

    op: ViewOp | None
    parameters: Hashable = None
    makes_tensor: bool = False
    erase: Erasure | None = None
    on_tensors: bool = False  # Whether the operation also works on a uint8 tensor.
    may_refuse: bool = False  # Whether it may still refuse such a tensor.


def read(step: Any, rule: StepRule, on_tensors: bool = False) -> StepSpec | str:
    """Read a step's current parameters into a spec, or return why it can't have a kernel."""
    if rule.op:
        op = rule.op(step)
        if isinstance(op, str):
            return op
        return StepSpec(op, on_tensors=on_tensors and tensor_ops.supports(step), may_refuse=rule.may_refuse)
    if rule.erase:
        erase = rule.erase(step)
        return erase if isinstance(erase, str) else StepSpec(None, erase=erase)
    if (parameters := rule.parameters(step)) is None:
        return "its parameters are not plain numbers"
    return StepSpec(None, (rule.name, type(step).__module__, parameters), rule.makes_tensor)


class Pending:
    """The steps that one kernel call will run, in order: view operations, the tensor's steps, erasures."""

    _tensor_ops: TensorOps | None = None  # Operations on a uint8 tensor, among the pointwise steps.
    _tensor_ops_at = 0  # How many of the pointwise steps come before the tensor operations.
    _tensor: torch.Tensor | None = None  # The input, if it is one. The view shows its memory.
    _erasures: tuple[tuple[Any, Erasure], ...] = ()  # They draw when they are run.

    def __init__(self, view: View, counters: Counters, counted: bool = False) -> None:
        self._view, self._counted = view, counted  # `counted`: the view's owner counts the kernel's run.
        self._counters = counters
        self._pointwise: list[Any] = []  # The step that makes the tensor, and those that change each value.
        self._parameters: list[Hashable] = []

    @staticmethod
    def of_tensor(tensor: torch.Tensor, counters: Counters) -> "Pending":
        """Start from a tensor that passes `tensor_ops.is_packed_rgb`, as if it had been made of an image."""
        pixels, maker = bytes_at(tensor.data_ptr(), tensor.nbytes), tensor_ops.maker_of(tensor)
        _, height, width = tensor.shape
        pending = Pending(View.over("RGB", (width, height), pixels, lambda _: None), counters)
        pending.add(maker, StepSpec(None, maker.__name__, makes_tensor=True))
        pending._tensor, pending._tensor_ops_at = tensor, 1
        return pending

    def add(self, step: Any, spec: StepSpec) -> str | None:
        """Queue the step and make its random draws now; or return why not, having done nothing."""
        op, parameters, makes_tensor, erase, on_tensors, _ = spec
        if self._erasures and erase is None:
            return "it follows an erasure"
        if (op is not None or makes_tensor) == bool(self._pointwise):
            if op and on_tensors:
                return self._add_tensor_op(op)
            return ON_A_TENSOR if self._pointwise else "its input is not a tensor"
        if op is not None:
            return op(self._view)
        if erase is not None:
            self._erasures += ((step, erase),)
            return None
        self._pointwise.append(step)
        self._parameters.append(parameters)
        return None

    def allows_later_draws(self) -> bool:
        """Whether a later step may draw now, as `finish` will neither draw nor raise. Loads the file."""
        if not self._pointwise:
            return True
        if self._erasures or self._table() is None or (self._tensor_ops and not self._tensor_ops.fits):
            return False
        self._view.decode_now()
        return True

    def _add_tensor_op(self, op: ViewOp) -> str | None:
        view = self._view
        if view.channels != 3 or (table := self._table()) is None or table.dtype is not torch.uint8:
            return "on a tensor, only bytes of three channels have a kernel"
        if self._tensor_ops and self._ends_pointwise():
            return "it follows a conversion between two operations"
        if not self.allows_later_draws():
            return "it follows an operation that has no kernel at this size"
        if self._tensor_ops is None:
            self._tensor_ops = TensorOps(view.height, view.width, table.layout)
            self._tensor_ops_at = len(self._pointwise)
        try:
            return op(cast(View, self._tensor_ops))
        except tensor_ops.NeedsPadding:
            return "on a tensor, padding has no kernel"

    def _ends_pointwise(self) -> bool:
        return len(self._pointwise) > self._tensor_ops_at

    @property
    def size(self) -> int:
        """The bytes of the result so far. After a pointwise step, the result is taken to be float32."""
        result = self._tensor_ops or self._view
        return result.height * result.width * result.channels * (4 if self._ends_pointwise() else 1)

    def finish(self, slot: lookup_table.BatchSlot | None = None, wrap: WrapPixels | None = None) -> Any:
        result = self._to_tensor(slot) if self._pointwise else self._view.to_image(wrap)
        self._counters.fused += self._view.kernel_ran and not self._counted
        for refusal in self._view.refusals:
            self._counters.leave(*refusal)
        return result

    def _table(self) -> lookup_table.LookupTable | None:
        view = self._view
        # The library's strides for a side of one pixel follow no pattern that is worth imitating.
        if min(view.height, view.width) <= 1:
            return None
        return lookup_table.table_for(view.mode, self._pointwise, tuple(self._parameters))

    def _to_tensor(self, slot: lookup_table.BatchSlot | None) -> Any:
        table, ops = self._table(), self._tensor_ops
        if table is None or (ops and not (ops.fits and (ops.is_copy or table.values))):
            return self._run_library()
        if ops:
            ops.apply_to(self._view)
            table = table if table.layout == ops.layout else dataclasses.replace(table, layout=ops.layout)
        tensor = table.apply(self._view, slot)
        for _, erase in self._erasures:
            tensor = erase(tensor)
        return tensor

    def _run_library(self) -> Any:
        value = self._view.to_image() if self._tensor is None else self._tensor
        before = self._pointwise[self._tensor is not None : self._tensor_ops_at]
        ops = self._tensor_ops.calls if self._tensor_ops else ()
        after = self._pointwise[self._tensor_ops_at :]
        for step in (*before, *ops, *after, *(step for step, _ in self._erasures)):
            name = "moving a tensor's pixels" if type(step) is FunctionType else type(step).__name__
            self._counters.leave(name, "no kernel gives this type or shape")
            value = step(value)
        return value

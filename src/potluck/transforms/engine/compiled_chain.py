"""The last steps of a chain, prepared once for many images."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from potluck.context.counters import Counters
from potluck.transforms.engine.chain import Examined, resume_chain
from potluck.transforms.engine.pending import StepSpec
from potluck.transforms.engine.small_images import SmallImagePlan
from potluck.transforms.views.lookup_table import BatchSlot, LookupTable, table_for
from potluck.transforms.views.view import LoadPixels, Pixels, View

_Callbacks = Mapping[int, Callable[[View], None]]


class CompiledChain:
    """A faster `run_chain` for fixed steps and one image mode. The steps must not change while it is used."""

    def __init__(self, steps: Sequence[Examined], mode: str, load: LoadPixels, counters: Counters) -> None:
        self._steps, self._mode, self._load, self._counters = steps, mode, load, counters
        ops = (spec.op if isinstance(spec, StepSpec) else None for _, spec in steps)
        self._ops = [op for op in itertools.takewhile(bool, ops) if op]
        self._table = _table_for(steps[len(self._ops) :], mode)
        self.op_count = len(self._ops)  # How many of the first steps are operations on a view.
        self.makes_tensor = self._table is not None

    def small_image_plan(self, size: tuple[int, int]) -> SmallImagePlan | None:
        steps = [step for step, _ in self._steps[: len(self._ops)]]
        return SmallImagePlan.of(steps, self._mode, size, self._table) if self._table else None

    def run(
        self, size: tuple[int, int], pixels: Pixels, slot: BatchSlot | None, calls: _Callbacks | None = None
    ) -> Any:
        """Run the chain on packed pixels. `calls[n]` is called with the view after the first n operations."""
        self._counters.fused += 1
        return self._finish(View.over(self._mode, size, pixels, self._load), slot, calls)

    def run_on(self, image: Image.Image, slot: BatchSlot | None) -> Any:
        result = self._finish(view := View(image, self._load), slot, None)
        self._counters.fused += view.kernel_ran
        return result

    def _finish(self, view: View, slot: BatchSlot | None, calls: _Callbacks | None) -> Any:
        done = 0
        for op in self._ops:
            if op(view) is not None:
                break
            done += 1
            if calls and done in calls:
                calls[done](view)
        if self._table and done == len(self._ops) and view.height > 1 < view.width and not view.refusals:
            return self._table.apply(view, slot)
        return resume_chain(self._steps[done:], view, self._load, self._counters, slot)


def _table_for(steps: Sequence[Examined], mode: str) -> LookupTable | None:
    """Return the steps' lookup table, if the first makes a tensor and all the others are pointwise."""
    specs = [spec for _, spec in steps if isinstance(spec, StepSpec) and spec.parameters]
    if [spec.makes_tensor for spec in specs] != [True] + [False] * (len(steps) - 1):
        return None
    return table_for(mode, [step for step, _ in steps], tuple(spec.parameters for spec in specs))

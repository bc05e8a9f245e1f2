"""The last steps of a chain, prepared once for many images."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from potluck.context.counters import Counters
from potluck.transforms.engine.chain import Examined, resume_chain
from potluck.transforms.engine.pending import StepSpec
from potluck.transforms.engine.small_images import SmallImagePlan
from potluck.transforms.views import lookup_table
from potluck.transforms.views.view import LoadPixels, Pixels, View


class CompiledChain:
    """Gives what `run_chain` gives. Nothing may change the steps while it is in use."""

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
        self,
        size: tuple[int, int],
        pixels: Pixels,
        slot: lookup_table.BatchSlot | None,
        calls: Mapping[int, Callable[[View], None]] | None = None,
    ) -> Any:
        """Each of `calls` is given the view after that many moves."""
        self._counters.fused += 1
        return self._finish(View.over(self._mode, size, pixels, self._load), slot, calls)

    def run_on(self, image: Image.Image, slot: lookup_table.BatchSlot | None) -> Any:
        result = self._finish(view := View(image, self._load), slot, None)
        self._counters.fused += view.kernel_ran
        return result

    def _finish(
        self,
        view: View,
        slot: lookup_table.BatchSlot | None,
        calls: Mapping[int, Callable[[View], None]] | None,
    ) -> Any:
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


def _table_for(steps: Sequence[Examined], mode: str) -> lookup_table.LookupTable | None:
    """If the steps make a tensor and then only change its levels."""
    specs = [spec for _, spec in steps if isinstance(spec, StepSpec) and spec.parameters]
    if [spec.makes_tensor for spec in specs] != [True] + [False] * (len(steps) - 1):
        return None
    return lookup_table.table_for(mode, [step for step, _ in steps], tuple(r.parameters for r in specs))

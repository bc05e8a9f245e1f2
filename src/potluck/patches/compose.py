"""The patches of torchvision's two `Compose` classes."""

import functools
from typing import Any

from potluck.context.fetch import active_fetch
from potluck.context.originals import is_original
from potluck.pipeline import cached_run, repeats
from potluck.pipeline.state import PipelineState
from potluck.transforms.engine.chain import NOT_A_LIST, examine, steps_of


def install(method: str, module: Any) -> bool:
    original = getattr(module.Compose, method)
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, *inputs: Any, **named: Any) -> Any:
        if (fetch := active_fetch()) is None:
            return original(self, *inputs, **named)
        if len(inputs) != 1 or named:
            fetch.counters.leave("Compose", "only chains with a single input have kernels")
            return original(self, *inputs, **named)
        state = fetch.layers[PipelineState]
        if (repeat := state.repeats.get(id(self))) and (result := repeat(inputs[0])):
            return result[0]
        if prepared := state.sealed_chains.get(id(self)):
            return repeats.run(self, prepared, inputs[0], fetch, state, sealed=True)
        if (listed := steps_of(self)) is None:
            fetch.counters.leave("Compose", NOT_A_LIST)
            return original(self, *inputs)
        if prepared := state.chains.prepared(listed):
            return repeats.run(self, prepared, inputs[0], fetch, state, sealed=False)
        return cached_run.run(examine(listed), inputs[0], fetch, sealed=False)

    setattr(module.Compose, method, patched)
    return True

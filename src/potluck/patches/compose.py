"""The patches of torchvision's two `Compose` classes, and of the preset that is run as one."""

import functools
from typing import Any

from PIL import Image

from potluck.context.fetch import active_fetch
from potluck.context.originals import is_original
from potluck.pipeline.chains.presets import as_compose
from potluck.pipeline.chains.reading import NOT_A_LIST, steps_of
from potluck.pipeline.chains.running import run_chain
from potluck.pipeline.state import PipelineState


def install(method: str, module: Any) -> bool:
    original = getattr(module.Compose, method)
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, *inputs: Any, **named: Any) -> Any:
        # With several inputs there are no shortcuts, but the steps' own calls are recorded as anyone's are.
        if (fetch := active_fetch()) is None or len(inputs) != 1 or named:
            return original(self, *inputs, **named)
        if (steps := steps_of(self)) is None:
            fetch.counters.leave("Compose", NOT_A_LIST)
            return original(self, *inputs)
        state = fetch.layers[PipelineState]
        readings = state.readings_of(self)
        return run_chain(steps, inputs[0], fetch, readings, state.slot if readings.is_sealed else None)

    setattr(module.Compose, method, patched)
    return True


def install_preset(module: Any) -> bool:
    """Patch the call of the module, since TorchScript compiles its `forward`."""
    cls = module.ImageClassification
    if "__call__" in vars(cls):
        return False

    def call(self: Any, *inputs: Any, **named: Any) -> Any:
        is_image = active_fetch() and len(inputs) == 1 and not named and isinstance(inputs[0], Image.Image)
        if is_image and (compose := as_compose(self)) is not self:
            return compose(*inputs)
        return super(cls, self).__call__(*inputs, **named)

    cls.__call__ = call
    return True

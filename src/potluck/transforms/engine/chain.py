"""Running the steps of a `Compose`: known ones through the kernels, all others as they are."""

from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from PIL import Image, JpegImagePlugin, PngImagePlugin

from potluck.context.counters import Counters
from potluck.context.meter import Meter, size_of
from potluck.context.settings import has_torch_mode
from potluck.transforms import kernels
from potluck.transforms.engine.pending import ON_A_TENSOR, Pending, StepSpec, read
from potluck.transforms.rules import containers
from potluck.transforms.rules.containers import MixedContainer
from potluck.transforms.rules.geometry import ViewOp
from potluck.transforms.rules.known import identify, libraries_intact
from potluck.transforms.views import tensor_ops
from potluck.transforms.views.lookup_table import BatchSlot
from potluck.transforms.views.view import CHANNELS, LoadPixels, View, WrapPixels

_IMAGE_TYPES = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)
_OTHER_CLASS = "its input is an open file that is neither JPEG nor PNG, or of a subclass"
_DEEPEST = 4

# A step, with its spec or the reason why it has no kernel.
Examined = tuple[Any, StepSpec | str]

NOT_A_LIST = "its steps are not a plain list with something in it"


def steps_of(compose: Any) -> Sequence[Any] | None:
    """Return a `Compose`'s steps, unless reading them runs code: a subclass may draw new ones each time."""
    steps = None if hasattr(type(compose), "transforms") else vars(compose).get("transforms")
    return steps if type(steps) in (list, tuple) and steps else None


def examine(steps: Iterable[Any], depth: int = 0) -> Iterator[Examined]:
    """Yield each step with its spec, or with the reason why it has no kernel. Nested chains are flattened.

    It is lazy, because running an unknown step may change the steps after it.
    """
    no_kernels = _why_no_kernels()
    for step in steps:
        known = identify(step)
        spec: StepSpec | str
        if known is None:
            spec = "it has no kernel"
        elif not known.is_plain(step):
            spec = "it has hooks or patched methods"
        elif known.rule is None:
            yield from examine(inner, depth) if (inner := steps_of(step)) else [(step, NOT_A_LIST)]
            no_kernels = _why_no_kernels()
            continue
        elif no_kernels:
            spec = no_kernels
        else:
            if known.matches_library is None:
                from potluck.transforms.engine import check  # Imports torchvision, which is loaded by now.

                known.matches_library = check.matches_library(step, known.rule)
                known.matches_on_tensors = check.matches_on_tensors(step, known.rule)
            if not known.matches_library:
                spec = "its kernel differs from torchvision"
            elif known.rule.choose:
                spec = _examine_container(step, known.rule.choose(step), depth)
            else:
                spec = read(step, known.rule, known.matches_on_tensors)
        yield step, spec
        if isinstance(spec, str):
            no_kernels = _why_no_kernels()


def _examine_container(container: Any, choice: containers.Choice | str, depth: int) -> StepSpec | str:
    """Combine a container's steps into one operation, if every one of them is an operation on a view."""
    if isinstance(choice, str):
        return choice
    ops: dict[int, list[tuple[Any, ViewOp]]] = {}
    on_tensors = True
    for step in {id(step): step for step in container.transforms}.values():
        # A container may hold itself.
        for part, spec in examine([step], depth + 1) if depth < _DEEPEST else [(step, "")]:
            if isinstance(spec, str) or spec.op is None:
                return MixedContainer(choice)
            ops.setdefault(id(step), []).append((part, spec.op))
            on_tensors &= spec.on_tensors and not spec.may_refuse
    return StepSpec(containers.one_op(choice, ops), on_tensors=on_tensors)


def run_chain(
    steps: Iterable[Examined],
    value: Any,
    load: LoadPixels,
    counters: Counters,
    slot: BatchSlot | None,
    meter: Meter | None = None,
    wrap: WrapPixels | None = None,
) -> Any:
    """Return what calling each step in turn gives. A fused end writes into `slot`, or uses `wrap`."""
    value, pending = _advance(steps, value, None, load, counters, meter)
    return value if pending is None else _finish(pending, slot, wrap, meter)


def resume_chain(
    steps: Iterable[Examined], view: View, load: LoadPixels, counters: Counters, slot: BatchSlot | None
) -> Any:
    """Run the steps on a view's pixels, with no image in between. The caller counts the view's kernel."""
    value, pending = _advance(steps, None, Pending(view, counters, counted=True), load, counters, None)
    return value if pending is None else pending.finish(slot)


def _advance(
    steps: Iterable[Examined],
    value: Any,
    pending: Pending | None,
    load: LoadPixels,
    counters: Counters,
    meter: Meter | None,
) -> tuple[Any, Pending | None]:
    """Run or queue each step. Return the latest real value, and the steps that are still pending on it."""
    for step, spec in steps:
        if meter:
            meter.start()
        if type(spec) is MixedContainer:
            # A meter would charge the container for the steps before it.
            if pending and (meter or not pending.allows_later_draws()):
                value, pending = _finish(pending, None, None, meter), None
            value, pending = _advance(examine(spec.choice()), value, pending, load, counters, None)
            if meter:
                meter.stop(name_of(step), str(spec), pending.size if pending else size_of(value))
            continue
        if isinstance(spec, str):
            refusal: str | None = spec
        elif pending is None and spec.on_tensors and tensor_ops.is_packed_rgb(value):
            refusal = (pending := Pending.of_tensor(value, counters)).add(step, spec)
        elif pending is not None or (refusal := _why_unsupported(value)) is None:
            pending = pending or Pending(View(value, load), counters)
            refusal = pending.add(step, spec)
        if refusal is not None:
            if pending is not None:
                value, pending = _finish(pending, None, None, meter), None
            counters.leave(name_of(step), refusal)
            value = step(value)
        if meter:
            meter.stop(name_of(step), refusal, pending.size if pending else size_of(value))
    return value, pending


def name_of(step: Any) -> str:
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def _finish(pending: Pending, slot: BatchSlot | None, wrap: WrapPixels | None, meter: Meter | None) -> Any:
    value = pending.finish(slot, wrap)
    if meter:
        meter.stop_kernel()
    return value


def _why_unsupported(value: Any) -> str | None:
    if type(value) not in _IMAGE_TYPES:
        return _OTHER_CLASS if isinstance(value, Image.Image) else ON_A_TENSOR
    if value.mode not in CHANNELS:
        return "only RGB and greyscale images have kernels"
    width, height = value.size
    return None if kernels.can_resize(height, width, height, width) else "the image is empty or enormous"


def _why_no_kernels() -> str | None:
    if torch.get_default_dtype() is not torch.float32 or has_torch_mode():
        return "torch's default type or device has been changed"
    if not libraries_intact():
        return "functions of torch, torchvision or Pillow have been patched"
    return kernels.unavailable()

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
from potluck.transforms.rules.containers import Mixed
from potluck.transforms.rules.geometry import Move
from potluck.transforms.rules.known import identify, libraries_intact
from potluck.transforms.views import tensor_ops
from potluck.transforms.views.lookup_table import BatchSlot
from potluck.transforms.views.view import CHANNELS, Loader, View, Wrapper

_IMAGE_TYPES = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)
_OTHER_CLASS = "its input is an open file that is neither JPEG nor PNG, or of a subclass"
_DEEPEST = 4

# A step, and how the kernels stand in for it or why they don't.
Examined = tuple[Any, StepSpec | str]

NOT_A_LIST = "its steps are not a plain list with something in it"


def steps_of(compose: Any) -> Sequence[Any] | None:
    """None unless looking at them runs no code: a subclass may draw its steps afresh each time."""
    steps = None if hasattr(type(compose), "transforms") else vars(compose).get("transforms")
    return steps if type(steps) in (list, tuple) and steps else None


def examine(steps: Iterable[Any], depth: int = 0) -> Iterator[Examined]:
    """Lazy, because an unknown step may change the ones after it. Opens up chains within the chain."""
    obstacle = _obstacle()
    for step in steps:
        known = identify(step)
        verdict: StepSpec | str
        if known is None:
            verdict = "it has no kernel"
        elif not known.is_plain(step):
            verdict = "it has hooks or patched methods"
        elif known.row is None:
            yield from examine(inner, depth) if (inner := steps_of(step)) else [(step, NOT_A_LIST)]
            obstacle = _obstacle()
            continue
        elif obstacle:
            verdict = obstacle
        else:
            if known.matches_library is None:
                from potluck.transforms.engine import check  # Imports torchvision, which is loaded by now.

                known.matches_library = check.matches_library(step, known.row)
                known.matches_on_tensors = check.matches_on_tensors(step, known.row)
            if not known.matches_library:
                verdict = "its kernel differs from torchvision"
            elif known.row.choose:
                verdict = _look_inside(step, known.row.choose(step), depth)
            else:
                verdict = read(step, known.row, known.matches_on_tensors)
        yield step, verdict
        if isinstance(verdict, str):
            obstacle = _obstacle()


def _look_inside(container: Any, choice: containers.Choice | str, depth: int) -> StepSpec | str:
    """One move if all of its steps have one."""
    if isinstance(choice, str):
        return choice
    moves: dict[int, list[tuple[Any, Move]]] = {}
    sketched = True
    for step in {id(step): step for step in container.transforms}.values():
        # A container may hold itself.
        for part, verdict in examine([step], depth + 1) if depth < _DEEPEST else [(step, "")]:
            if isinstance(verdict, str) or verdict.move is None:
                return Mixed(choice)
            moves.setdefault(id(step), []).append((part, verdict.move))
            sketched &= verdict.sketched and not verdict.may_refuse
    return StepSpec(containers.one_move(choice, moves), sketched=sketched)


def run_chain(
    steps: Iterable[Examined],
    value: Any,
    load: Loader,
    counters: Counters,
    slot: BatchSlot | None,
    meter: Meter | None = None,
    wrap: Wrapper | None = None,
) -> Any:
    """What calling each step in turn gives. Last steps that are fused write to `outlet` or use `wrap`."""
    value, pending = _advance(steps, value, None, load, counters, meter)
    return value if pending is None else _finish(pending, slot, wrap, meter)


def resume_chain(
    steps: Iterable[Examined], view: View, load: Loader, counters: Counters, slot: BatchSlot | None
) -> Any:
    """`run_chain` on what the view shows, with no image in between. The caller counts the view's kernel."""
    value, pending = _advance(steps, None, Pending(view, counters, counted=True), load, counters, None)
    return value if pending is None else pending.finish(slot)


def _advance(
    steps: Iterable[Examined],
    value: Any,
    pending: Pending | None,
    load: Loader,
    counters: Counters,
    meter: Meter | None,
) -> tuple[Any, Pending | None]:
    for step, verdict in steps:
        if meter:
            meter.start()
        if type(verdict) is Mixed:
            # A meter would charge the container for the steps before it.
            if pending and (meter or not pending.lets_draws_pass()):
                value, pending = _finish(pending, None, None, meter), None
            value, pending = _advance(examine(verdict.choice()), value, pending, load, counters, None)
            if meter:
                meter.stop(name_of(step), str(verdict), pending.size if pending else size_of(value))
            continue
        if isinstance(verdict, str):
            refusal: str | None = verdict
        elif pending is None and verdict.sketched and tensor_ops.holds_pixels(value):
            refusal = (pending := Pending.of_tensor(value, counters)).add(step, verdict)
        elif pending is not None or (refusal := _objection_to(value)) is None:
            pending = pending or Pending(View(value, load), counters)
            refusal = pending.add(step, verdict)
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


def _finish(pending: Pending, slot: BatchSlot | None, wrap: Wrapper | None, meter: Meter | None) -> Any:
    value = pending.finish(slot, wrap)
    if meter:
        meter.stop_kernel()
    return value


def _objection_to(value: Any) -> str | None:
    if type(value) not in _IMAGE_TYPES:
        return _OTHER_CLASS if isinstance(value, Image.Image) else ON_A_TENSOR
    if value.mode not in CHANNELS:
        return "only RGB and greyscale images have kernels"
    width, height = value.size
    return None if kernels.can_resize(height, width, height, width) else "the image is empty or enormous"


def _obstacle() -> str | None:
    """Why no kernel can be used just now."""
    if torch.get_default_dtype() is not torch.float32 or has_torch_mode():
        return "torch's default type or device has been changed"
    if not libraries_intact():
        return "functions of torch, torchvision or Pillow have been patched"
    return kernels.unavailable()

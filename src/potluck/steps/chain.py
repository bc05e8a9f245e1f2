"""Running the steps of a `Compose`: known ones through the kernels, all others as they are."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from PIL import Image, JpegImagePlugin, PngImagePlugin

from potluck.steps import kernels
from potluck.steps.known import Known, Row, identify, libraries_intact
from potluck.steps.levels import Outlet
from potluck.steps.pending import ON_A_TENSOR, Pending
from potluck.steps.tally import Tally
from potluck.steps.view import CHANNELS, Loader

_IMAGE_TYPES = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)


def run_chain(steps: Iterable[Any], value: Any, load: Loader, tally: Tally, outlet: Outlet | None) -> Any:
    """What calling each step in turn gives. If the last steps are fused, they write to `outlet`."""
    pending: Pending | None = None
    for step, known in _flatten(steps):
        row = known.row if known else None
        refusal = _objection(step, known, row) if known and row else "it has no kernel"
        if refusal is None and pending is None and (refusal := _obstacle(value)) is None:
            pending = Pending(value, load, tally)
        if refusal is None and pending and row and (refusal := pending.add(step, row)) is None:
            continue
        if pending:
            value, pending = pending.finish(), None
        tally.leave(type(step).__name__, str(refusal))
        value = step(value)
    return pending.finish(outlet) if pending else value


def _flatten(steps: Iterable[Any]) -> Iterator[tuple[Any, Known | None]]:
    for step in steps:
        known = identify(step)
        if known and known.row is None and known.is_plain(step) and step.transforms:
            yield from _flatten(step.transforms)
        else:
            yield step, known


def _objection(step: Any, known: Known, row: Row) -> str | None:
    if not known.is_plain(step):
        return "it has hooks or patched methods"
    if known.matches_library is None and not (obstacle := _general_obstacle()):
        from potluck.steps.check import matches_library  # Imports torchvision, which is loaded by now.

        known.matches_library = matches_library(step, row)
    if known.matches_library is None:
        return obstacle
    return None if known.matches_library else "its kernel differs from this version of torchvision"


def _obstacle(value: Any) -> str | None:
    """Why kernels can't start from this value."""
    if type(value) not in _IMAGE_TYPES:
        return ON_A_TENSOR
    if value.mode not in CHANNELS:
        return "only RGB and greyscale images have kernels"
    if obstacle := _general_obstacle():
        return obstacle
    return None if kernels.can_resize(*value.size, *value.size) else "the image is empty or enormous"


def _general_obstacle() -> str | None:
    if torch.get_default_dtype() is not torch.float32 or torch._C._len_torch_function_stack():
        return "torch's default type or device has been changed"
    if not libraries_intact():
        return "functions of torchvision or Pillow have been patched"
    return kernels.unavailable()

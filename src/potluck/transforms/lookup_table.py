"""Lookup tables for steps that make a tensor and are then pointwise: they change each value on its own.

Such a run of steps maps the 256 levels of each channel to 256 results. So the library's own steps are run
once, on an image that holds every level, and the kernel looks the results up. No arithmetic is imitated, and
the result's type and strides are learnt in the same way.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from potluck.context.fetch import suspended
from potluck.context.plain_tensors import image_strides, memory_of
from potluck.context.settings import keeps_subclasses
from potluck.transforms.operations.packing import CHANNELS
from potluck.transforms.operations.recording import Recording

# Gives the sample's place in the batch as a contiguous tensor of this shape and type, and its bytes; or None.
BatchSlot = Callable[[tuple[int, ...], torch.dtype], tuple[torch.Tensor, memoryview] | None]
# Writes a recording's pixels to a buffer, planar or not, and through a table or not.
Write = Callable[[Recording, memoryview, bool, memoryview | None], None]

_RAMP_HEIGHT, _RAMP_WIDTH = 8, 32
_MOST_TABLES = 256


def dtype_parameters(step: Any) -> Hashable | None:
    return (step.dtype, bool(getattr(step, "scale", True))) if type(step.dtype) is torch.dtype else None


def normalize_parameters(step: Any) -> Hashable | None:
    mean, std = _numbers(step.mean), _numbers(step.std)
    return None if mean is None or std is None else (mean, std, bool(step.inplace))


def _numbers(values: object) -> tuple[object, ...] | None:
    plain = values
    if type(values) is np.ndarray or (type(values) is torch.Tensor and not values.requires_grad):
        plain = values.tolist()
    if isinstance(plain, int | float):
        return (type(values), plain)
    if isinstance(plain, list | tuple) and all(isinstance(v, int | float | np.floating) for v in plain):
        return (type(values), tuple(plain))
    return None


@dataclass(frozen=True)
class LookupTable:
    """The result of some pointwise steps for each level of each channel, and the kind of tensor they give."""

    values: memoryview | None  # None where the levels stay as they are.
    dtype: torch.dtype
    layout: str
    tensor_type: type[torch.Tensor]
    collates_plain: bool  # Whether a batch of such tensors is a plain tensor.

    def apply(self, recording: Recording, write: Write, slot: BatchSlot | None) -> torch.Tensor:
        """Write the pixels through the table: into the batch if `slot` has room, or else a new tensor."""
        tensor, out, planar = self.target((CHANNELS[recording.mode], *recording.size[::-1]), slot)
        write(recording, out, planar, self.values)
        return tensor

    def target(self, shape: Any, slot: BatchSlot | None) -> tuple[torch.Tensor, memoryview, bool]:
        """Return the tensor for a result, its bytes and whether they are planar."""
        if slot and self.collates_plain and (row := slot(shape, self.dtype)):
            return row[0], row[1], True
        planar = self.layout == "planar"
        tensor = torch.empty_strided(shape, image_strides(shape, not planar), dtype=self.dtype)
        out = memory_of(tensor)
        is_plain = self.tensor_type is torch.Tensor
        return tensor if is_plain else tensor.as_subclass(self.tensor_type), out, planar


_tables: dict[Hashable, LookupTable | None] = {}


def table_for(mode: str, steps: Sequence[Callable[[Any], Any]], parameters: Hashable) -> LookupTable | None:
    """Return the cached table for these steps, or None if no table can give what they give."""
    key = (mode, parameters, keeps_subclasses())
    try:
        return _tables[key]
    except KeyError:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _build_table(mode, steps)
        return table


def latest_lookups(channels: int, most: int) -> list[memoryview]:
    """Return the values of the newest tables that have this many channels."""
    lookups = (table.values for table in reversed(_tables.values()) if table and table.values)
    return [lookup for lookup in lookups if len(lookup) == channels][:most]


@suspended()
def _build_table(mode: str, steps: Sequence[Callable[[Any], Any]]) -> LookupTable | None:
    channels = CHANNELS[mode]
    levels = np.arange(256, dtype=np.uint8)
    result: Any = Image.frombytes(mode, (_RAMP_WIDTH, _RAMP_HEIGHT), levels.repeat(channels).tobytes())
    try:
        for step in steps:
            result = step(result)
    except (RuntimeError, TypeError, ValueError):  # The library will raise it again, for the real image.
        return None
    shape = (channels, _RAMP_HEIGHT, _RAMP_WIDTH)
    strides = {"planar": image_strides(shape, False), "interleaved": image_strides(shape, True)}
    layouts = [name for name, theirs in strides.items() if result.stride() == theirs]
    if result.shape != shape or not layouts or result.dtype not in (torch.uint8, torch.float32):
        return None
    values = np.array(result.as_subclass(torch.Tensor).numpy(), order="C").reshape(channels, 256)
    if result.dtype == torch.uint8 and not (values == levels).all():
        return None
    plain = type(result) is torch.Tensor or not keeps_subclasses()
    lookup = None if result.dtype == torch.uint8 else values.data
    return LookupTable(lookup, result.dtype, layouts[0], type(result), plain)

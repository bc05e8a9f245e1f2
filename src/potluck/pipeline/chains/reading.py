"""Reading a step's current parameters, to find its shortcut or the reason why it has none."""

import enum
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from potluck.context.settings import has_torch_mode
from potluck.protocol.chains import Kind
from potluck.transforms import kernels
from potluck.transforms.shortcuts import tensor_ops
from potluck.transforms.shortcuts.containers import Choice
from potluck.transforms.shortcuts.erasing import Erasure
from potluck.transforms.shortcuts.geometry import ViewOp
from potluck.transforms.shortcuts.known import libraries_intact
from potluck.transforms.shortcuts.table import StepRule

NO_KERNEL = "it has no kernel"
NOT_A_LIST = "its steps are not a plain list with something in it"

_LIBRARIES = ("torchvision.", "timm.")
_FIXED = frozenset({"CenterCrop", "CenterCropOrPad", "Grayscale", "Pad", "Resize"})
_PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)


@dataclass(eq=False, repr=False)
class Reading:
    """A step as it was read. It has at most one of the fields that come before `parameters`."""

    step: Any
    refusal: str | None = None  # Why the step itself has to run.
    op: ViewOp | None = None
    choice: Choice | None = None
    erase: Erasure | None = None
    is_compose: bool = False
    parameters: Hashable = None  # Of a step that makes a tensor, or changes each of its values.
    makes_tensor: bool = False
    is_geometric: bool = False
    on_tensors: bool = False  # Whether `op` also works on a uint8 tensor.

    @functools.cached_property
    def identity(self) -> tuple[str, str, Kind]:
        """A label that tells the step's place from others, its name, and a first guess at its kind."""
        name = name_of(self.step)
        is_fixed = name in _FIXED and type(self.step).__module__.startswith(_LIBRARIES)
        inner = steps_of(self.step) if name == "RandomApply" else None
        return (
            _label(self.step, 0),
            f"{name}({', '.join(map(name_of, inner))})" if inner else name,
            "fixed" if is_fixed else "random" if "Random" in name else "unknown",
        )


def name_of(step: Any) -> str:
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def _label(value: Any, depth: int) -> str:
    """Describe a library's step with its parameters. Any other may hold counters, and has a name only."""
    if isinstance(value, _PLAIN):
        return (
            str(value) if type(value).__module__ in ("builtins", "torch") else str(vars(value).get("_name_"))
        )
    if type(value) in (list, tuple) and depth < 6:
        return f"[{','.join([_label(item, depth + 1) for item in value[:16]])}]"
    if not str(type(value).__module__).startswith(_LIBRARIES) or depth >= 6:
        return name_of(value)
    public = [item for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_"]
    return name_of(value) + _label(public, depth + 1)


def steps_of(compose: Any) -> Sequence[Any] | None:
    """Return a `Compose`'s steps, unless reading them runs code: a subclass may draw new ones each time."""
    cls = type(compose)  # `hasattr` is slow to say no, so it is spared where there is one class to look at.
    is_computed = "transforms" in vars(cls) if cls.__base__ is object else hasattr(cls, "transforms")
    steps = None if is_computed else vars(compose).get("transforms")
    return steps if type(steps) in (list, tuple) and steps else None


def by_rule(step: Any, rule: StepRule, on_tensors: bool = False) -> Reading:
    if rule.op:
        if isinstance(op := rule.op(step), str):
            return Reading(step, op)
        on_tensors = on_tensors and tensor_ops.supports(step)
        return Reading(step, op=op, is_geometric=rule.is_geometric, on_tensors=on_tensors)
    if rule.choose:
        choice = rule.choose(step)
        return Reading(step, choice) if isinstance(choice, str) else Reading(step, choice=choice)
    if rule.erase:
        erase = rule.erase(step)
        return Reading(step, erase) if isinstance(erase, str) else Reading(step, erase=erase)
    if (parameters := rule.parameters(step)) is None:
        return Reading(step, "its parameters are not plain numbers")
    return Reading(
        step, parameters=(rule.name, type(step).__module__, parameters), makes_tensor=rule.makes_tensor
    )


def why_no_shortcuts() -> str | None:
    if torch.get_default_dtype() is not torch.float32 or has_torch_mode():
        return "torch's default type or device has been changed"
    if not libraries_intact():
        return "functions of torch, torchvision or Pillow have been patched"
    return kernels.unavailable()

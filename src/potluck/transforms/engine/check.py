"""Checking a known step against the installed library, before its first use."""

import functools
import inspect
import operator
import random
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision.transforms import functional

from potluck.context.counters import Counters
from potluck.transforms.engine.pending import Pending, StepSpec, read
from potluck.transforms.rules import chances
from potluck.transforms.rules.augment_policies import Part
from potluck.transforms.rules.containers import Choice
from potluck.transforms.rules.table import Arguments, StepRule
from potluck.transforms.views import tensor_ops
from potluck.transforms.views.view import View

_DRAWS = {"rand", "randint", "randperm", "uniform_", "random_", "normal_", "multinomial"}
_CHOICES = 6


class _PrivateDraws(TorchFunctionMode):
    """Sends this thread's draws to a generator of its own, so that the job's generator doesn't move."""

    def __init__(self, seed: int = 5) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self._chance = random.Random(seed)

    def states(self) -> object:
        return self.generator.get_state().numpy().tobytes(), self._chance.getstate()

    def adopt(self, step: Any) -> Any:
        """If the step draws from Python's generator, a copy whose methods see another under that name."""
        cls, methods = type(step), {}
        for name in ("__call__", "get_params"):
            method = getattr(cls, name, None)
            if type(method) is FunctionType and "random" in method.__code__.co_names:
                twin = FunctionType(method.__code__, method.__globals__ | {"random": self._chance})
                static = isinstance(inspect.getattr_static(cls, name), staticmethod)
                methods[name] = staticmethod(twin) if static else twin
        if not methods:
            return step
        adopted: Any = object.__new__(type(cls.__name__, (cls,), methods))
        vars(adopted).update(vars(step))
        return adopted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": self.generator}
        return func(*args, **(kwargs or {}))


def matches_library(step: Any, row: StepRule) -> bool:
    """Whether the row's examples give the library's pixels, type and strides, and make the same draws."""
    try:
        if row.choose:
            return all(_chooses_alike(type(step), arguments, row.choose) for arguments in row.examples)
        # A step without parameters is its own example. Building v2's ToTensor would warn a second time.
        examples = [type(step)(**arguments) if arguments else step for arguments in row.examples]
        parts = row.parts(examples[-1]) if row.parts else ()
        return all(_agree(example, row, seed) for seed, example in enumerate(examples, 5)) and all(
            map(_part_agrees, parts)
        )
    except Exception:  # Another version may fail on an example in any way. That is no fault of the job's.
        return False


def matches_on_tensors(step: Any, row: StepRule) -> bool:
    """The same for a step of v2 that is given a tensor of bytes."""
    if not (row.sketched and chances.is_v2(step)):
        return False
    try:
        examples = filter(tensor_ops.suits, (type(step)(**arguments) for arguments in row.examples))
        return all(_agree(example, row, seed, on_bytes=True) for seed, example in enumerate(examples, 5))
    except Exception:  # As above.
        return False


@functools.cache
def _noise() -> "np.ndarray[Any, Any]":
    """The channels have different ranges, which gives `autocontrast` something to do."""
    return np.random.RandomState(0).randint((0, 9, 0), (256, 256, 200), size=(29, 37, 3), dtype=np.uint8)


def _start() -> tuple[Image.Image, Pending]:
    image = Image.fromarray(_noise())
    image.info["note"] = "Some steps keep this."
    return image, Pending(View(image, lambda source: memoryview(source.tobytes())), Counters())


def _agree(step: Any, row: StepRule, seed: int, on_bytes: bool = False) -> bool:
    start, pending = _start()
    if on_bytes or not (row.move or row.makes_tensor):
        maker = functional.pil_to_tensor if on_bytes else functional.to_tensor
        pending.add(maker, StepSpec(None, maker.__name__, makes_tensor=True))
        start = maker(start)
    with _PrivateDraws(seed) as theirs:
        expected = theirs.adopt(step)(start)
    with _PrivateDraws(seed) as ours:
        reading = read(step := ours.adopt(step), row, on_bytes)
        if isinstance(reading, str):
            return False
        if pending.add(step, reading) is not None:
            return on_bytes and row.may_refuse
        if on_bytes:  # The library would make a result that is a view.
            expected = (to_float := functional.convert_image_dtype)(expected)
            pending.add(to_float, StepSpec(None, to_float.__name__))
        result = pending.finish()
    return ours.states() == theirs.states() and _describe(result) == _describe(expected)


def _part_agrees(part: Part) -> bool:
    (move, library), (image, pending) = part, _start()
    return pending.add(None, StepSpec(move)) is None and _describe(pending.finish()) == _describe(
        library(image)
    )


def _chooses_alike(cls: type, arguments: Arguments, choose: Callable[[Any], Choice | str]) -> bool:
    container = cls([functools.partial(operator.add, name) for name in "abc"], **arguments)
    with _PrivateDraws() as theirs:
        expected = list(map(theirs.adopt(container), [""] * _CHOICES))
    with _PrivateDraws() as ours:
        if isinstance(choice := choose(ours.adopt(container)), str):
            return False
        chosen = [functools.reduce(lambda text, step: step(text), choice(), "") for _ in range(_CHOICES)]
    return ours.states() == theirs.states() and chosen == expected


def _describe(value: Any) -> tuple[object, ...]:
    if isinstance(value, Image.Image):
        return (type(value), value.mode, value.size, value.info, value.tobytes())
    return (type(value), value.dtype, value.shape, value.stride(), value.numpy().tobytes())

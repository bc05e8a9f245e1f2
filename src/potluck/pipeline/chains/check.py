"""Checking a step's shortcut against the installed library, before its first use."""

import functools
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
from potluck.context.fetch import suspended
from potluck.pipeline.chains.pending import Pending, reading_of_maker
from potluck.pipeline.chains.reading import Reading, by_rule
from potluck.pipeline.images import LazyImages
from potluck.transforms.shortcuts import tensor_ops
from potluck.transforms.shortcuts.augment_policies import OpCheck
from potluck.transforms.shortcuts.containers import Choice
from potluck.transforms.shortcuts.options import is_v2
from potluck.transforms.shortcuts.table import Arguments, StepRule
from potluck.transforms.shortcuts.view import View

_DRAWS = {"rand", "randint", "randperm", "uniform_", "random_", "normal_", "multinomial"}
_CHOICES = 6


class _PrivateDraws(TorchFunctionMode):
    """A torch mode that sends this thread's draws to a private generator, and spares the job's."""

    def __init__(self, seed: int = 5) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self._rng = random.Random(seed)

    def states(self) -> object:
        return self.generator.get_state().numpy().tobytes(), self._rng.getstate()

    def adopt(self, step: Any) -> Any:
        """Return the step, or a copy of it that draws from a private generator instead of `random`."""
        cls, method = type(step), type(step).__call__
        if type(method) is not FunctionType or "random" not in method.__code__.co_names:
            return step
        copy = FunctionType(method.__code__, method.__globals__ | {"random": self._rng})
        adopted: Any = object.__new__(type(cls.__name__, (cls,), {"__call__": copy}))
        vars(adopted).update(vars(step))
        return adopted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": self.generator}
        return func(*args, **(kwargs or {}))


def matches_library(step: Any, rule: StepRule) -> tuple[bool, bool]:
    """Return whether the shortcut does as the library's step does: on an image, and on a uint8 tensor."""
    with suspended():
        return _matches_on_images(step, rule), _matches_on_tensors(step, rule)


def _matches_on_images(step: Any, rule: StepRule) -> bool:
    """Whether the rule's examples give the library's pixels, type and strides, and make the same draws."""
    try:
        if rule.choose:
            return all(_choices_agree(type(step), arguments, rule.choose) for arguments in rule.examples)
        # A step without parameters is its own example. Building v2's ToTensor would warn a second time.
        examples = [type(step)(**arguments) if arguments else step for arguments in rule.examples]
        checks = rule.checks(examples[-1]) if rule.checks else ()
        agrees = all(_agree(example, rule, seed) for seed, example in enumerate(examples, 5))
        return agrees and all(map(_op_agrees, checks))
    except Exception:  # Another version may fail on an example in any way. That is no fault of the job's.
        return False


def _matches_on_tensors(step: Any, rule: StepRule) -> bool:
    """Whether a v2 step's examples also match the library when they are given a uint8 tensor."""
    if not (rule.on_tensors and is_v2(step)):
        return False
    try:
        examples = filter(tensor_ops.supports, (type(step)(**arguments) for arguments in rule.examples))
        return all(_agree(example, rule, seed, on_bytes=True) for seed, example in enumerate(examples, 5))
    except Exception:  # As above.
        return False


@functools.cache
def _noise() -> "np.ndarray[Any, Any]":
    """The channels have different ranges, which gives `autocontrast` something to do."""
    return np.random.RandomState(0).randint((0, 9, 0), (256, 256, 200), size=(29, 37, 3), dtype=np.uint8)


def _start() -> tuple[Image.Image, Pending]:
    image = Image.fromarray(_noise())
    image.info["note"] = "Some steps keep this."
    return image, Pending(View(image, LazyImages()), Counters())


def _agree(step: Any, rule: StepRule, seed: int, on_bytes: bool = False) -> bool:
    """Whether the step gives the same result, and makes the same draws, with and without its kernel."""
    start, pending = _start()
    if on_bytes or not (rule.op or rule.makes_tensor):
        maker = functional.pil_to_tensor if on_bytes else functional.to_tensor
        pending.add(reading_of_maker(maker))
        start = maker(start)
    with _PrivateDraws(seed) as theirs:
        expected = theirs.adopt(step)(start)
    with _PrivateDraws(seed) as ours:
        if (reading := by_rule(ours.adopt(step), rule, on_bytes)).refusal:
            return False
        if pending.add(reading) is not None:
            return on_bytes and rule.may_refuse
        if on_bytes:  # The library would make a result that is a view.
            expected = (to_float := functional.convert_image_dtype)(expected)
            pending.add(Reading(to_float, parameters=to_float.__name__))
        result = pending.finish()
    return ours.states() == theirs.states() and _describe(result) == _describe(expected)


def _op_agrees(check: OpCheck) -> bool:
    (op, library), (image, pending) = check, _start()
    accepted = pending.add(Reading(None, op=op)) is None
    return accepted and _describe(pending.finish()) == _describe(library(image))


def _choices_agree(cls: type, arguments: Arguments, choose: Callable[[Any], Choice | str]) -> bool:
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

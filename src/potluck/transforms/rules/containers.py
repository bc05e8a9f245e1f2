"""`RandomApply`, `RandomChoice` and `RandomOrder`, opened up so that the steps inside them get kernels.

Each function reads a container as it is now, and returns its choice or the reason why it stays closed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from potluck.transforms.rules import draws
from potluck.transforms.rules.geometry import ViewOp
from potluck.transforms.rules.options import OTHER_PROBABILITY, are_numbers, is_probability, is_v2
from potluck.transforms.views.view import View

# Makes the container's draws, and gives the steps that are to run, in order.
Choice = Callable[[], Iterable[Any]]

_NOT_PLAIN = "its steps or their probabilities are not a plain list"


class MixedContainer(str):
    """The reason why a container is not one operation, with its choice. Its steps get kernels one by one."""

    choice: Choice

    def __new__(cls, choice: Choice) -> "MixedContainer":
        reason = super().__new__(cls, "some of its steps have no kernel")
        reason.choice = choice
        return reason

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle only the reason, which is all that a worker reports."""
        return str, (str(self),)


def _has_plain_steps(step: Any) -> bool:
    steps = None if hasattr(type(step), "transforms") else getattr(step, "transforms", None)
    return type(steps) in (list, tuple, torch.nn.ModuleList) and bool(steps)


def random_apply(step: Any) -> Choice | str:
    if not _has_plain_steps(step):
        return _NOT_PLAIN
    if not is_probability(p := step.p):
        return OTHER_PROBABILITY
    happens = draws.happens if is_v2(step) else draws.happens_at_most
    return lambda: step.transforms if happens(p) else ()


def random_choice(step: Any) -> Choice | str:
    if not (_has_plain_steps(step) and (step.p is None or are_numbers(step.p))):
        return _NOT_PLAIN
    if is_v2(step):
        return lambda: [step.transforms[int(torch.multinomial(torch.tensor(step.p), 1))]]
    return lambda: draws.python_random(step).choices(step.transforms, weights=step.p)


def random_order(step: Any) -> Choice | str:
    if not _has_plain_steps(step):
        return _NOT_PLAIN

    def choice() -> Iterable[Any]:
        if is_v2(step):
            order = torch.randperm(len(step.transforms)).tolist()
        else:
            draws.python_random(step).shuffle(order := list(range(len(step.transforms))))
        return (step.transforms[number] for number in order)

    return choice


def one_op(choice: Choice, ops: Mapping[int, Sequence[tuple[Any, ViewOp]]]) -> ViewOp:
    """Combine a container's steps into one operation. `ops` has each step's parts, by the step's `id`."""

    def op(view: View) -> None:
        for chosen in choice():
            for step, inner in ops[id(chosen)]:
                if (refusal := inner(view)) is not None:
                    view.fall_back_to(step, type(step).__name__, refusal)

    return op

"""`RandomApply`, `RandomChoice` and `RandomOrder`, opened up so that the steps inside get shortcuts.

Each function reads a container as it is now, and returns its choice or the reason why it stays closed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from potluck.transforms.shortcuts import draws
from potluck.transforms.shortcuts.options import OTHER_PROBABILITY, are_numbers, is_probability, is_v2

# Makes the container's draws, and gives the steps that are to run, in order.
Choice = Callable[[], Iterable[Any]]

_NOT_PLAIN = "its steps or their probabilities are not a plain list"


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

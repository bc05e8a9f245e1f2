"""Captured states are cached, and must follow every change to a generator."""

import random

import numpy as np
import pytest
import torch

from potluck.loader.state.generators import capture, restore

DRAWS = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.randn(1)]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_state_gives_the_draws_that_followed_it(draw):
    """Every other normal deviate is a stored one, which is drawn without moving the twister."""
    seen = [(capture(), draw()) for _ in range(5)]
    for state, value in reversed(seen):
        restore(state)
        assert capture() == state
        assert draw() == value


def test_a_generator_that_has_made_no_draw_is_not_encoded_again():
    first, second = capture(), capture()
    assert first.python is second.python
    assert first.numpy is second.numpy

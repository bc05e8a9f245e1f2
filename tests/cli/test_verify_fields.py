import types

import numpy as np
import pytest
import torch
from PIL import Image

from potluck.cli.verify.fields import difference, fields_of
from potluck.cli.verify.passes import Pass

ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("one", "other", "said"),
    [
        (
            {"x": [ONES]},
            {"x": [ONES.cumsum(0)]},
            "batch['x'][0] has other values in 1 of 2 rows, first in row 1",
        ),
        (ONES, ONES.T.contiguous().T, "strides (1, 2)"),
        (ONES.bfloat16(), ONES.half(), "torch.float16"),
        (torch.tensor(0.0), torch.tensor(-0.0), "other values"),
        (ONES.to_sparse(), (2 * ONES).to_sparse(), "other values"),
        (torch.ones(0, 2), torch.ones(0, 3), "shape (0, 3)"),
        (np.array([float("nan"), 1]), np.array([float("nan"), 2]), "first in row 1"),
        (np.array(["a", None]), np.array(["b", None]), "batch.tolist()[0]"),
        (Image.new("L", (2, 2)), Image.new("L", (2, 2), 1), "other values"),
        (types.SimpleNamespace(a="x"), types.SimpleNamespace(a="y"), "batch.a"),
        ([1], (1,), "list of 1 against tuple of 1"),
        ({"a": 1}, {"b": 1}, "batch['a'] against batch['b']"),
    ],
)
def test_differences(one, other, said):
    assert difference([*fields_of(one)], [*fields_of(one)]) is None
    assert said in difference([*fields_of(one)], [*fields_of(other)])


def test_passes_that_end_differently():
    batch = [*fields_of(1)]
    whole, failed = Pass([batch, batch]), Pass([batch], ("OSError", "truncated"))
    assert whole.first_difference(failed) == (2, "batch 1: a batch against OSError (truncated)")
    assert "after the last batch" in whole.first_difference(Pass([batch, batch], generators=batch))[1]

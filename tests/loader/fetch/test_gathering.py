"""A `TensorDataset` is gathered a batch at a time, and gives what torch gives."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate, random_split
from torch.utils.data._utils import collate

from tests.support.parity import assert_same

_WORKERS = pytest.mark.parametrize("workers", [0, 1])


def _noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def _layouts():
    return TensorDataset(
        _noise(10, 3000),
        torch.arange(10),
        _noise(10) > 0.5,
        _noise(7, 10).t().bfloat16(),
        _noise(20, 6)[::2, 1::2].to(torch.complex64),
        _noise(1, 4).expand(10, 4),
        _noise(10, 5, 6, 3).permute(0, 3, 1, 2),
        _noise(10, 5, 6, 1).permute(0, 3, 1, 2),
        _noise(10, 1, 1, 3).permute(0, 3, 1, 2),
        _noise(10, 1, 5, 6),
        _noise(10, 2, 5, 6, 3).permute(0, 4, 1, 2, 3),
    )


def _gathered(dataset, errors=False, **options):
    options = options if "batch_sampler" in options else {"batch_size": 3, "shuffle": True} | options
    return assert_same(lambda cls: cls(dataset(), **options), errors=errors, epochs=1).stats().fused


@_WORKERS
def test_every_layout_and_type(workers):
    assert _gathered(_layouts, num_workers=workers) == 10


@pytest.mark.parametrize("indices", [list, tuple, np.array, torch.tensor, lambda _: range(1, 6)])
def test_subsets_of_subsets(indices):
    assert _gathered(lambda: Subset(random_split(_layouts(), [7, 3])[0], indices([6, 0, 3, 3, -1]))) == 5


@_WORKERS
def test_odd_indices_are_left_to_torch(workers):
    batches = [[1, 10], [-1, 2], [True, False], [], [1 << 70], [1.0], (1, 2), [[1], [2]], [np.int64(4), 5]]
    assert _gathered(_layouts, errors=True, batch_sampler=batches, num_workers=workers) == 2


@pytest.mark.parametrize(
    "indices", [[0, 99], torch.ones(2, dtype=torch.uint8), np.ones(2), np.ones((2, 2), int)]
)
@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_odd_subsets_are_left_to_torch(indices):
    assert _gathered(lambda: Subset(_layouts(), indices), errors=None) == 0


class _Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: _noise(5, 2).requires_grad_(),
        lambda: _noise(5, 2).as_subclass(_Marked),
        lambda: _noise(5, 2).to_sparse(),
        lambda: _noise(5, 2).to(torch.complex64).conj(),
        lambda: _noise(5, 0),
    ],
)
def test_odd_tensors_are_left_to_torch(tensor):
    assert _gathered(lambda: TensorDataset(torch.arange(5), tensor()), errors=None) == 0


class _Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * self.tensors[0][index]


def test_user_code_on_the_way_runs(monkeypatch):
    assert _gathered(lambda: _Doubled(torch.arange(5))) == 0
    assert _gathered(_layouts, collate_fn=lambda samples: default_collate(samples[::-1])) == 0
    with monkeypatch.context() as patch:
        patch.setattr(TensorDataset, "__getitem__", _Doubled.__getitem__)
        assert _gathered(_layouts) == 0
    with monkeypatch.context() as patch:
        patch.setitem(collate.default_collate_fn_map, torch.Tensor, lambda batch, **_: list(batch))
        assert _gathered(_layouts) == 0
    assert _gathered(_layouts) == 10


def test_tensors_that_are_replaced_between_epochs():
    def replace(loader, _):
        loader.dataset.tensors = (_noise(10, 2),)

    assert assert_same(lambda cls: cls(_layouts(), 4), between=replace).stats().fused == 20

"""Whatever a batch holds arrives as torch would deliver it."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import potluck
from tests.support.loader_datasets import WIDE, Made, identity, wide
from tests.support.parity import assert_same

Pair = collections.namedtuple("Pair", "left right")
TABLE = torch.arange(1_000_000.0).view(1000, 1000)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    values: torch.Tensor
    name: str


def tagged(tensor):
    tensor = tensor.as_subclass(Tagged)
    tensor.tag = "kept"
    return tensor


SAMPLES = {
    "dtypes": lambda _: [
        (torch.rand(size) * 9).to(dtype)
        for dtype in (torch.bfloat16, torch.half, torch.bool, torch.uint16, torch.cdouble)
        for size in (3, 20_001)
    ],
    "empty and scalar": lambda i: (torch.empty(0, 3), torch.tensor(i), TABLE[i, :0], np.float32(i)),
    "views": lambda i: (torch.rand(90, 70).T, torch.rand(3 * WIDE)[5::2], torch.rand(1, 99).expand(99, 99)),
    "channels last": lambda _: torch.rand(2, 3, 40, 40).contiguous(memory_format=torch.channels_last),
    "parts of a table": lambda i: (TABLE[i], TABLE[i : i + 20], TABLE[:, i], TABLE[i, i]),
    "subclass": lambda i: (tagged(torch.rand(3)), tagged(torch.rand(WIDE)), tagged(TABLE[i])),
    "containers": lambda i: collections.OrderedDict(a=Pair(wide(i), "x"), b=[b"y", 1.5, {"c": True}]),
    "arrays": lambda _: (np.random.rand(99, 70).T, np.random.rand(5, 6, 7).transpose(1, 2, 0)),
    "many small": lambda _: [torch.rand(50) for _ in range(400)],
    "long pickle": lambda i: (str(i) * 300_000, wide(i)),
    "ragged types": lambda i: wide(i) if i % 2 == 0 else wide(i).int(),
}

UNCOLLATED = {
    "gradients": lambda _: (torch.rand(WIDE, requires_grad=True), torch.nn.Parameter(torch.rand(3))),
    "objects": lambda i: (Record(wide(i), "r"), None, np.array(["a", None]), {i}),
    "ragged": lambda i: torch.rand(1 + 9000 * i),
}


@pytest.mark.parametrize("collate_fn", [None, identity], ids=["collated", "as they are"])
@pytest.mark.parametrize("case", SAMPLES)
def test_samples(case, collate_fn):
    assert_same(lambda cls: cls(Made(SAMPLES[case], 3), 2, num_workers=1, collate_fn=collate_fn), epochs=1)


@pytest.mark.parametrize("case", UNCOLLATED)
def test_samples_that_torch_cannot_collate(case):
    def build(cls, collate_fn=None):
        return cls(Made(UNCOLLATED[case], 4), 2, num_workers=1, collate_fn=collate_fn)

    assert_same(lambda cls: build(cls, identity), epochs=1)
    assert_same(build, errors=True, epochs=1)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors():
    def make(index):
        return TABLE[index : index + 9].to_sparse(), TABLE[index : index + 2].to_sparse_csr()

    loader = potluck.DataLoader(Made(make, 3), None, num_workers=1)
    assert [[(t.layout, t.to_dense().tolist()) for t in sample] for sample in loader] == [
        [(t.layout, t.to_dense().tolist()) for t in make(index)] for index in range(3)
    ]
    assert_same(lambda cls: cls(Made(make, 3), 2, num_workers=1), errors=True, epochs=1)


@pytest.mark.parametrize("stack", [default_collate, torch.stack])
@pytest.mark.parametrize("size", [4, 50_000])
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "views first"])
@pytest.mark.parametrize("view", [lambda x: x[5, 1:9], lambda x: x[:, 1]], ids=["row", "column"])
def test_views_within_a_batch_still_share_memory(stack, size, order, view):
    def collate(samples):
        whole = stack(samples)
        return [whole, whole.view(torch.int32), view(whole), view(whole)][::order]

    def after_writing(cls):
        (batch,) = cls(Made(lambda _: torch.zeros(size)), 8, num_workers=1, collate_fn=collate)
        batch[::order][0].add_(1)
        return [(part.stride(), bool(part.all())) for part in batch]

    assert after_writing(potluck.DataLoader) == after_writing(DataLoader)


@pytest.mark.parametrize("loader_class", [DataLoader, potluck.DataLoader])
def test_a_read_only_array_arrives_writable_until_pickle_keeps_the_flag(loader_class):
    dataset = Made(lambda _: np.frombuffer(b"abcd", np.uint8), 1)
    (array,) = loader_class(dataset, None, num_workers=1, collate_fn=identity)
    assert array.flags.writeable == (pickle.DEFAULT_PROTOCOL < 5)  # That is 5 from Python 3.14 on.


@pytest.mark.parametrize("size", [1, None])
def test_more_large_tensors_than_a_message_has_descriptors(size):
    dataset = Made(lambda index: [torch.full((1 << 18,), index * 100.0 + n) for n in range(34)], 2)
    batches = list(potluck.DataLoader(dataset, size, num_workers=1))
    assert [[(t.numpy().min(), t.numpy().max()) for t in batch] for batch in batches] == [
        [(index * 100 + n,) * 2 for n in range(34)] for index in range(2)
    ]


def test_a_row_travels_without_its_table():
    (row,) = potluck.DataLoader(Made(TABLE.__getitem__, 1), None, num_workers=1)
    assert row.untyped_storage().nbytes() == row.nbytes


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_under_the_trainers_gradient_mode(mode):
    with mode():
        assert_same(lambda cls: cls(Made(wide), 2, num_workers=1), epochs=1)


def test_indices_longer_than_the_socket_holds():
    def build(cls):
        return cls(Made(identity, 450_000), 150_000, num_workers=1, collate_fn=sum)

    assert_same(build, epochs=1)

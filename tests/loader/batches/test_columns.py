"""Large samples move into their batch as they are made, unless anything could still change them."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate
from torchvision import tv_tensors

import potluck
from potluck.loader.batches import columns
from potluck.transforms import kernels
from tests.support.kernel_paths import forced_path
from tests.support.loader_datasets import Made
from tests.support.parity import assert_same

SHAPE = (3, 211, 223)


def image(dtype=torch.float32):
    return torch.randint(200, SHAPE, dtype=torch.uint8).to(dtype)


def channels_last(dtype=torch.float32, channels=3):
    return torch.randint(200, (311, 223, channels)).to(dtype).permute(2, 0, 1)


@pytest.fixture
def moved(monkeypatch):
    """Counts the arrays that forked workers move early."""
    count, move = torch.zeros(()).share_memory_(), columns.Column.move
    monkeypatch.setattr(columns.Column, "move", lambda *args: (count.add_(1), move(*args))[1])
    return count


def same(dataset, errors=False, **options):
    assert_same(lambda cls: cls(dataset, 4, num_workers=1, **options), epochs=1, errors=errors)


class Items(IterableDataset):
    def __iter__(self):
        for index in range(11):
            sample = {"image": image(), "index": index}
            yield sample


# Each with the number of its arrays that move.
SAMPLES = {
    "pair": (lambda i: (image(), i), 1),
    "bare": (lambda _: channels_last(), 1),
    "crops": (lambda i: ([image(), image(), torch.rand(3, 9, 9), image()[:, 1:]], i), 3),
    "nested": (lambda i: {"a": (image(), {"b": image(torch.long)}), "name": str(i)}, 2),
    "tv_tensors": (lambda _: (tv_tensors.Image(channels_last()), tv_tensors.Mask(image(torch.uint8))), 2),
    "arrays": (lambda _: (np.random.rand(*SHAPE), np.random.rand(211, 223, 3).transpose(2, 0, 1)), 2),
    "types": (lambda _: [channels_last(t) for t in (torch.bool, torch.half, torch.double, torch.cdouble)], 4),
    "channels": (lambda _: [channels_last(channels=channels) for channels in (1, 2, 4, 5)], 4),
    "from NumPy": (lambda _: torch.from_numpy(np.random.rand(211, 223, 3)).permute(2, 0, 1), 0),
    "twice": (lambda _: [image()] * 2, 0),
}


@pytest.mark.parametrize("case", SAMPLES)
def test_samples(case, moved):
    make, count = SAMPLES[case]
    same(Made(make, 7))
    assert moved == 7 * count


@pytest.mark.parametrize("path", kernels.paths())
def test_a_batch_that_is_written_past_the_cache(path, moved):
    with forced_path(path):
        same(Made(lambda _: (channels_last(), image(torch.double)), 4))
    assert moved == 8


def test_a_stream_from_its_second_batch_and_its_short_last_one(moved):
    same(Items())
    assert moved == 3 + 2


def test_fields_that_come_in_another_order(moved):
    same(Made(lambda i: {name: image() for name in ("ab" if i % 2 else "ba")}, 4))
    assert moved == 8


# How a dataset keeps hold of a sample, and how it then gets at the values.
HOLDS = {
    "the tensor": (lambda s: s[0], lambda held: held),
    "its container": (lambda s: s, lambda held: held[0]),
    "a view": (lambda s: s[0][1], lambda held: held),
    "its base": (lambda s: s[0]._base if s[0]._base is not None else s[0], lambda held: held),
    "an alias": (lambda s: s[0].detach(), lambda held: held),
    "its storage": (lambda s: s[0].untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "an array": (lambda s: s[0].numpy(), torch.from_numpy),
    "a weak reference": (lambda s: weakref.ref(s[0]), lambda held: held()),
    "a weak one to its storage": (lambda s: weakref.ref(s[0].untyped_storage()), lambda held: held()),
    "a capsule": (lambda s: torch.to_dlpack(s[0]), torch.from_dlpack),
}
ARRAY_HOLDS = {
    "the array": (lambda s: s[0], lambda held: held),
    "a view": (lambda s: s[0][1], lambda held: held),
    "a tensor": (lambda s: torch.from_numpy(s[0]), lambda held: held.numpy()),
    "a weak reference": (
        lambda s: weakref.ref(s[0] if s[0].base is None else s[0].base),
        lambda held: held(),
    ),
}


def changing_later(make, hold, reach):
    """Each sample but the first of a batch is changed while the next is made."""
    held = []

    def sample(index):
        while held:
            values = reach(held.pop())
            values.fill(1) if isinstance(values, np.ndarray) else values.fill_(1)
        made = [make(), index]
        held.extend([hold(made)] if index % 4 in (1, 2) else [])
        return made

    return Made(sample, 4)


@pytest.mark.parametrize("make", [image, channels_last])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_tensor_that_the_dataset_changes_later(make, hold, moved):
    same(changing_later(make, *HOLDS[hold]))
    assert moved == 2


@pytest.mark.parametrize("make", [lambda: np.random.rand(*SHAPE), lambda: np.random.rand(*SHAPE).T])
@pytest.mark.parametrize("hold", ARRAY_HOLDS)
def test_an_array_that_the_dataset_changes_later(make, hold, moved):
    same(changing_later(make, *ARRAY_HOLDS[hold]))
    assert moved == 2


ODD = {
    "shape": (lambda: image()[:, 1:].clone(), True),
    "type": (lambda: image(torch.uint8), False),
    "gradient": (lambda: image().requires_grad_(), True),
    "array": (lambda: np.zeros(SHAPE, np.float32), True),
    "nothing": (lambda: None, True),
    "error": (lambda: 1 / 0, True),
}


@pytest.mark.parametrize("case", ODD)
def test_one_odd_sample_in_a_batch(case, moved):
    odd, errors = ODD[case]
    same(Made(lambda index: (odd() if index == 2 else image(), index), 8), errors)
    assert moved >= 6


def test_an_array_that_torch_refuses(moved):
    same(Made(lambda _: np.random.rand(*SHAPE)[::-1], 4), errors=True)
    assert moved == 0


def test_the_users_collation_sees_the_samples_as_they_were_made(moved):
    def collate(samples):
        return default_collate(samples), [sample.stride() for sample in samples]

    same(Made(lambda _: channels_last(), 4), collate_fn=collate)
    assert moved == 0


def test_a_batch_of_torchvisions_class_stays_one(moved):
    with tv_tensors.set_return_type("TVTensor"):
        same(Made(lambda _: tv_tensors.Image(image()), 4))
    assert moved == 0


def test_the_replacement_of_a_skipped_sample_moves_too(moved):
    dataset = Made(lambda index: (torch.full(SHAPE, index + 0 / (index - 2)), index), 8)
    batches = list(potluck.DataLoader(dataset, 4, num_workers=1, on_error="skip"))
    assert all((images == labels.view(-1, 1, 1, 1)).all() for images, labels in batches)
    assert moved == 8

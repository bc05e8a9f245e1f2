"""v2's steps on a clip of bytes, against torch's loader."""

import random

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.support.image_datasets import Files
from tests.support.stores import HarshStore, fetching
from tests.support.videos import seen

F = v2.functional


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def noise(frames=3, height=90, width=120):
    return torch.randint(256, (frames, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def random_view():
    clip = noise(random.choice([1, 2, 5]), random.randrange(60, 99), random.randrange(60, 99))
    top, left, bottom, right = (random.choice([0, 0, 1, 7]) for _ in range(4))
    clip = clip[..., top : clip.shape[2] - bottom, left : clip.shape[3] - right]
    others = [clip[::2], clip[..., ::2, :], clip[..., ::2], clip.contiguous(), clip[None], clip[:, :1]]
    return random.choice([clip] * 9 + others + [tv_tensors.Video(clip), clip[:1].expand(3, -1, -1, -1)])


def random_resize(clip):
    sides = [random.choice([side, 1, *random.sample(range(2, 150), 6)]) for side in clip.shape[-2:]]
    mode = random.choice([*[F.InterpolationMode.BILINEAR, "bicubic"] * 3, F.InterpolationMode.NEAREST])
    size = random.choice([sides, sides, sides[0], [0, 5], None])
    return F.resize(clip, size, mode, antialias=random.random() < 0.9)


def to_normalized_floats(clip):
    return F.normalize(F.to_dtype(clip, torch.float32, scale=True), [0.4, 0.5, 0.6], [0.2, 0.3, 0.25])


@pytest.mark.parametrize("call", [random_resize, F.horizontal_flip, to_normalized_floats])
def test_random_views_and_arguments(call, same_through):
    stats = same_through(HarshStore(), Files(range(300), lambda _: seen(call, random_view())))
    assert stats.fused > 30


@pytest.mark.parametrize("wrap", [lambda clip: clip, tv_tensors.Video])
def test_a_recipe_runs_in_kernels(wrap, same_through):
    steps = [v2.Resize(83), v2.RandomCrop(71), v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip()]
    recipe = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.3] * 3)])
    assert same_through(HarshStore(), Files(range(4), lambda _: recipe(wrap(noise())))).fused == 16


def test_several_threads_keep_torchs_code():
    torch.set_num_threads(2)
    with fetching() as counters:
        to_normalized_floats(F.horizontal_flip(F.resize(noise(), [71, 83])))
    assert counters.fused == 0

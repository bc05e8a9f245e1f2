"""The heavy recipes through both loaders, and the corners of containers and erasures."""

import io
import random

import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck.pipeline.chains.readings import Readings
from potluck.transforms.shortcuts import draws
from tests.support.files import picture
from tests.support.image_datasets import encode, left_alone
from tests.support.parity import assert_same, describe, seed_everything
from tests.support.stores import fetching

SAMPLES = 48  # In two epochs.
both_versions = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])


@pytest.fixture
def same(image_folder, only_decodes_pooled):
    def run(chain, workers=0):
        dataset = ImageFolder(image_folder, chain)
        return assert_same(lambda cls: cls(dataset, 5, shuffle=True, num_workers=workers)).stats()

    return run


def compare(chain, image, seed=0):
    def run():
        seed_everything(seed)
        return describe(chain(image.copy())), describe(torch.get_rng_state()), random.getstate()

    expected = run()
    with fetching() as counters:
        assert run() == expected
    return counters


def recipe(t, *steps, last=()):
    to_float = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    first = [t.RandomResizedCrop(32), t.RandomHorizontalFlip()]
    return t.Compose([*first, *steps, *to_float, t.Normalize([0.4] * 3, [0.2] * 3), *last])


@both_versions
def test_a_self_supervised_recipe_is_fused_whole(same, t):
    jitter = t.RandomApply([t.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    stats = same(recipe(t, jitter, t.RandomGrayscale(0.2), t.RandomSolarize(128, 0.2)), workers=2)
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


@both_versions
def test_automatic_augmentation_and_erasure_are_fused_whole(same, t):
    policy = t.RandomChoice(
        [t.RandAugment(), t.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR)]
    )
    stats = same(recipe(t, policy, last=[t.RandomErasing(value="random")]), workers=2)
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


TIMMS_RECIPES = {
    "training": {"is_training": True, "interpolation": "random"},
    "training for the prefetcher": {"is_training": True, "use_prefetcher": True, "grayscale_prob": 0.5},
    "training with a centre crop": {"is_training": True, "train_crop_mode": "rkrc"},
    "training with a random crop": {"is_training": True, "train_crop_mode": "rkrr"},
    "evaluation": {"interpolation": "bicubic"},
    "evaluation of oblongs": {"input_size": (3, 24, 40)},
    "evaluation with a border": {"crop_mode": "border"},
}


@pytest.mark.parametrize("options", TIMMS_RECIPES.values(), ids=TIMMS_RECIPES)
def test_timms_recipes_are_fused_whole(same, options):
    from timm.data import create_transform

    stats = same(create_transform(**{"input_size": 72} | options))
    assert stats.fused >= SAMPLES
    assert stats.left_alone == {}


@both_versions
def test_known_steps_beside_an_unknown_one_in_a_container(same, t):
    stats = same(recipe(t, t.RandomApply([t.ColorJitter(hue=0.2), ImageOps.mirror], 0.5)), workers=2)
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


@both_versions
def test_a_step_that_refuses_after_its_container_has_drawn(t):
    image = picture(0)
    image.info["transparency"] = (1, 2, 3)
    counters = compare(
        t.Compose([t.RandomApply([t.Resize(20), t.RandomGrayscale(1), t.Resize(9)], 1)]), image
    )
    assert counters.left_alone == {"RandomGrayscale: the image has a transparent colour": 1}


@both_versions
def test_a_warp_too_far_for_the_kernel(t):
    chain, image = t.Compose([t.RandAugment(9, fill=9)]), picture(0, 32_100, 1)
    assert left_alone(compare(chain, image), "Pillow's transform: it has no kernel")


def test_a_container_that_holds_itself():
    loop = v1.RandomApply([v1.RandomHorizontalFlip(1)], 0.7)
    loop.transforms.append(loop)
    assert not any(compare(v1.Compose([loop]), picture(0), seed).left_alone for seed in range(5))


@both_versions
def test_an_unknown_step_that_changes_the_container_around_it(t):
    def meddle(image):
        steps[1] = t.Resize(random.randint(9, 30))
        return image

    steps = [meddle, t.Resize(5)]
    assert compare(t.Compose([t.RandomApply(steps, 1), t.PILToTensor()]), picture(0)).fused == 1


@both_versions
def test_steps_after_an_erasure_see_it(t):
    chain = t.Compose([v1.ToTensor(), t.RandomErasing(1), t.Normalize([0.4], [0.2]), t.RandomErasing(1)])
    assert compare(chain, picture(0)).fused == 2


@both_versions
@pytest.mark.parametrize(
    ("make", "owner", "name"),
    [
        (lambda t: t.RandomSolarize(9, 1), ImageOps, "solarize"),
        (lambda t: t.ColorJitter(hue=0.1), Image, "merge"),
        (lambda t: t.RandAugment(30), Image.Image, "transform"),
    ],
)
def test_a_patched_function_that_these_kernels_would_bypass(monkeypatch, t, make, owner, name):
    chain, original = t.Compose([make(t)]), getattr(owner, name)
    assert compare(chain, picture(0)).left_alone == {}
    monkeypatch.setattr(owner, name, lambda *a, **k: ImageOps.mirror(original(*a, **k)))
    compare(chain, picture(0))
    assert "have been patched" in Readings().read(chain.transforms[0]).refusal


@pytest.mark.parametrize("nudge", [-1e-12, 0, 1e-12])
def test_a_probability_that_all_but_equals_the_draw(nudge):
    """v1's RandomApply happens at a tie and v2's doesn't. Only v1's RandomInvert sees the nudge."""
    torch.manual_seed(0)
    p = torch.rand(1).item() + nudge
    assert draws.as_float32(p) == p - nudge
    for t in (v1, v2):
        for step in (t.RandomApply([t.Resize(9)], p), t.RandomInvert(p), t.RandomGrayscale(p)):
            assert compare(t.Compose([step]), picture(0)).left_alone == {}


def mirror(tensor):
    return tensor.flip(-1)


@both_versions
@pytest.mark.parametrize("container", ["RandomApply", "RandomChoice", "RandomOrder"])
def test_an_erasure_draws_before_the_container_after_it(same, t, container):
    last = [t.RandomErasing(), getattr(t, container)([t.RandomErasing(value="random"), mirror])]
    assert same(recipe(t, last=last)).fused == SAMPLES


@both_versions
def test_a_conversion_raises_before_the_container_after_it_draws(t):
    content, container = encode(picture(0), "JPEG"), t.RandomApply([mirror])
    bad_file = t.Compose([v1.ToTensor(), container]), content[:1500]
    bad_step = t.Compose([v1.ToTensor(), t.Normalize([0, 0], [1, 1]), container]), content

    def run(chain, data):
        seed_everything(0)
        with pytest.raises((OSError, RuntimeError)) as raised:
            chain(Image.open(io.BytesIO(data)))
        return str(raised.value), describe(torch.get_rng_state())

    for case in (bad_file, bad_step):
        expected = run(*case)
        with fetching():
            assert [run(*case) for _ in range(12)] == [expected] * 12  # The first runs are timed.

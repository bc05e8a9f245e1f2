"""Whatever a script does to its chain, the batches are torch's, and kernels run where they still can."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tests.support.image_datasets import left_alone
from tests.support.parity import assert_same

pytestmark = pytest.mark.usefixtures("only_decodes_pooled")

SAMPLES = 48  # In two epochs.
both_versions = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
any_workers = pytest.mark.parametrize("workers", [0, 2])


def recipe(t):
    to_float = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return [t.RandomResizedCrop(32), t.RandomHorizontalFlip(), *to_float, t.Normalize([0.4] * 3, [0.2] * 3)]


@pytest.fixture
def same(image_folder):
    def run(make_chain, workers=0, options=None, **how):
        def build(loader_class):
            dataset = ImageFolder(image_folder, make_chain())
            return loader_class(dataset, 5, shuffle=True, num_workers=workers, **(options or {}))

        return assert_same(build, **how).stats()

    return run


@both_versions
@any_workers
def test_the_training_recipe_is_fused_whole(same, t, workers):
    stats = same(lambda: t.Compose(recipe(t)), workers)
    assert (stats.fused, stats.decoded, stats.reused, stats.left_alone) == (SAMPLES, 24, 24, {})


@both_versions
@any_workers
def test_padded_crops_to_bytes_are_fused(same, t, workers):
    stats = same(lambda: t.Compose([t.RandomCrop(92, padding=4), t.CenterCrop(95), t.PILToTensor()]), workers)
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


@both_versions
@any_workers
def test_colour_jitter_is_fused(same, t, workers):
    stats = same(lambda: t.Compose([recipe(t)[0], t.ColorJitter(0.4, 0.4, 0.4), *recipe(t)[1:]]), workers)
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


@any_workers
def test_tv_tensors_that_keep_their_class(same, workers):
    with tv_tensors.set_return_type("TVTensor"):
        assert same(lambda: v2.Compose(recipe(v2)), workers).fused == SAMPLES


@any_workers
def test_samples_of_different_sizes_fail_to_stack_as_under_torch(same, workers):
    assert same(lambda: v1.Compose([v1.Resize(40), v1.ToTensor()]), workers, errors=True).fused == SAMPLES


@any_workers
def test_parts_of_a_dataset_with_different_chains(image_folder, workers):
    unscaled = [v1.Resize((32, 32)), v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)]
    parts = [ImageFolder(image_folder, v1.Compose(steps)) for steps in (recipe(v1), unscaled)]
    dataset = ConcatDataset([Subset(parts[0], range(12)), Subset(parts[1], range(12, 24))])
    loader = assert_same(lambda cls: cls(dataset, 5, shuffle=True, num_workers=workers))
    assert loader.stats().fused == SAMPLES


def test_a_sample_that_user_code_keeps_is_not_part_of_a_batch(same):
    def make_chain():
        kept = []

        def add_the_first(sample):
            kept.append(sample)
            return sample + kept[0]

        return v1.Compose([*recipe(v1), add_the_first])

    assert same(make_chain, workers=2).fused == SAMPLES


@both_versions
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_steps_changed_between_epochs(same, t, workers, persistent):
    def change(loader, epoch):
        steps = loader.dataset.transform.transforms
        if epoch == 0:
            steps[0].size, steps[1].p = (20, 24), 1.0
            steps[-1].mean[1] = 0.9
        elif epoch == 1:
            steps[0] = t.CenterCrop(17)
        else:
            loader.dataset.transform = t.Compose([t.Resize((9, 9)), t.PILToTensor()])

    options = {"persistent_workers": persistent}
    stats = same(lambda: t.Compose(recipe(t)), workers, options, epochs=4, between=change)
    assert (stats.fused, stats.left_alone) == (2 * SAMPLES, {})


@both_versions
@any_workers
def test_known_steps_on_both_sides_of_an_unknown_one(same, t, workers):
    stats = same(
        lambda: t.Compose([t.Resize(50), t.RandomRotation(20), *recipe(t), t.RandomErasing()]), workers
    )
    assert (stats.fused, stats.left_alone) == (SAMPLES, {})


def test_an_unknown_step_that_changes_the_steps_around_it(same):
    def make_chain():
        def meddle(image):
            steps[0].size, steps[2].p = random.randint(30, 60), random.random()
            steps[3] = v1.Resize((8, 8), random.choice([2, 3]))
            return image

        steps = [v1.Resize(40), meddle, v1.RandomVerticalFlip(), None, v1.ToTensor()]
        return v1.Compose(steps)

    assert same(make_chain).fused == SAMPLES


def mirrored(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def hook(t, patch):
    step = t.Resize(50)
    step.register_forward_hook(lambda module, inputs, output: mirrored(output))
    return step


def pre_hook(t, patch):
    step = t.Resize(50)
    step.register_forward_pre_hook(lambda module, inputs: mirrored(inputs[0]))
    return step


def patched_instance(t, patch):
    step = t.Resize(50)
    step.forward = mirrored
    return step


def patched_class(t, patch):
    patch(t.Resize, "forward", lambda self, image: mirrored(image))
    return t.Resize(50)


def patched_class_behind_a_decorator_of_torch(t, patch):
    patch(t.Resize, "forward", torch.no_grad()(lambda self, image: mirrored(image)))
    return t.Resize(50)


def subclass(t, patch):
    class Resize(t.Resize):
        def forward(self, image):
            return mirrored(image)

    patch(t, "Resize", Resize)
    return Resize(50)


@both_versions
@pytest.mark.parametrize(
    "alter",
    [hook, pre_hook, patched_instance, patched_class, patched_class_behind_a_decorator_of_torch, subclass],
)
def test_an_altered_step_runs_its_own_code(same, monkeypatch, t, alter):
    assert same(lambda: t.Compose([t.Resize(50), *recipe(t)]), epochs=1).left_alone == {}
    step = alter(t, monkeypatch.setattr)
    assert same(lambda: t.Compose([step, *recipe(t)])).fused == SAMPLES


def test_a_hook_on_every_module(same):
    def mirror(module, inputs, output):
        return mirrored(output) if isinstance(output, Image.Image) else None

    with torch.nn.modules.module.register_module_forward_hook(mirror):
        assert left_alone(same(lambda: v1.Compose(recipe(v1))), "Normalize: it has hooks") == SAMPLES


def test_a_hook_on_a_chain_within_the_chain(same):
    inner = v2.Compose([v2.Resize(50)])
    inner.register_forward_hook(lambda module, inputs, output: mirrored(output))
    assert same(lambda: v2.Compose([inner, *recipe(v2)])).fused == SAMPLES


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (v1.functional, "hflip", lambda image: image.rotate(90)),
        (Image.Image, "transpose", lambda image, method: image.rotate(9)),
        (torch, "rand", lambda count: torch.zeros(count)),
    ],
)
def test_a_patched_function_that_kernels_would_bypass(same, monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    stats = same(lambda: v1.Compose(recipe(v1)))
    assert (stats.fused >= 2 * SAMPLES, stats.reused) == (True, 24)  # The steps' own calls reach kernels.


def halved(function):
    """Patches a helper that returns sizes, so that the steps see a smaller image."""
    return lambda *args: [size if size <= 3 else size // 2 for size in function(*args)]


@pytest.mark.parametrize(
    ("t", "owner", "name"),
    [
        (v1, v1.functional, "get_dimensions"),
        (v1, v1._functional_pil, "get_dimensions"),
        (v2, v2._geometry, "query_size"),
        (v2, v2._utils, "get_size"),
    ],
)
def test_a_helper_that_is_patched_after_the_first_use(same, monkeypatch, t, owner, name):
    assert same(lambda: t.Compose(recipe(t)), epochs=1).left_alone == {}
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    assert left_alone(same(lambda: t.Compose(recipe(t))), "Normalize: functions of") == SAMPLES


def test_another_default_type(same):
    torch.set_default_dtype(torch.float64)
    try:
        stats = same(lambda: v1.Compose(recipe(v1)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert (stats.fused, left_alone(stats, "Normalize: torch's default type")) == (SAMPLES, SAMPLES)


class Drawn(v1.Compose):
    def __init__(self):
        pass

    @property
    def transforms(self):
        return [v1.Resize(random.randint(30, 60)), *recipe(v1)]


@pytest.mark.parametrize(
    "make_chain",
    [
        Drawn,
        lambda: v1.Compose(np.array(recipe(v1), dtype=object)),
        lambda: v1.Compose([v1.Compose(np.array(recipe(v1), dtype=object))]),
        lambda: v1.Compose([v1.Compose([]), *recipe(v1)]),
    ],
    ids=["property", "array", "nested array", "empty"],
)
def test_steps_that_are_not_in_a_plain_list(same, make_chain):
    assert left_alone(same(make_chain), "not a plain list") >= SAMPLES

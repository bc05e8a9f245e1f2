"""v2's moves of byte tensors, against torchvision: pixels, types, strides and draws."""

import itertools
import random

import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck.pipeline.chains import check
from potluck.transforms import kernels
from potluck.transforms.kernels import edits
from potluck.transforms.shortcuts import tensor_colour
from potluck.transforms.shortcuts.draws import as_float32
from potluck.transforms.shortcuts.table import RULES, V2
from tests.support.files import picture
from tests.support.image_datasets import left_alone, outcome
from tests.support.kernel_paths import forced_path
from tests.support.parity import assert_same, describe
from tests.support.random_steps import CONTAINERS, ERASURES, LEVELS, pick, side
from tests.support.stores import fetching

pytestmark = pytest.mark.filterwarnings("ignore:Scale and ratio")

ON_TENSORS = [rule for rule in RULES if rule.on_tensors]


def compare(chain, new_input, seed=0):
    def call():
        value = new_input()
        result = chain(value)
        shared = isinstance(value, torch.Tensor) and storage_of(result) == storage_of(value)
        return result, result is value, shared, value

    def run():
        torch.default_generator.manual_seed(seed)
        return outcome(call), describe(torch.get_rng_state())

    expected = run()
    with fetching() as counters:
        assert run() == expected, (seed, chain)
    assert not left_alone(counters, "differs")
    return counters


def storage_of(tensor):
    return tensor.untyped_storage().data_ptr()


def random_steps(r):
    to_float = [
        v2.ToDtype(torch.float32, scale=True),
        pick(LEVELS, V2, r),
        pick(ERASURES + ON_TENSORS, V2, r),
    ]
    ops = [pick(ON_TENSORS, V2, r) for _ in range(r.randint(1, 4))]
    if r.random() < 0.3:
        ops[-2:] = [getattr(v2, r.choice(CONTAINERS).name)(ops[-2:])]
    if r.random() < 0.3:
        ops.insert(r.randint(0, len(ops)), r.choice([v2.ToDtype(torch.uint8, True), v2.ToPureTensor()]))
    return ops + to_float[: r.randint(0, 3)]


@pytest.mark.parametrize("start", ["image", "tensor"])
def test_random_chains(start):
    cases, whole = 300, 0
    for seed in range(cases):
        r = random.Random(f"{start} {seed}")
        image = picture(seed, side(r) + r.choice([0, 40]), side(r) + r.choice([0, 40]))
        image = image.convert(r.choice(["RGB"] * 9 + ["L"]))
        maker = r.choice([v2.ToImage(), v2.PILToTensor()])
        if start == "image":
            counters = compare(v2.Compose([maker, *random_steps(r)]), image.copy, seed)
        else:
            counters = compare(v2.Compose(random_steps(r)), lambda: maker(image), seed)  # noqa: B023
        whole += counters.fused > 0 and not counters.left_alone
    assert whole > cases / 6


def test_resizes_equal_torchs_on_every_path():
    r, matched = random.Random(0), 0
    for seed in range(150):
        height, width, *size = (r.randint(2, r.choice([9, 60, 300])) for _ in range(4))
        resample = r.choice([kernels.BILINEAR, kernels.BICUBIC])
        if not kernels.can_resize_like_torch(height, width, *size, resample):
            continue
        pixels = torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed)).byte()
        expected = v2.functional.resize(pixels.permute(2, 0, 1), size, resample).contiguous()
        geometry = (0, 0, height, width), size, resample + kernels.LIKE_TORCH, (0, 0, *size), False, False
        for path in kernels.paths():
            with forced_path(path):
                kernels.render(pixels.numpy(), pixels.shape, *geometry, (out := expected * 0).numpy(), True)
            assert torch.equal(out, expected), (seed, path)
        matched += 1
    assert matched > 130


def assert_like_torch(pixels, function, kernel, factor):
    expected = function(pixels.permute(2, 0, 1), factor).permute(1, 2, 0)
    for path in kernels.paths():
        with forced_path(path):
            kernel((changed := pixels.clone()).numpy(), pixels.shape, factor)
        assert torch.equal(changed, expected), (path, function, factor)


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_colours_equal_torchs_on_every_path(stride):
    r, pixels = random.Random(0), torch.empty(256, 256, 3, dtype=torch.uint8)
    pixels[..., 1], pixels[..., 2] = torch.arange(256)[:, None], torch.arange(256)
    for red in range(0, 256, stride):
        pixels[..., 0] = red
        for turn in (r.uniform(-0.5, 0.5), r.choice([-0.5, -1e-9, 0.0, 0.5])):
            assert_like_torch(pixels, v2.functional.adjust_hue, edits.tensor_turn_hue, turn)
        for factor in (0.0, r.uniform(0, 2)):
            assert_like_torch(pixels, v2.functional.adjust_saturation, edits.tensor_saturate, factor)


def test_the_contrast_of_an_image_whose_sum_is_rounded():
    chain = v2.Compose([v2.ToImage(), v2.ColorJitter(contrast=0.9)])
    assert all(compare(chain, picture(seed, 701, 533).copy, seed).fused for seed in range(3))


def test_a_contrast_that_torch_rounds_in_two_ways():
    """A flat image's mean is one level below its own, so these factors blend to nearly a whole number."""
    cases = itertools.product(range(20, 256, 9), [as_float32(2 - k * 3e-6) for k in range(1, 9)])
    unclear = [
        (level, factor) for level, factor in cases if not tensor_colour.fade_is_exact(factor, level - 1)
    ]
    assert unclear
    for seed, (level, factor) in enumerate(unclear[:60]):
        planar = [v2.RandomGrayscale(1), v2.RandomInvert(1)] * (seed % 2)
        flat = Image.new("RGB", (9, 7), (256 - level if planar else level,) * 3)
        chain = v2.Compose([v2.ToImage(), *planar, v2.ColorJitter(contrast=(factor, factor))])
        assert compare(chain, flat.copy, seed).fused


@pytest.mark.parametrize("rule", ON_TENSORS, ids=lambda rule: rule.name)
def test_each_step_passes_its_check_on_tensors(rule):
    assert check.matches_library(getattr(v2, rule.name)(**rule.examples[0]), rule) == (True, True)


def test_blends_are_left_to_a_torch_that_rounds_otherwise(monkeypatch):
    monkeypatch.setattr(tensor_colour, "torch_rounds_once", lambda: False)
    counters = compare(v2.Compose([v2.ToImage(), v2.ColorJitter(0.4, 0.4, 0.4)]), picture(0).copy)
    assert left_alone(counters, "moving a tensor's pixels") == 3


def test_simclrs_recipe_is_fused_whole_on_tensors(image_folder):
    jitter = v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)
    steps = [
        v2.ToImage(),
        v2.RandomResizedCrop(31),
        v2.RandomHorizontalFlip(),
        jitter,
        v2.RandomGrayscale(0.2),
    ]
    dataset = ImageFolder(image_folder, v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)]))
    stats = assert_same(lambda cls: cls(dataset, 5, shuffle=True, num_workers=2)).stats()
    assert (stats.fused, stats.left_alone) == (48, {})


def test_a_weight_on_a_tie_is_left_to_the_library():
    assert not kernels.can_resize_like_torch(9, 1153, 9, 32, kernels.BICUBIC)
    counters = compare(v2.Compose([v2.ToImage(), v2.Resize((9, 32), 3)]), picture(0, 1153, 9).copy)
    assert left_alone(counters, "moving a tensor's pixels") == 1


@pytest.mark.parametrize(
    ("steps", "change"),
    [
        ([v2.Resize(20, antialias=None)], lambda tensor: tensor),
        ([v2.Resize(20)], lambda tensor: tensor.contiguous()),
        ([v2.Resize(20)], lambda tensor: tensor[:, 1:, 1:]),
        ([v2.Resize(20)], lambda tensor: tensor[None]),
        ([v2.Resize(20)], lambda tensor: tensor.float()),
        ([v2.Resize(20)], tv_tensors.Mask),
        ([v2.RandomCrop(20, padding=2)], lambda tensor: tensor),
    ],
)
def test_other_tensors_and_options_keep_the_librarys_code(steps, change):
    tensor = v2.functional.pil_to_tensor(picture(0))
    assert compare(v2.Compose(steps), lambda: change(tensor.clone())).fused == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_the_recipe_that_torchvision_recommends_is_fused_whole(image_folder, workers):
    steps = [v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), v2.RandomResizedCrop(31, antialias=True)]
    steps += [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.2])]
    dataset = ImageFolder(image_folder, v2.Compose(steps))
    stats = assert_same(lambda cls: cls(dataset, 5, shuffle=True, num_workers=workers)).stats()
    assert (stats.fused, stats.left_alone) == (48, {})


def test_an_empty_crop_raises_before_the_next_step_draws():
    steps = [v2.ToImage(), v2.RandomResizedCrop(9, (2, 3), (9, 10)), v2.RandomHorizontalFlip()]
    assert outcome(v2.Compose(steps), picture(0, 3, 40))[0][0] == "raised"
    compare(v2.Compose(steps), picture(0, 3, 40).copy)

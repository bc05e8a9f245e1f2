"""Each known step, and random chains of them, against torchvision over seeded sizes and options."""

import io
import random

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from potluck.transforms.shortcuts.table import RULES, V1, V2
from tests.support.files import picture
from tests.support.image_datasets import encode, left_alone, outcome
from tests.support.parity import describe
from tests.support.random_steps import LEVELS, MODULES, TENSOR_MAKERS, make, pick, random_chain, side
from tests.support.stores import HarshStore, fetching

pytestmark = [
    pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio"),
]


def source(r):
    """A function that gives a new, equal image each time: in memory, as an open file, or as a file's copy."""
    image = picture(r.getrandbits(32), side(r), side(r)).convert(r.choice(["RGB", "RGB", "L"]))
    image.info["note"] = "kept by some steps"
    if r.random() < 0.1:
        image.info["transparency"] = image.getpixel((0, 0))
    content = encode(image, r.choice(["JPEG", "PNG"]), dpi=(50, 50))
    return r.choice(
        [image.copy, lambda: Image.open(io.BytesIO(content)), lambda: Image.open(io.BytesIO(content)).copy()]
    )


def run(chain, new_image, seed):
    def call():
        image = new_image()
        result = chain(image)
        return result, result is image, bool(getattr(image, "tile", None)), image

    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    return outcome(call), describe(torch.get_rng_state()), random.getstate()


def compare(chain, new_image, seed=0):
    """The counters of a run whose file comes from the pool."""
    expected, store = run(chain, new_image, seed), HarshStore()
    for _ in ("empty", "warm"):
        with fetching(store) as counters:
            assert run(chain, new_image, seed) == expected, (seed, chain)
    return counters


@pytest.mark.parametrize(
    ("rule", "module"),
    [pytest.param(rule, module, id=f"{module}.{rule.name}") for rule in RULES for module in rule.modules],
)
@pytest.mark.parametrize("cases", [40, pytest.param(100, marks=pytest.mark.slow)])
def test_each_rule(rule, module, cases):
    whole = 0
    for seed in range(cases):
        r = random.Random(f"{module} {rule.name} {seed}")
        steps = [make(rule, module, r)]
        if rule in LEVELS or rule.erase:
            steps.insert(0, v1.ToTensor() if rule.name == "Normalize" else pick(TENSOR_MAKERS, module, r))
        elif (rule.op or rule.choose) and seed % 3:
            steps.append(pick(TENSOR_MAKERS, module, r))
        counters = compare(MODULES[module].Compose(steps), source(r), seed)
        assert not left_alone(counters, "differs")
        whole += not counters.left_alone and (counters.fused > 0 or not rule.op)
    assert whole > cases / 3


@pytest.mark.parametrize("modules", [[V1], [V2], [V1, V2]], ids=["v1", "v2", "mixed"])
def test_random_chains(modules):
    cases, fused = 200, 0
    for seed in range(cases):
        r = random.Random(f"{modules} {seed}")
        fused += compare(random_chain(modules, r), source(r), seed).fused > 0
    assert fused > cases / 2


@pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
def test_a_bad_file_raises_between_the_same_two_draws(t):
    content = encode(picture(0), "JPEG")[:1500]
    first_steps = [
        t.RandomCrop(30),
        t.RandomCrop(30, padding=2),
        t.RandomCrop((90, 120)),
        t.RandomResizedCrop(9),
        t.RandomVerticalFlip(),
        t.Resize((90, 120)),
        t.Resize(9),
        t.CenterCrop(200),
        t.ColorJitter(hue=0.1),
        t.RandomGrayscale(0.5),
        t.RandAugment(),
        t.AutoAugment(),
        t.RandomApply([t.RandomSolarize(9), t.RandomInvert()]),
    ]
    for seed, step in enumerate(first_steps * 3):
        chain = t.Compose([step, t.RandomHorizontalFlip(), t.RandomCrop(5), t.PILToTensor()])
        counters = compare(chain, lambda: Image.open(io.BytesIO(content)), seed)
        assert (counters.decoded, counters.left_alone) == (0, {})


@pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Resize", {"size": 20, "interpolation": InterpolationMode.NEAREST}),
        ("Resize", {"size": 20, "interpolation": InterpolationMode.LANCZOS}),
        ("Resize", {"size": 20, "antialias": False}),
        ("Resize", {"size": 20, "max_size": 20}),
        ("Resize", {"size": (20, 0)}),
        ("RandomResizedCrop", {"size": 20, "scale": (0.9, 0.1)}),
        ("RandomCrop", {"size": 200}),
        ("RandomCrop", {"size": 20, "padding": -2}),
        ("RandomCrop", {"size": 20, "padding": 2, "fill": (1, 2)}),
        ("RandomPosterize", {"bits": 9, "p": 1}),
        ("RandomAdjustSharpness", {"sharpness_factor": -1, "p": 1}),
        ("RandAugment", {"magnitude": 31}),
        ("RandAugment", {"fill": (1, 2), "num_ops": 9}),
        ("TrivialAugmentWide", {"interpolation": InterpolationMode.LANCZOS}),
        ("ColorJitter", {"contrast": (2000, 3000)}),
        ("Normalize", {"mean": [0.5], "std": [0.5]}),
    ],
    ids=str,
)
def test_options_without_a_shortcut_keep_the_librarys_result_error_or_warning(t, name, options):
    step = getattr(t, name)(**options)
    assert not left_alone(compare(t.Compose([step, t.PILToTensor()]), picture(0).copy), "differs")


def test_every_level_keeps_each_versions_own_rounding_and_strides():
    ramp = Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3)
    chains = [v1.Compose([v1.ToTensor()]), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])]
    assert [compare(chain, ramp.copy).fused for chain in chains] == [1, 1]


def test_steps_that_change_nothing_return_the_same_unread_image():
    content = encode(picture(0), "JPEG")
    chain = v2.Compose([v2.Resize((90, 120)), v2.RandomHorizontalFlip(0), v2.RandomCrop((90, 120))])
    with fetching() as counters, Image.open(io.BytesIO(content)) as image:
        assert chain(image) is image
    assert (counters.decoded, counters.left_alone) == (0, {})


@pytest.mark.parametrize("shape", [(3, 700), (700, 3), (300, 200), (200, 300)])
@pytest.mark.parametrize("target", [(20, 2), (2, 20), (190, 20), (20, 190)])
def test_resizes_in_which_the_order_of_pillows_passes_shows(shape, target):
    assert compare(v1.Compose([v1.Resize(target)]), picture(0, *shape).copy).fused == (shape[0] > 3)

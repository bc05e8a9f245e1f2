"""Each known step, and random chains of them, against torchvision over seeded sizes and options."""

import io
import random

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from potluck.steps.known import ROWS, V1, V2
from tests.support.files import picture
from tests.support.image_datasets import encode, left_alone, outcome
from tests.support.parity import describe
from tests.support.stores import HarshStore, fetching

MODULES = {V1: v1, V2: v2}
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio")


def side(r):
    return r.choice([r.randint(1, 4), r.randint(5, 40), r.randint(5, 40), r.randint(41, 90)])


def size(r):
    return r.choice([side(r), (side(r), side(r)), [side(r)]])


def filtering(r):
    return {"interpolation": r.choice([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, 2, 3])}


def resize(r):
    short = side(r)
    return r.choice([{"size": size(r)}, {"size": short, "max_size": short + side(r)}]) | filtering(r)


def random_resized_crop(r):
    scale, ratio = (sorted(r.uniform(low, high) for _ in "ab") for low, high in [(0, 1.5), (0.1, 4)])
    ranges = r.choice([{}, {"scale": scale, "ratio": ratio}, {"scale": (1, 1), "ratio": (1, 2)}])
    return {"size": size(r)} | ranges | filtering(r)


def random_crop(r):
    sides = [r.randint(0, 9) for _ in range(4)]
    return {
        "size": size(r),
        "padding": r.choice([None, None, 0, sides[0], sides[:1], sides[:2], tuple(sides)]),
        "pad_if_needed": r.random() < 0.7,
        "fill": r.choice([0, 200, 7.9, (1, 2, 250), [9]]),
    }


def flip(r):
    return {"p": r.choice([0, 1, 0.5, r.random()])}


def color_jitter(r):
    def amount():
        return r.choice([0, r.random(), r.uniform(1, 3), sorted(r.uniform(0, 4) for _ in "ab"), (0, 0)])

    return {name: amount() for name in ("brightness", "contrast", "saturation")}


def normalize(r):
    count = r.choice([1, 1, 3])
    mean, std = ([r.uniform(0.01, 2) for _ in range(count)] for _ in "ab")
    kind = r.choice([list, tuple, torch.tensor])
    return {"mean": kind(mean), "std": kind(std), "inplace": r.random() < 0.5}


OPTIONS = {
    "RandomResizedCrop": random_resized_crop,
    "Resize": resize,
    "CenterCrop": lambda r: {"size": size(r)},
    "RandomCrop": random_crop,
    "RandomHorizontalFlip": flip,
    "RandomVerticalFlip": flip,
    "ColorJitter": color_jitter,
    "ConvertImageDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.uint8, torch.float16])},
    "ToDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.int32]), "scale": r.random() < 0.7},
    "Normalize": normalize,
}


def make(row, module, r):
    options = OPTIONS[row.name](r) if row.examples != [{}] else {}
    if row.name == "Normalize" and module == V2:  # It takes no tensors.
        options |= {name: [float(value) for value in options[name]] for name in ("mean", "std")}
    return getattr(MODULES[module], row.name)(**options)


def pick(rows, module, r):
    return make(r.choice([row for row in rows if module in row.modules]), module, r)


MOVES = [row for row in ROWS if row.move]
TENSOR_MAKERS = [row for row in ROWS if row.makes_tensor]
LEVELS = [row for row in ROWS if not (row.move or row.makes_tensor)]


def source(r):
    """A function that gives a new, equal image each time: in memory, as an open file, or as a file's copy."""
    image = picture(r.getrandbits(32), side(r), side(r)).convert(r.choice(["RGB", "RGB", "L"]))
    image.info["note"] = "kept by some steps"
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
    return outcome(call), describe(torch.get_rng_state())


def compare(chain, new_image, seed=0):
    """The tally of a run whose file comes from the pool."""
    expected, store = run(chain, new_image, seed), HarshStore()
    for _ in ("empty", "warm"):
        with fetching(store) as tally:
            assert run(chain, new_image, seed) == expected, (seed, chain)
    return tally


@pytest.mark.parametrize(
    ("row", "module"),
    [pytest.param(row, module, id=f"{module}.{row.name}") for row in ROWS for module in row.modules],
)
def test_each_row(row, module):
    cases, whole = 100 if row.move else 40, 0
    for seed in range(cases):
        r = random.Random(f"{module} {row.name} {seed}")
        steps = [make(row, module, r)]
        if row in LEVELS:
            steps.insert(0, v1.ToTensor() if row.name == "Normalize" else pick(TENSOR_MAKERS, module, r))
        elif row.move and seed % 3:
            steps.append(pick(TENSOR_MAKERS, module, r))
        tally = compare(MODULES[module].Compose(steps), source(r), seed)
        assert not left_alone(tally, "differs")
        whole += tally.fused > 0 and not tally.left_alone
    assert whole > cases / 3


@pytest.mark.parametrize("modules", [[V1], [V2], [V1, V2]], ids=["v1", "v2", "mixed"])
def test_random_chains(modules):
    cases, fused = 200, 0
    for seed in range(cases):
        r = random.Random(f"{modules} {seed}")
        kinds = [MOVES] * r.randint(1, 5) + [TENSOR_MAKERS, LEVELS, LEVELS, ROWS][: r.randint(0, 4)]
        steps = [pick(rows, r.choice(modules), r) for rows in kinds]
        if r.random() < 0.2:
            steps.insert(r.randrange(len(steps)), r.choice([v1.Grayscale(), v2.RandomRotation(20)]))
        if r.random() < 0.2:
            steps[:2] = [MODULES[r.choice(modules)].Compose(steps[:2])]
        fused += compare(MODULES[r.choice(modules)].Compose(steps), source(r), seed).fused > 0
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
    ]
    for seed, step in enumerate(first_steps * 3):
        chain = t.Compose([step, t.RandomHorizontalFlip(), t.RandomCrop(5), t.PILToTensor()])
        tally = compare(chain, lambda: Image.open(io.BytesIO(content)), seed)
        assert (tally.decoded, tally.left_alone) == (0, {})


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
        ("RandomCrop", {"size": 20, "padding": 2, "padding_mode": "reflect"}),
        ("RandomCrop", {"size": 20, "padding": 2, "fill": (1, 2)}),
        ("ColorJitter", {"brightness": 0.4, "hue": 0.1}),
        ("ColorJitter", {"contrast": (2000, 3000)}),
        ("Normalize", {"mean": [0.5], "std": [0.5]}),
    ],
    ids=str,
)
def test_options_without_a_kernel_keep_the_librarys_result_error_or_warning(t, name, options):
    step = getattr(t, name)(**options)
    assert left_alone(compare(t.Compose([step, t.PILToTensor()]), picture(0).copy), f"{name}: ") == 1


def test_every_level_keeps_each_versions_own_rounding_and_strides():
    ramp = Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3)
    chains = [v1.Compose([v1.ToTensor()]), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])]
    assert [compare(chain, ramp.copy).fused for chain in chains] == [1, 1]


def test_steps_that_change_nothing_return_the_same_unread_image():
    content = encode(picture(0), "JPEG")
    chain = v2.Compose([v2.Resize((90, 120)), v2.RandomHorizontalFlip(0), v2.RandomCrop((90, 120))])
    with fetching() as tally, Image.open(io.BytesIO(content)) as image:
        assert chain(image) is image
    assert (tally.decoded, tally.left_alone) == (0, {})


@pytest.mark.parametrize("shape", [(3, 700), (700, 3), (300, 200), (200, 300)])
@pytest.mark.parametrize("target", [(20, 2), (2, 20), (190, 20), (20, 190)])
def test_resizes_in_which_the_order_of_pillows_passes_shows(shape, target):
    assert compare(v1.Compose([v1.Resize(target)]), picture(0, *shape).copy).fused == 1

"""Each step of torchvision that Pillow carries out, taken from the pool, against torchvision."""

import copy
import enum
import io
import random

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck.protocol.chains import DECODE
from tests.support.files import picture, write_image_folder
from tests.support.image_datasets import encode, outcome
from tests.support.parity import describe
from tests.support.stores import HarshStore, fetching, last_node, no_node

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding")

FILES, SIDE = 3, 12
FIXED = {"CenterCrop": [9], "Grayscale": [], "Pad": [2], "Resize": [7]}
RANDOM = {
    "AutoAugment": [],
    "ColorJitter": [0.4, 0.4, 0.4, 0.1],
    "GaussianBlur": [3],
    "RandAugment": [],
    "RandomAdjustSharpness": [2, 1],
    "RandomAffine": [20, (0.1, 0.2), (0.8, 1.2), 5],
    "RandomApply": [[v1.Resize(9), v1.Pad(1)], 1],
    "RandomAutocontrast": [1],
    "RandomChoice": [[v1.Resize(9), v1.Pad(1)]],
    "RandomCrop": [9, 2],
    "RandomEqualize": [1],
    "RandomGrayscale": [1],
    "RandomHorizontalFlip": [1],
    "RandomInvert": [1],
    "RandomOrder": [[v1.Resize(9), v1.Pad(1)]],
    "RandomPerspective": [0.5, 1],
    "RandomPosterize": [3, 1],
    "RandomResize": [5, 11],
    "RandomResizedCrop": [9],
    "RandomRotation": [30],
    "RandomShortestSize": [[7, 9], 20],
    "RandomSolarize": [100, 1],
    "RandomVerticalFlip": [1],
    "RandomZoomOut": [0, (1.5, 2), 1],
    "ScaleJitter": [(9, 9)],
    "TrivialAugmentWide": [],
}
STEPS = [
    pytest.param(t, name, id=f"{version}.{name}")
    for version, t in [("v1", v1), ("v2", v2)]
    for name in FIXED | RANDOM
    if hasattr(t, name)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("few"), FILES, 20, 16)


def make(t, name):
    return getattr(t, name)(*copy.deepcopy((FIXED | RANDOM)[name]))


@pytest.mark.parametrize(("t", "name"), STEPS)
def test_a_result_from_the_pool_leaves_the_job_as_the_step_would(same_through, folder, t, name):
    """The crop makes a new image, so that even a step that changes nothing has a result to publish."""
    store, dataset = (
        HarshStore(last_node),
        ImageFolder(folder, t.Compose([t.CenterCrop(SIDE), make(t, name)])),
    )
    _, other_seed, same_seed = (same_through(store, dataset, 1, list, seed=seed) for seed in (1, 2, 2))
    assert other_seed.steps_reused >= FILES - 1 or name in RANDOM
    assert (same_seed.steps_reused, same_seed.left_alone) == (FILES, {})


def nudged(value):
    """Values that differ from this one in one place, though not all of them are valid."""
    if isinstance(value, enum.Enum):
        members = list(type(value))
        return [members[members.index(value) - 1]]
    if isinstance(value, list | tuple):
        ends = {0, len(value) - 1} if value else ()
        return [type(value)([*value[:n], new, *value[n + 1 :]]) for n in ends for new in nudged(value[n])]
    if isinstance(value, dict):
        return [value | {key: new} for key in list(value)[:1] for new in nudged(value[key])]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1]
    if isinstance(value, float | torch.Tensor):
        return [value + 0.125]
    if isinstance(value, torch.nn.Module):
        return [v2.Identity()]
    return [torch.float16] if isinstance(value, torch.dtype) else ["edge"] if isinstance(value, str) else []


def parameters_of(step):
    return {name: value for name, value in vars(step).items() if name not in vars(torch.nn.Module())}


@pytest.mark.parametrize(
    ("t", "name"), [case for case in STEPS if any(map(nudged, parameters_of(make(*case.values)).values()))]
)
def test_a_step_with_any_attribute_changed_gives_its_new_result(t, name):
    content, step, store = encode(picture(0, 20, 16), "JPEG"), make(t, name), HarshStore(last_node)
    chain = t.Compose([t.CenterCrop(SIDE), step])

    def run():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        return outcome(lambda: chain(Image.open(io.BytesIO(content)))), describe(torch.get_rng_state())

    def hits():
        expected = run()
        with fetching(store) as counters:
            assert run() == expected, parameters_of(step)
        return counters.hits.total() - counters.hits[DECODE]

    assert [hits(), hits(), hits()] == [0, 0, 1]
    store.choose = no_node
    for attribute, value in parameters_of(step).items():
        for other in nudged(value):
            setattr(step, attribute, other)
            hits()
        setattr(step, attribute, value)
    assert hits() == 1

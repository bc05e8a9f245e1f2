"""Each step that the tables allow as a node, taken from the pool, against torchvision."""

import copy
import enum
import io
import warnings

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck.pipeline.step_keys import DETERMINISTIC, RANDOM
from potluck.protocol.chains import DECODE
from tests.support.files import picture, write_image_folder
from tests.support.image_datasets import encode, outcome
from tests.support.parity import describe
from tests.support.stores import HarshStore, fetching, last_node, no_node

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding")

FILES, SIDE = 3, 12
RANDOM_IN_V2 = {"RandomChoice", "RandomOrder"}
ARGUMENTS = {
    "CenterCrop": [9],
    "ColorJitter": [0.4, 0.4, 0.4, 0.1],
    "ConvertBoundingBoxFormat": ["XYWH"],
    "ConvertImageDtype": [torch.float64],
    "ElasticTransform": [20.0, 1.0],
    "FiveCrop": [5],
    "GaussianBlur": [3],
    "JPEG": [(20, 80)],
    "LinearTransformation": [torch.eye(3 * SIDE**2).flip(0), torch.full([3 * SIDE**2], 0.5)],
    "Normalize": [[0.4] * 3, [0.2] * 3],
    "Pad": [2],
    "RandomAdjustSharpness": [2],
    "RandomAffine": [20, (0.1, 0.2), (0.8, 1.2), 5],
    "RandomCrop": [9, 2],
    "RandomPosterize": [3],
    "RandomResize": [5, 20],
    "RandomResizedCrop": [9],
    "RandomRotation": [30],
    "RandomShortestSize": [[7, 9], 20],
    "RandomSolarize": [100],
    "Resize": [7],
    "ScaleJitter": [(9, 9)],
    "SetClampingMode": ["hard"],
    "TenCrop": [5],
    "ToDtype": [torch.float32, True],
    "UniformTemporalSubsample": [2],
}
CONTAINERS = {"Compose", "RandomApply", *RANDOM_IN_V2}
INPUTS = {
    "image": [],
    "bytes": [v1.PILToTensor()],
    "floats": [v1.ToTensor()],
}
TAKES = {
    "ConvertImageDtype": ["bytes"],
    "FiveCrop": ["image"],  # Crops of a tensor are views of it, which the pool refuses.
    "GaussianNoise": ["floats"],
    "LinearTransformation": ["floats"],
    "Normalize": ["floats"],
    "PILToTensor": ["image"],
    "RandomErasing": ["floats"],
    "TenCrop": ["image"],
    "ToPILImage": ["bytes"],
    "ToTensor": ["image"],
    "UniformTemporalSubsample": ["image"],
}
STEPS = [
    pytest.param(t, name, id=f"{version}.{name}")
    for version, t in [("v1", v1), ("v2", v2)]
    for name in sorted(DETERMINISTIC | RANDOM | (RANDOM_IN_V2 if t is v2 else set()))
    if hasattr(t, name)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("few"), FILES, 20, 16)


def make(t, name):
    arguments = [[t.Resize(9), t.Pad(1)]] if name in CONTAINERS else ARGUMENTS.get(name, [])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The transform `ToTensor")
        return getattr(t, name)(*copy.deepcopy(arguments))


def chains_ending_in(t, step):
    """The crop makes a new image, so that even a step that changes nothing has a result to publish."""
    for kind in TAKES.get(type(step).__name__, ["image", "bytes"]):
        yield t.Compose([t.CenterCrop(SIDE), *INPUTS[kind], step])


def test_the_tables_name_only_steps_that_exist():
    assert {case.values[1] for case in STEPS} == DETERMINISTIC | RANDOM | RANDOM_IN_V2


@pytest.mark.parametrize(("t", "name"), STEPS)
def test_a_result_from_the_pool_leaves_the_job_as_the_step_would(same_through, folder, t, name):
    for chain in chains_ending_in(t, make(t, name)):
        # Batches of plain tensors are sealed, and lists of samples aren't.
        collate = list if len(chain.transforms) == 2 or name == "ToPILImage" else None
        store, dataset = HarshStore(last_node), ImageFolder(folder, chain)
        _, other_seed, same_seed = (same_through(store, dataset, 1, collate, seed=s) for s in (1, 2, 2))
        assert (other_seed.steps_reused > 0) == (name in DETERMINISTIC)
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
def test_a_step_with_any_attribute_changed_is_another_node(t, name):
    content, step, store = encode(picture(0, 20, 16), "JPEG"), make(t, name), HarshStore(last_node)
    chain = next(chains_ending_in(t, step))

    def run():
        torch.default_generator.manual_seed(0)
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
            assert hits() == 0, attribute
        setattr(step, attribute, value)
    assert hits() == 1

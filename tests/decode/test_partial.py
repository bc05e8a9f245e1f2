"""A decode that the pool won't take covers only what the crop keeps, and hides no error."""

import io
import random

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from potluck.decode import jpeg as baseline
from potluck.decode.jpeg import choice
from potluck.loader.fetch.environment import environment
from potluck.transforms.shortcuts.table import V1, V2
from tests.support.files import picture
from tests.support.image_datasets import Files, encode, rgb, through, write_files
from tests.support.parity import assert_same
from tests.support.random_steps import random_chain
from tests.support.stores import HarshStore, ProfilerUntilPlanned, fetching, last_node

pytestmark = pytest.mark.skipif(baseline.unavailable() is not None, reason=str(baseline.unavailable()))

JPEG = encode(picture(0), "JPEG")
CHAIN = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])


@pytest.fixture
def parts(monkeypatch):
    """The boxes that are decoded. All else in their buffers is noise, and no decode is timed."""
    boxes, decode, rng = [], baseline.decode, np.random.default_rng(0)

    def spy(content, width, height, channels, out, box=None):
        if box:
            out[:] = rng.integers(256, size=len(out), dtype=np.uint8)
            boxes.append(box)
        return decode(content, width, height, channels, out, box)

    choice.check_decoders()
    monkeypatch.setattr(baseline, "decode", spy)
    monkeypatch.setattr(environment, "new_profiler", ProfilerUntilPlanned)
    return boxes


@pytest.fixture(params=["sealed", "own"])
def dataset_of(request, tmp_path, settle):
    def write(contents, chain=CHAIN):
        (root := tmp_path / "class").mkdir(exist_ok=True)
        paths = settle(write_files(root, {f"{n}.jpg": content for n, content in enumerate(contents)}))
        return ImageFolder(tmp_path, chain) if request.param == "sealed" else through(chain, paths)

    return write


def full_store():
    store = HarshStore()
    store.full = store.has_plan = True
    return store


@pytest.mark.parametrize("full", [True, False])
def test_only_what_the_pool_would_take_is_decoded_whole(same_through, dataset_of, parts, full):
    store = full_store()
    store.full = full
    assert same_through(store, dataset_of([JPEG + b"1", JPEG + b"2"])).decoded == 2
    assert (len(parts), bool(store.values)) == (2 * full, not full)


def test_without_a_pool(dataset_of, parts):
    dataset = dataset_of([JPEG], v1.Compose([v1.CenterCrop((10, 20)), v1.ToTensor()]))
    assert assert_same(lambda cls: cls(dataset, **({"share": "none"} if "potluck" in cls.__module__ else {})))
    assert parts == [(40, 50, 10, 20)] * 2


def test_a_decode_that_a_node_replaces(same_through, dataset_of, parts):
    files = [JPEG + bytes([n]) for n in range(4)]
    dataset = dataset_of(files, v1.Compose([v1.Resize(40), v1.CenterCrop(20), v1.ToTensor()]))
    store = HarshStore(lambda steps: last_node(steps[:2]), withhold_decodes=True)
    same_through(store, dataset)
    assert len(parts) == 3
    assert all(height * width < 120 * 90 / 2 for _, _, height, width in parts)
    assert same_through(store, dataset, epochs=2).decoded == 0


@pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio")
def test_random_chains(same_through, dataset_of, parts):
    chain, cases = v1.Compose([]), 80
    dataset = dataset_of([encode(picture(n), "JPEG", subsampling=n) for n in range(3)], chain)
    for seed in range(cases):
        chain.transforms = random_chain([V1, V2], random.Random(seed)).transforms
        same_through(full_store(), dataset, errors=None, seed=seed)
    assert len(parts) > cases / 4


def test_damage_before_inside_and_after_the_crop(same_through, dataset_of, parts):
    places = range(700, len(JPEG) - 2, (len(JPEG) - 700) // 6)
    scrambled = [JPEG[:at] + b"\xff\0" * 4 + JPEG[at:] for at in places]
    broken = [JPEG[:-2], JPEG[:-40], JPEG[:-40] + b"\xff\xc3\0\2" + JPEG[-40:]]
    dataset = dataset_of(scrambled + broken, v1.Compose([v1.RandomCrop(20), v1.ToTensor()]))
    same_through(full_store(), dataset, errors=True)
    assert len(parts) == len(scrambled)


def test_images_that_are_used_twice_are_decoded_whole_from_then_on(same_through, tmp_path, parts):
    def two_views(path):
        image = rgb(path)
        return CHAIN(image), CHAIN(image), np.asarray(image)

    same_through(full_store(), Files(write_files(tmp_path, {"a.jpg": JPEG}) * 4, two_views))
    assert len(parts) == 1


def test_an_image_that_outlives_the_fetch_has_all_of_its_pixels(parts):
    with fetching(full_store()):
        CHAIN(image := Image.open(io.BytesIO(JPEG)).convert("RGB"))
    assert (len(parts), image.tobytes()) == (1, Image.open(io.BytesIO(JPEG)).tobytes())

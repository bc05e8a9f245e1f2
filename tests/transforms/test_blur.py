"""The blur against torchvision, above all where a sum lies on a rounding tie or close to one."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from potluck.transforms import kernels
from potluck.transforms.kernels import edits
from potluck.transforms.shortcuts import blur
from tests.support.files import picture
from tests.support.image_datasets import left_alone
from tests.support.kernel_paths import forced_path
from tests.support.stores import fetching

both_versions = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])


@pytest.fixture(autouse=True)
def unprobed(monkeypatch):
    monkeypatch.setattr(blur, "probes", blur.Probes())


def compare(step, image):
    """The counters of the last path."""
    chain = v1.Compose([step])
    torch.default_generator.manual_seed(0)
    expected = chain(image).tobytes()
    for path in kernels.paths():
        torch.default_generator.manual_seed(0)
        with forced_path(path), fetching() as counters:
            assert chain(image).tobytes() == expected, (step, path)
    return counters


def skip_unless_used(t):
    if reasons := compare(t.GaussianBlur(23), picture(0, 48, 40)).left_alone:
        pytest.skip(f"this build of torch keeps its own blur: {reasons}")


@both_versions
def test_boards_whose_every_sum_is_almost_a_tie(t):
    """Two levels an odd distance apart blur to half way between them, so the last bits decide."""
    skip_unless_used(t)
    r, (rows, columns) = random.Random(0), np.indices((40, 48))
    for _ in range(30):
        dark = np.array(r.choices(range(200), k=3))
        squares = r.choice([rows + columns, rows, columns])[..., None] % 2
        image = Image.fromarray((dark + squares * r.choice([1, 1, 3, 55])).astype(np.uint8))
        assert compare(t.GaussianBlur(23, r.uniform(0.8, 2.5)), image).left_alone == {}


@both_versions
def test_photos_at_many_strengths(t):
    skip_unless_used(t)
    for seed, sigma in enumerate(np.geomspace(0.01, 20, 30).tolist()):
        assert compare(t.GaussianBlur(23, sigma), picture(seed, 48, 40)).left_alone == {}


def test_a_convolution_with_another_order_keeps_the_librarys_code(monkeypatch):
    skip_unless_used(v1)
    match = edits.sums_match

    def one_sum_differs(*arguments):
        sums = arguments[-1].copy()
        sums[-1, -1, -1] = np.nextafter(sums[-1, -1, -1], np.float32(0))
        return match(*arguments[:-1], sums)

    monkeypatch.setattr(edits, "sums_match", one_sum_differs)
    assert left_alone(compare(v1.GaussianBlur(9), picture(0)), "in another order") == 1


def test_each_setting_of_torch_is_probed_apart():
    skip_unless_used(v1)
    with torch.autocast("cpu"):
        assert left_alone(compare(v1.GaussianBlur(23), picture(0, 48, 40)), "in another order") == 1
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        compare(v1.GaussianBlur(23), picture(0, 48, 40))


def test_images_of_many_sizes_are_not_all_probed(monkeypatch):
    skip_unless_used(v1)
    monkeypatch.setattr(blur.probes, "credit", 0)
    assert left_alone(compare(v1.GaussianBlur(23), picture(0)), "too many different sizes") == 1
    assert compare(v1.GaussianBlur(23), picture(1, 48, 40)).left_alone == {}

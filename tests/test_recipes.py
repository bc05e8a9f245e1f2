"""The recipes of the benchmark give torch's batches, by the fast paths."""

import pytest

from benchmarks.recipes import RECIPES
from tests.support.files import write_image_folder
from tests.support.parity import assert_same

FILES, EPOCHS = 8, 3
WITHOUT_KERNELS = {"albumentations", "detection", "pillow", "segmentation", "weights"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("photos"), FILES, 200, 150)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_torchs_batches(name, photos, tmp_path):
    pytest.importorskip(RECIPES[name].package)
    dataset, arguments = RECIPES[name].build(photos, tmp_path)
    arguments = arguments | {"batch_size": 2, "num_workers": 2}
    stats = assert_same(lambda loader_class: loader_class(dataset, **arguments), epochs=EPOCHS).stats()
    assert stats.decoded
    assert stats.reused >= FILES
    assert stats.fused or name in WITHOUT_KERNELS

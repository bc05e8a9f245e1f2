"""The pool is filled only where that pays, and keeps the index of each JPEG that it has no room for."""

import io
import itertools
import time

import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import potluck
from potluck.client import store
from potluck.decode.jpeg import choice, unavailable
from tests.support.files import write_image_folder
from tests.support.image_datasets import Files
from tests.support.neighbours import small_server
from tests.support.parity import assert_same

FILES, DECODED = 40, 300 * 200 * 3
CHAIN = v1.Compose([v1.RandomResizedCrop(16), v1.ToTensor()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("filling"), FILES, 300, 200)


@pytest.fixture(autouse=True)
def allowance_of_two_photos(monkeypatch):
    monkeypatch.setattr(store, "_FIRST_ALLOWANCE", 2 * DECODED)


def reused_by_epoch(loader, epochs, step_s=0):
    totals = [0]
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_s)
        totals.append(loader.stats().reused)
    return [after - before for before, after in itertools.pairwise(totals)]


def test_a_first_pass_publishes_little_and_the_second_fills_the_pool(folder):
    assert reused_by_epoch(potluck.DataLoader(ImageFolder(folder, CHAIN), 4), 3) == [0, 2, FILES]


def test_a_later_job_fills_it_in_its_first_epoch(folder):
    epochs = [reused_by_epoch(potluck.DataLoader(ImageFolder(folder, CHAIN), 4), 1) for _ in range(3)]
    assert epochs == [[0], [2], [FILES]]


def test_workers_that_wait_for_the_trainer_fill_it_in_the_first_pass(folder):
    loader = potluck.DataLoader(ImageFolder(folder, CHAIN), 2, num_workers=1)
    assert reused_by_epoch(loader, 2, step_s=0.05)[1] > FILES / 2


def test_an_epoch_that_repeats_its_samples_fills_it(folder):
    loader = potluck.DataLoader(ImageFolder(folder, CHAIN), 4, sampler=[*range(FILES)] * 3)
    assert reused_by_epoch(loader, 1) == [2 + FILES]


@pytest.mark.skipif(unavailable() is not None, reason=str(unavailable()))
@pytest.mark.parametrize("kind", ["sealed", "own", "in memory"])
def test_later_epochs_decode_from_indexes_although_the_pool_is_full(folder, home, monkeypatch, settle, kind):
    def spy(content, mode, size, box, index):
        result = decode(content, mode, size, box, index)
        indexed.append(result[1] is index)
        return result

    decode, indexed, paths = choice.decode_indexed, [], settle(sorted(folder.glob("*/*")))
    monkeypatch.setattr(choice, "decode_indexed", spy)
    monkeypatch.setattr(store, "_FIRST_ALLOWANCE", FILES * DECODED)
    small_server(home, monkeypatch, FILES * DECODED // 4)
    files = [io.BytesIO(path.read_bytes()) for path in paths] if kind == "in memory" else paths
    dataset = ImageFolder(folder, CHAIN) if kind == "sealed" else Files(files, lambda f: CHAIN(Image.open(f)))
    stats = assert_same(lambda cls: cls(dataset, 4), epochs=3).stats()
    assert (len(indexed), sum(indexed)) == (stats.decoded, stats.decoded - FILES)
    assert 0 < stats.reused < FILES

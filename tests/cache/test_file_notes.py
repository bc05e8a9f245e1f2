"""A pooled file is known by its status, without being read again, for just as long as that is safe."""

import os
import time
from pathlib import Path

import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from potluck.machine.timeouts import timeouts
from tests.support.files import picture
from tests.support.image_datasets import Files, encode, everything, padded, rgb, write_files, write_odd_images
from tests.support.parity import describe
from tests.support.stores import HarshStore, fetching, last_node, no_node

SIZE = 200_000
CHAIN = v1.Compose([v1.Resize((20, 20)), v1.PILToTensor()])
both_formats = pytest.mark.parametrize("kind", ["JPEG", "PNG"])
either_plan = pytest.mark.parametrize("choose", [no_node, last_node])


def version(number, kind="JPEG"):
    """All JPEG versions have one length and begin alike, so that only their times tell them apart."""
    image = picture(0, 240, 180)
    image.paste((number * 80, 0, 0), (0, 150, 240, 180))
    return encode(image, "PNG") if kind == "PNG" else encode(image, "JPEG", quality=99).ljust(SIZE, b"\0")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "class").mkdir()
    return tmp_path / "class" / "photo.jpg"


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def share_read(store, path):
    """Of the file, in getting the right sample."""
    expected = describe(CHAIN(rgb(path)))
    with fetching(store), open(path, "rb", buffering=4096) as file:  # Python 3.14's own buffer is 128 KiB.
        before = bytes_read()
        sample = CHAIN(Image.open(file).convert("RGB"))
        after = bytes_read()
    assert describe(sample) == expected
    return (after - before) / path.stat().st_size


@both_formats
@either_plan
def test_a_pooled_file_is_not_read_in_full_again(path, settle, kind, choose):
    path.write_bytes(version(0, kind))
    settle([path])
    store = HarshStore(choose, withhold_decodes=True)
    first, *later = [share_read(store, path) for _ in range(3)]
    assert max(later) < 0.25 < 1 <= first


def test_a_file_is_read_again_once_its_value_has_left_the_pool(path, settle):
    path.write_bytes(version(0))
    settle([path])
    share_read(store := HarshStore(), path)
    del store.values[max(store.values, key=lambda key: len(store.values[key]))]
    assert share_read(store, path) >= 1 > share_read(store, path)


@pytest.mark.parametrize("recent", ["changed", "modified"])
def test_a_time_too_recent_is_not_trusted(path, settle, monkeypatch, recent):
    path.write_bytes(version(0))
    os.utime(path, (1e9, 1e9 if recent == "changed" else time.time() + 3600))
    settle([path])
    if recent == "changed":
        monkeypatch.setattr(timeouts, "file_settle_s", 3600)
    store = HarshStore()
    assert min(share_read(store, path) for _ in range(3)) >= 1


def rewrite(path, content):
    with open(path, "r+b") as file:
        file.write(content)


def replace(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def delete_and_write(path, content):
    path.unlink()
    path.write_bytes(content)


def point_elsewhere(path, content):
    target = path.parent.with_name("elsewhere")
    target.write_bytes(content)
    path.unlink()
    path.symlink_to(target)


def dataset_of(path, sealed):
    return ImageFolder(path.parents[1], CHAIN) if sealed else Files([path], lambda path: CHAIN(rgb(path)))


@either_plan
@pytest.mark.parametrize("sealed", [False, True], ids=["own dataset", "ImageFolder"])
@pytest.mark.parametrize("change", [rewrite, replace, delete_and_write, point_elsewhere])
def test_other_content_of_the_same_size_and_time(same_through, settle, path, change, sealed, choose):
    path.write_bytes(version(0))
    os.utime(path, (1e9, 1e9))
    settle([path])
    dataset, store = dataset_of(path, sealed), HarshStore(choose, withhold_decodes=True)
    assert same_through(store, dataset, epochs=3).decoded == 1
    change(path, version(1))
    os.utime(path, (1e9, 1e9))
    settle([path])
    assert same_through(store, dataset, epochs=2).decoded == 1


@either_plan
@pytest.mark.parametrize("sealed", [False, True], ids=["own dataset", "ImageFolder"])
@pytest.mark.parametrize(
    "leave", [lambda path: None, Path.touch, Path.mkdir], ids=["none", "empty", "folder"]
)
def test_a_deleted_file_raises_what_it_would(same_through, settle, path, leave, sealed, choose):
    path.write_bytes(version(0))
    settle([path])
    dataset, store = dataset_of(path, sealed), HarshStore(choose)
    assert same_through(store, dataset, epochs=3).reused == 2
    path.unlink()
    leave(path)
    assert same_through(store, dataset, errors=True).reused == 0


@pytest.mark.parametrize("put_off", [False, True])
def test_odd_images_are_whole_without_being_read(same_through, settle, tmp_path, put_off):
    def opened(path):
        with Image.open(path) as image:
            return CHAIN(image), everything(image)

    contents = {path.name: padded(path.read_bytes()) for path in write_odd_images(tmp_path)}
    dataset = Files(settle(write_files(tmp_path, contents)), opened)
    store = HarshStore(last_node if put_off else no_node)
    assert same_through(store, dataset, 25, epochs=2).decoded == len(dataset)
    if put_off:
        store.drop_values_over(2000)
    # The file of one pixel and the bilevel one have decodes that are too small to be dropped.
    assert same_through(store, dataset, 25).decoded == (len(dataset) - 2 if put_off else 0)

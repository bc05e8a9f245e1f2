"""A file that was read ahead stands in for the dataset's own open, and looks no different."""

import fcntl
import os
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import soundfile
import torchvision
from PIL import Image
from torchvision import datasets, transforms

import potluck
from tests.support.file_datasets import COUNT, Listed, loading, pixels, write_files
from tests.support.parity import assert_same

PROBED = 2  # Samples that each worker loads before it starts to read ahead.


def through_open(path):
    with open(path, "rb") as file:
        return pixels(file)


@potluck.shared
def marked(path):
    return np.load(path) * 2


def folder_of(root, *steps):
    chain = transforms.Compose([*steps, transforms.RandomResizedCrop(32), transforms.ToTensor()])
    return datasets.ImageFolder(root, chain, is_valid_file=lambda path: path.endswith("jpg"))


WAYS = {
    "sealed folder": folder_of,
    "folder": lambda root: folder_of(root, lambda image: image),
    "Image.open": Listed,
    "Image.open of a Path": lambda root: Listed(root, lambda path: pixels(Path(path)), "png"),
    "open": lambda root: Listed(root, through_open),
    "cv2": lambda root: Listed(root, lambda path: cv2.imread(path)),
    "cv2, not pooled": lambda root: Listed(root, lambda path: cv2.imread(path), "bmp"),
    "torchvision": lambda root: Listed(root, torchvision.io.decode_image),
    "flac": lambda root: Listed(root, soundfile.read, "flac"),
    "wav": lambda root: Listed(root, lambda path: soundfile.read(Path(path), dtype="int16"), "wav"),
    "marked": lambda root: Listed(root, marked, "npy"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"), suffixes=("jpg", "png", "bmp", "flac", "wav", "npy"))


@pytest.mark.parametrize("way", WAYS)
def test_the_batches_are_torchs(way, root, always):
    loader = assert_same(loading(WAYS[way](root)))
    assert loader.stats().read_ahead >= 2 * (COUNT - 3 * PROBED)  # An import may write, and cost a probe.


@pytest.mark.parametrize(("options", "ways"), [((), WAYS.keys()), (["direct"], ["open", "wav"])])
def test_on_slow_storage_it_starts_by_itself_and_no_file_is_opened_again(root, mount, options, ways):
    slow = mount(root, *options)
    for way in ways:
        before = len(slow.opened())
        loader = potluck.DataLoader(WAYS[way](slow.folder), 8, num_workers=1)
        list(loader)
        assert loader.stats().read_ahead >= COUNT - 8, way
        opens = Counter(slow.opened()[before:])
        assert [count for name, count in opens.items() if name >= "all/008"] == [1] * (COUNT - 8), way


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("npy", lambda path: np.load(path)),
        ("bmp", lambda path: cv2.imread(path)),
        ("wav", lambda path: soundfile.read(path)),
    ],
)
def test_the_files_that_a_marked_function_finds_itself(root, always, suffix, read):
    load = potluck.shared(lambda name: read(name + suffix))
    stats = assert_same(loading(Listed(root, load, ""))).stats()
    assert (stats.computed, stats.reused + stats.rechecked, stats.left_alone) == (COUNT, COUNT, {})
    assert stats.read_ahead >= 2 * (COUNT - 3 * PROBED)  # For misses, and then for hits.


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2, "persistent_workers": True},
        {"batch_size": None},
        {"share": "none"},
    ],
    ids=str,
)
def test_other_settings_read_ahead_too(root, always, options):
    def build(cls):
        given = {name: it for name, it in options.items() if name != "share" or cls is potluck.DataLoader}
        return loading(Listed(root), **given)(cls)

    assert assert_same(build).stats().read_ahead >= 2 * (COUNT - PROBED)


def test_the_file_object_is_what_open_gives(root, always):
    def describe(path):
        with open(path, "rb") as file:
            fd, status = file.fileno(), os.fstat(file.fileno())
            seen = [type(file), type(file.raw), file.name, file.mode, file.tell(), os.get_inheritable(fd)]
            seen += [fcntl.fcntl(fd, fcntl.F_GETFL), os.readlink(f"/proc/self/fd/{fd}"), vars(file.raw)]
            seen += [status.st_ino, status.st_mtime_ns, open, Image.open(file).convert("L").size]
            fcntl.flock(file, fcntl.LOCK_EX)
        with open(path, "rb") as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)  # No copy of the descriptor has kept the lock.
            return repr([*seen, again.read(4)])

    assert assert_same(loading(Listed(root, describe))).stats().read_ahead == 2 * (COUNT - PROBED)


@pytest.mark.parametrize("load", [pixels, lambda path: repr(cv2.imread(path)), soundfile.read])
def test_a_bad_file_gives_the_librarys_own_error(tmp_path, always, load):
    suffix = "wav" if load is soundfile.read else "jpg"
    dataset = Listed(write_files(tmp_path, suffixes=[suffix]), load, suffix)
    for number in (9, 20, 30, 40):
        os.remove(dataset.paths[number])
    Path(dataset.paths[20]).write_bytes(b"no such format" * 99)
    Path(dataset.paths[30]).touch()
    os.mkdir(dataset.paths[40])
    loader = assert_same(loading(dataset, batch_size=4, shuffle=False, num_workers=0), errors=None)
    assert loader.stats().read_ahead > 0


def test_part_of_a_file_is_not_read_ahead(root, always):
    for suffix, load in (("wav", lambda it: soundfile.read(it, 99)), ("jpg", lambda it: Image.open(it).size)):
        assert assert_same(loading(Listed(root, load, suffix)), epochs=1).stats().read_ahead == 0


def test_a_file_of_many_pages_is_not_read_whole_for_each(tmp_path, always):
    pages = [Image.new("L", (64, 64), number) for number in range(16)]
    pages[0].save(stack := tmp_path / "stack.tiff", save_all=True, append_images=pages[1:])

    def load(path):
        with Image.open(stack) as image:
            image.seek(int(Path(path).stem))
            return np.array(image.convert("RGB"))

    assert assert_same(loading(Listed(tmp_path, load, count=16))).stats().read_ahead == 0


def test_a_fast_disk_is_left_alone_although_the_samples_wait(root):
    def load(path):
        time.sleep(0.002)
        return pixels(path)

    assert assert_same(loading(Listed(root, load)), epochs=1).stats().read_ahead == 0


def test_the_setting_switches_it_off(root, always, monkeypatch):
    monkeypatch.setenv("POTLUCK_READ_AHEAD", "0")
    assert assert_same(loading(Listed(root)), epochs=1).stats().read_ahead == 0
    for wrong in ("much", "10%"):
        monkeypatch.setenv("POTLUCK_READ_AHEAD", wrong)
        with pytest.raises(ValueError, match="POTLUCK_READ_AHEAD"):
            iter(potluck.DataLoader(Listed(root)))

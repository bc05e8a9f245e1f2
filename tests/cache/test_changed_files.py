"""Files whose content changes while their status doesn't, through every way of reading that is pooled."""

import contextlib
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import soundfile
from PIL import Image
from torchvision import io as vision
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from potluck import DataLoader, shared
from potluck.cache import files
from potluck.machine import fault_points, filesystems
from potluck.machine.timeouts import timeouts
from potluck.memo import calls
from tests.support.files import picture
from tests.support.image_datasets import Files, encode, rgb
from tests.support.mounts import mounted, mounted_by_fuse
from tests.support.stores import HarshStore, fetching, last_node, no_node

CHAIN = v1.Compose([v1.Resize((20, 20)), v1.PILToTensor()])
PHOTO = Path("class", "photo.jpg")
READERS = {
    "Pillow": lambda path: Files([path], lambda path: CHAIN(rgb(path))),
    "ImageFolder": lambda path: ImageFolder(path.parents[1], CHAIN),
    "OpenCV": lambda path: Files([str(path)], lambda path: cv2.imread(path)),
    "torchvision": lambda path: Files([str(path)], vision.decode_image),
    "shared": lambda path: Files([path], shared(lambda path: np.fromfile(path, np.uint8))),
}


def version(number, size=(240, 180), length=60_000):
    """All versions have one length, and the same first 3 kB."""
    return encode(picture(number, *size), "JPEG", icc_profile=bytes(3144)).ljust(length, b"\0")


def write_photo(root, number, length=60_000):
    (root / PHOTO.parent).mkdir(parents=True, exist_ok=True)
    (root / PHOTO).write_bytes(version(number, length=length))
    return root / PHOTO


@pytest.fixture(autouse=True)
def old_times_and_no_rechecks(monkeypatch):
    monkeypatch.setattr(timeouts, "file_settle_s", -10)
    monkeypatch.setattr(calls.SharedCall, "has_passed", lambda *_: True)
    monkeypatch.setattr(timeouts, "slow_key_s", float("inf"))


@pytest.fixture(params=READERS)
def read(request, same_through):
    """Compares two epochs over one file with torch's. The second must come from the pool."""
    store = HarshStore()

    def run(path):
        assert same_through(store, READERS[request.param](path), epochs=2).reused >= 1

    return run


@contextlib.contextmanager
def folder_on(kind, tmp_path):
    if kind == "overlay":
        layers = {name: tempfile.mkdtemp(dir=tmp_path) for name in ("lowerdir", "upperdir", "workdir")}
        options = ",".join(f"{name}={folder}" for name, folder in layers.items())
        with mounted(tmp_path / "merged", "-t", "overlay", "-o", options, "overlay") as root:
            yield root
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if kind == "tmpfs" else tmp_path) as root:
            yield Path(root)


def write_back_and_evict(path):
    with path.open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("clean", [False, True], ids=["dirty", "written back"])
@pytest.mark.parametrize("kind", ["disk", "tmpfs", "overlay"])
def test_a_write_through_a_mapping(read, tmp_path, kind, clean):
    with folder_on(kind, tmp_path) as root:
        path = write_photo(root, 0)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:] = version(0)
            if clean:
                mapping.flush()
            age(path)
            read(path)
            mapping[:] = version(1)
        write_back_and_evict(path)
        read(path)


def age(path):
    """Waits until a new write would get a later time than the file has."""
    clock = path.with_name("clock")
    while clock.touch() or clock.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        pass
    clock.unlink()


def test_a_large_file_that_changes_between_being_hashed_and_being_read(same_through, monkeypatch):
    def write_large(number):
        return write_photo(root, number, length=(4 << 20) + 50_000)

    store, pending = HarshStore(), []
    monkeypatch.setitem(
        fault_points.hooks, "large file hashed", lambda: pending and write_large(pending.pop())
    )
    with folder_on("tmpfs", None) as root:
        dataset = READERS["ImageFolder"](write_large(2))
        same_through(store, dataset)
        write_large(0)
        pending.append(1)
        assert len(list(DataLoader(dataset))) == 1
        assert not pending
        write_large(0)
        assert same_through(store, dataset, epochs=2).reused >= 1


def test_pages_that_may_not_be_counted_are_written_back(read, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "_SYS_CACHESTAT", -1)
    path = write_photo(tmp_path / "folder", 0)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = version(0)
        age(path)
        read(path)
        mapping[:] = version(1)
    read(path)


def test_another_fuse_mount_with_the_same_statuses(read, tmp_path):
    for number in (0, 1):
        write_photo(tmp_path / "source", number)
        with mounted_by_fuse(tmp_path / "mount", tmp_path / "source") as root:
            read(root / PHOTO)


def test_another_disk_image_with_the_same_statuses(read, tmp_path):
    if not shutil.which("mkfs.ext4"):
        pytest.skip("mkfs.ext4 is missing")
    write_photo(source := tmp_path / "source", 0)
    subprocess.run(["mkfs.ext4", "-q", "-d", source, disk := tmp_path / "disk", "2M"], check=True)
    table = b"\xff\xdb\0\x43\0"  # The start of the first quantisation table.
    first = disk.read_bytes()
    assert first.count(table + b"\x08") == 1
    for content in (first, first.replace(table + b"\x08", table + b"\x04")):
        disk.write_bytes(content)
        with mounted(tmp_path / "mount", "-o", "loop,ro", disk) as root:
            (links := Path(tempfile.mkdtemp(dir=tmp_path)) / PHOTO).parent.mkdir()
            links.symlink_to(root / PHOTO)  # `ImageFolder` would take lost+found for a class.
            read(links)


@pytest.mark.parametrize("choose", [no_node, last_node])
def test_a_file_that_is_written_back_later_stays_pooled(same_through, tmp_path, choose):
    path = write_photo(tmp_path / "folder", 0)
    dataset, store = READERS["ImageFolder"](path), HarshStore(choose, withhold_decodes=True)
    same_through(store, dataset, epochs=3)
    write_back_and_evict(path)
    store.full = True
    assert same_through(store, dataset, epochs=2).reused == 2


@pytest.mark.parametrize("kind", ["disk", "tmpfs"])
def test_a_file_with_no_proof_is_not_parsed_again(same_through, tmp_path, parsed, kind):
    with folder_on(kind, tmp_path) as root:
        dataset = READERS["ImageFolder"](write_photo(root, 0))
        same_through(store := HarshStore(), dataset)
        parsed.clear()
        assert (same_through(store, dataset).reused, parsed) == (1, [])


def test_a_file_that_changes_between_opening_and_loading_misleads_nobody(same_through, tmp_path):
    path, store = write_photo(tmp_path / "folder", 0), HarshStore()
    with fetching(store), Image.open(path) as image, contextlib.suppress(OSError):
        path.write_bytes(version(1, (200, 160)))  # A larger one makes Pillow 12 overrun its own memory.
        image.load()
    same_through(store, READERS["ImageFolder"](path), epochs=2)


def test_a_file_that_changes_while_it_is_read_raises(tmp_path, settle):
    (path,) = settle([write_photo(tmp_path, 0)])
    with path.open("rb") as opened:
        file = files.File(opened.fileno())
        path.write_bytes(version(1))
        with pytest.raises(OSError, match="changed while it was read"):
            file.pooled_digest(store := HarshStore())
    assert not store.values


@pytest.mark.parametrize("kind", ["disk", "tmpfs"])
def test_a_file_too_large_to_hash_is_shared_only_by_a_proof(same_through, tmp_path, settle, kind):
    store = HarshStore()
    with folder_on(kind, tmp_path) as root:
        os.truncate(path := write_photo(root, 0), 257 << 20)
        dataset = Files([path], shared(lambda path: np.fromfile(path, np.uint8, 60_000)))
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 60_000) as mapping:
            for number in (0, 1):
                mapping[:] = version(number)
                assert same_through(store, dataset, epochs=2).reused == 0
        if kind == "disk":
            settle([path])
            assert same_through(store, dataset, epochs=2).reused == 1


IMREAD = cv2.imread.__wrapped__ if hasattr(cv2.imread, "__wrapped__") else cv2.imread
SECOND_FILES = {
    "imread": lambda path: cv2.imread(path + ".jpg"),
    "imread of a Path": lambda path: cv2.imread(filename=Path(path + ".jpg")),
    "imread of NumPy's string": lambda path: cv2.imread(np.str_(path + ".jpg")),
    "imread by another name": lambda path: IMREAD(path + ".jpg"),
    "decode_image": lambda path: vision.decode_image(path + ".jpg"),
    "read_file": lambda path: vision.read_file(path + ".jpg"),
    "Pillow": lambda path: np.array(Image.open(path + ".jpg").convert("L")),
    "soundfile": lambda path: soundfile.read(path + ".flac"),
    "soundfile of bytes": lambda path: soundfile.read(path.encode() + b".flac"),
}


def write_second_files(folder, number):
    (folder / "first").write_text("the same")
    (folder / "first.jpg").write_bytes(version(number))
    soundfile.write(folder / "first.flac", np.full(100, number / 2), 8000)


@pytest.mark.parametrize("function", SECOND_FILES.values(), ids=SECOND_FILES)
def test_a_second_file_of_a_shared_function(same_through, tmp_path, function):
    dataset, store = Files([str(tmp_path / "first")], shared(function)), HarshStore()
    for number in (0, 1):
        write_second_files(tmp_path, number)
        assert same_through(store, dataset).computed == 1


def test_a_second_file_with_the_first_ones_inode_number(same_through, tmp_path):
    (source := tmp_path / "source").mkdir()
    dataset, store = Files([f"{tmp_path}/mount/first"], shared(SECOND_FILES["Pillow"])), HarshStore()
    for number in (0, 1):
        write_second_files(source, number)
        with mounted_by_fuse(tmp_path / "mount", source):
            assert same_through(store, dataset).computed == 1


@pytest.mark.parametrize(
    "function", [IMREAD, lambda path: cv2.imread(path), lambda path: vision.decode_image(path).clone()]
)
def test_a_decoder_may_open_the_file_that_the_function_was_given(same_through, tmp_path, function):
    dataset = Files([str(write_photo(tmp_path, 0))], shared(function))
    assert same_through(HarshStore(), dataset, epochs=2).reused == 1


LATE_IMPORT = """
import sys, potluck
from tests.support.stores import HarshStore, fetching

@potluck.shared
def mask_of(path):
    import cv2
    return cv2.imread(path + ".jpg")

assert "cv2" not in sys.modules
with fetching(HarshStore()) as counters:
    for _ in range(3):
        mask_of(sys.argv[1])
assert (counters.computed, counters.rechecked, counters.reused) == (2, 1, 0), counters  # The first is unseen.
"""


@pytest.mark.slow
def test_a_decoder_that_the_function_itself_imports(tmp_path):
    write_second_files(tmp_path, 0)
    subprocess.run([sys.executable, "-c", LATE_IMPORT, tmp_path / "first"], check=True)

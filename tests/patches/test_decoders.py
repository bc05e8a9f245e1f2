"""What is particular to one decoder, to files that change, and to the ways in which they are patched."""

import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import io as vision
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import potluck
from potluck.cache.files import File
from potluck.context.fetch import current
from potluck.decode import arrays, media
from tests.support.decoders import odd_images
from tests.support.files import picture, real_data, write_image_folder
from tests.support.image_datasets import Files, encode, left_alone, outcome, rgb, write_files
from tests.support.parity import assert_same
from tests.support.processes import run_script
from tests.support.stores import HarshStore, fetching, last_node

cv2, soundfile = pytest.importorskip("cv2"), pytest.importorskip("soundfile")
pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("larger"), 6, 320, 280)


@pytest.fixture
def paths(folder):
    return sorted(folder.glob("*/*"))


def test_each_library_keeps_its_own_way_with_orientation(tmp_path, same_through):
    contents, exif = {}, Image.Exif()
    for exif[274] in range(1, 9):
        for kind in ("JPEG", "PNG", "WEBP"):
            contents[f"{exif[274]}.{kind}"] = encode(picture(exif[274]), kind, exif=exif, quality=98)

    def use(path):
        turned = vision.decode_image(str(path), apply_exif_orientation=True)
        return cv2.imread(str(path)), cv2.imread(str(path), -1), turned, vision.decode_image(path), rgb(path)

    stats = same_through(HarshStore(), Files(write_files(tmp_path, contents), use), epochs=2)
    assert stats.reused == 5 * len(contents)


def test_every_png_and_mode_survives_the_pool(same_through, monkeypatch):
    monkeypatch.setattr(media, "FEWEST_PNG_PIXELS", 0)
    monkeypatch.setattr(media, "SMALLEST_JPEG", 0)
    odd = odd_images("[mp]*/*")

    def use(path):
        return (
            cv2.imread(str(path), -1),
            cv2.imread(str(path)),
            outcome(vision.decode_image, str(path), "RGB"),
        )

    assert same_through(HarshStore(), Files(odd, use), 8, epochs=2).reused > len(odd)


def test_uninitialised_pixels_are_never_pooled(tmp_path):
    (path,) = write_files(tmp_path, {"a.png": encode(picture(0).quantize(4), "PNG", bits=2)})
    with fetching(store := HarshStore()):
        for mode in ("UNCHANGED", "RGB_ALPHA", "GRAY_ALPHA"):
            vision.decode_image(str(path), mode)
    assert not store.values


@pytest.mark.parametrize("read", [lambda path: cv2.imread(path), vision.decode_image, vision.read_image])
def test_a_settled_file_is_not_read_again_until_it_changes(read, tmp_path, settle, monkeypatch):
    first, second = (encode(picture(seed), "PNG", compress_level=0) for seed in (0, 1))
    (path,), store = settle(write_files(tmp_path, {"a.png": first})), HarshStore()
    with fetching(store):
        expected = read(str(path))
    with monkeypatch.context() as patch, fetching(store) as counters:
        patch.delattr(File, "read")
        patch.delattr(arrays.DecoderCall, "of_buffer")
        assert (read(str(path)) == expected).all()
    assert counters.reused == 1
    before = path.stat()
    path.write_bytes(second)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    expected = read(str(settle([path])[0]))
    with fetching(store):
        assert (read(str(path)) == expected).all()


def test_a_file_that_changes_after_it_is_hashed_keeps_its_key_right(paths, tmp_path):
    (path,), store = write_files(tmp_path, {"a.jpg": paths[0].read_bytes()}), HarshStore()
    store.would_take = lambda key, size: bool(path.write_bytes(paths[1].read_bytes()))
    expected = cv2.imread(str(paths[0]))
    with fetching(store) as counters:
        cv2.imread(str(path))
        assert np.array_equal(cv2.imread(str(paths[0])), expected)
    assert counters.reused == 1


def test_cheap_decodes_bypass_the_pool(tmp_path, same_through):
    small = {f"a.{kind}": encode(picture(0, 32, 32), kind) for kind in ("JPEG", "PNG", "BMP")}
    store, images = HarshStore(), write_files(tmp_path, small) * 20
    stats = same_through(store, Files(images, lambda path: cv2.imread(str(path))), 8)
    assert left_alone(stats, "cv2.imread") == 60
    digits = sorted(real_data("spoken-digits").rglob("*.wav"))[::10]
    assert left_alone(same_through(store, Files(digits, soundfile.read), 8), "plain samples") == len(digits)
    assert not store.values


def test_a_run_of_cheap_decodes_outlasts_an_epoch_and_ends_with_dearer_ones(tmp_path, paths, monkeypatch):
    looks, look = [], arrays.DecoderCall.of_path
    monkeypatch.setattr(
        arrays.DecoderCall, "of_path", lambda call, path: looks.append(path) or look(call, path)
    )
    files = write_files(tmp_path, {"a.bmp": encode(picture(0, 8, 8), "BMP")}) * 100
    loader = potluck.DataLoader(dataset := Files(files, lambda path: cv2.imread(str(path))), 100)
    assert len([*loader, *loader]) == 2
    assert left_alone(loader.stats(), "cv2.imread") == 200
    assert len(looks) < 40
    dataset.paths = paths[:1] * 100
    assert [*loader, *loader] == [[dataset[0]] * 100] * 2
    assert loader.stats().decoded + loader.stats().reused >= 100


def test_cheap_decodes_at_an_epochs_end_do_not_hide_the_dear_ones_at_the_next_ones_start(
    tmp_path, paths, same_through
):
    files = paths[:3] + write_files(tmp_path, {"a.bmp": encode(picture(0, 8, 8), "BMP")}) * 60
    assert (
        same_through(HarshStore(), Files(files, lambda path: cv2.imread(str(path))), 8, epochs=2).reused == 3
    )


def test_unusual_calls_are_the_librarys(paths, tmp_path, same_through):
    soundfile.write(sound := tmp_path / "a.flac", np.linspace(-1, 1, 999), 8000)
    (raw,) = write_files(tmp_path, {"a.raw": sound.read_bytes()})
    calls = [
        lambda: cv2.imread(),
        lambda: cv2.imread(str(paths[0]), 1.0),
        lambda: cv2.imread(str(paths[0]), flag=1),
        lambda: cv2.imdecode(paths[0].read_bytes(), 1),
        lambda: cv2.imdecode(np.fromfile(paths[0], np.uint8)),
        lambda: vision.decode_image(str(paths[0]), "no mode"),
        lambda: vision.decode_jpeg(torch.zeros(9999)),
        lambda: soundfile.read(sound, 10, 5),
        lambda: soundfile.read(sound, out=np.zeros(5)),
        lambda: soundfile.read(sound, dtype="uint8"),
        lambda: soundfile.read(raw),
    ]
    same_through(store := HarshStore(), Files(calls, outcome), epochs=2)
    assert not store.values


@pytest.mark.parametrize("workers", [0, 2])
def test_a_folder_with_torchvisions_decoder(folder, workers):
    steps = [v2.RandomResizedCrop(24), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.2], True)]
    dataset = ImageFolder(folder, v2.Compose(steps), loader=vision.decode_image)
    loader = assert_same(lambda cls: cls(dataset, 3, shuffle=True, num_workers=workers))
    assert loader.stats().reused
    assert "torchvision.io.decode_image" in loader.explain()


def test_a_plan_that_withholds_pillows_decodes_spares_the_others(paths, same_through):
    chain, store = v2.Compose([v2.Resize(16), v2.PILToTensor()]), HarshStore(last_node, withhold_decodes=True)
    dataset = Files(paths, lambda path: (chain(rgb(path)), cv2.imread(str(path))))
    stats = [same_through(store, dataset) for _ in range(3)][-1]
    assert store.plan.withhold_decodes
    assert (stats.decoded, stats.reused) == (0, 2 * len(paths))


def test_an_albumentations_dataset_shares_its_decode(paths, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")

    def build(loader_class):
        chain = library.Compose([library.RandomCrop(32, 32), library.HorizontalFlip()], seed=1)
        return loader_class(Files(paths, lambda path: chain(image=cv2.imread(str(path)))["image"]), 3)

    assert assert_same(build).stats().reused


def test_the_last_file_is_named_also_after_a_failure(tmp_path):
    (path,) = write_files(tmp_path, {"broken.jpg": b"no image"})
    for read in (Image.open, rgb, lambda path: cv2.imread(path), vision.decode_image, soundfile.read):
        with fetching():
            outcome(read, str(path))
            assert current.fetch.last_file == str(path)


@pytest.mark.slow
def test_references_from_before_the_patches_share_pickle_and_keep_their_keys(paths, tmp_path):
    soundfile.write(sound := tmp_path / "a.flac", np.linspace(-1, 1, 999), 8000)
    script = """
        import inspect, pickle, sys
        import potluck
        from potluck.memo import installed
        from potluck.memo.keys import key_of
        from tests.support.stores import HarshStore, fetching
        assert not {"cv2", "soundfile", "torchvision", "torchcodec"} & sys.modules.keys()

        import cv2, soundfile, torch
        from cv2 import imread
        from soundfile import read
        from torchvision.io import decode_image, decode_jpeg, read_file

        def load(path):
            return cv2.imread(path), imread(path), cv2.imdecode, soundfile.read(path), read, decode_image

        def keys():
            installed._named.clear()
            marks = [potluck.shared(function) for function in (load, cv2.imread, read)]
            return [key_of(mark, (1,), {}).digest for mark in marks]

        early, before = [imread, read, decode_image, len], (keys(), inspect.signature(read))
        with fetching(HarshStore()) as counters:
            for _ in range(2):
                imread(sys.argv[1]), decode_image(sys.argv[1]), read(sys.argv[2])
        assert (counters.decoded, counters.reused) == (3, 3)
        assert (keys(), inspect.signature(read)) == before
        for function in [*early, cv2.imread]:
            assert pickle.loads(pickle.dumps(function)) == function
            assert b"potluck" not in pickle.dumps(function)
        assert torch.jit.script(decode_jpeg)(read_file(sys.argv[1])).equal(decode_image(sys.argv[1]))
    """
    run_script(script, paths[0], sound, PYTHONPATH=os.pathsep.join(sys.path))

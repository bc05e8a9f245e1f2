"""A file with a node in the pool is decoded only if its pixels turn out to be needed."""

import contextlib
import fcntl
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFile
from torchvision import transforms as v1

from tests.support.files import picture
from tests.support.image_datasets import Files, encode, outcome, padded, rgb, write_files
from tests.support.parity import describe
from tests.support.stores import HarshStore, fetching, last_node

CHAIN = v1.Compose([v1.Resize(9)])


@pytest.fixture
def paths(tmp_path, settle):
    colour, grey = picture(0), picture(1).convert("L")
    contents = {
        "colour.jpg": encode(colour, "JPEG"),
        "grey.jpg": encode(grey, "JPEG"),
        "progressive.jpg": encode(colour, "JPEG", progressive=True),
        "colour.png": encode(colour, "PNG"),
        "grey.png": encode(grey, "PNG"),
    }
    return settle(write_files(tmp_path, {name: padded(content) for name, content in contents.items()}))


def from_path(path):
    with Image.open(path) as image:
        return image.copy()


def from_bytes(path):
    return Image.open(io.BytesIO(path.read_bytes())).copy()


def drafted(path):
    with Image.open(path) as image:
        image.draft("L", (60, 45))
        return image.copy()


def holding_only_nodes(paths, opener=from_path):
    store = HarshStore(last_node, withhold_decodes=True)
    with fetching(store):
        CHAIN(Image.open(io.BytesIO(encode(picture(9), "JPEG")))).tobytes()
        store.values.clear()
        for path in paths:
            CHAIN(opener(path)).tobytes()
    assert max(map(len, store.values.values())) < 1000
    return store


def open_files(paths):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(paths[0].parent))]


@pytest.mark.parametrize("opener", [from_path, from_bytes, drafted])
def test_pixels_are_decoded_only_on_demand_and_then_pooled(same_through, paths, opener):
    store = holding_only_nodes(paths, opener)
    small = same_through(store, Files(paths, lambda path: CHAIN(opener(path))))
    assert (small.decoded, small.reused, small.steps_reused) == (0, len(paths), len(paths))
    whole = same_through(store, Files(paths, lambda path: np.asarray(opener(path))), epochs=2)
    assert (whole.decoded, whole.reused) == (len(paths), len(paths))
    assert open_files(paths) == []


def test_a_withheld_decode_is_published_before_the_dataset_edits_it(same_through, paths):
    def edited(path):
        small = CHAIN(image := from_path(path))
        image.paste(0, (0, 0, 50, 50))
        return small, image

    store = holding_only_nodes(paths[:1])
    same_through(store, Files(paths, edited))
    assert same_through(store, Files(paths, from_path)).reused == len(paths)


def test_kept_images_hold_no_descriptors_and_outlast_their_files(paths):
    expected, store, kept = describe([from_path(path) for path in paths * 5]), holding_only_nodes(paths), []
    with fetching(store):
        for path in paths * 5:
            store.drop_values_over(1000)
            kept.append(from_path(path))
            assert open_files(paths) == []
    assert (open_files(paths), store.pins, store.claims) == ([], 0, set())
    for path in paths:
        path.write_bytes(b"")
    assert describe(kept) == expected


def test_a_fetch_that_fails_lets_go_of_everything(paths):
    store = holding_only_nodes(paths[:3])
    with contextlib.suppress(KeyboardInterrupt), fetching(store):
        images = [from_path(path) for path in paths]
        small = [CHAIN(image) for image in images[:-1]]
        images[0].tobytes()
        images.append(from_path(paths[0]))
        assert store.pins
        raise KeyboardInterrupt
    assert (open_files(paths), store.pins, store.claims) == ([], 0, set())
    assert small == [CHAIN(from_path(path)) for path in paths[:-1]]


def test_a_lazy_image_holds_no_claim(paths):
    store = holding_only_nodes(paths[:1])
    with fetching(store):
        held = [(from_path(path), len(store.claims)) for path in paths[1:]]
    assert [claims for _, claims in held] == [0] * len(paths[1:])


def test_the_setting_for_truncated_files_is_the_one_at_loading(tmp_path, settle, monkeypatch):
    content = encode(picture(0, 300, 200), "JPEG", quality=99)[:20_000]
    [path] = settle(write_files(tmp_path, {"half.jpg": content}))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    expected = from_path(path).tobytes()
    with fetching(holding_only_nodes([path])) as counters:
        image = from_path(path)
        ImageFile.LOAD_TRUNCATED_IMAGES = False
        assert (counters.decoded, image.tobytes(), ImageFile.LOAD_TRUNCATED_IMAGES) == (0, expected, False)


def test_threads_that_need_the_pixels_at_once(paths):
    together = threading.Barrier(3, timeout=60)

    def pixels(image):
        together.wait()
        return image.tobytes()

    expected, store = [[from_path(path).tobytes()] * 3 for path in paths], holding_only_nodes(paths)
    with ThreadPoolExecutor(3) as threads, fetching(store) as counters:
        images = [from_path(path) for path in paths]
        assert counters.decoded == 0
        assert [list(threads.map(pixels, [image, image.copy(), image])) for image in images] == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_pixels(paths):
    expected = from_path(paths[0]).tobytes()
    with fetching(holding_only_nodes(paths)) as counters:
        image = from_path(paths[0])
        assert counters.decoded == 0
        if (child := os.fork()) == 0:
            try:
                os._exit(image.tobytes() != expected)
            finally:
                os._exit(1)
        assert (os.waitpid(child, 0)[1], image.tobytes()) == (0, expected)


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    "change",
    [os.unlink, replace, os.utime, lambda path: path.chmod(0o600), lambda path: path.rename(f"{path}.done")],
    ids=["deleted", "replaced", "touched", "mode changed", "renamed"],
)
def test_a_loaded_image_does_not_need_its_file_to_stay(paths, change):
    expected = from_path(paths[0]).tobytes()
    with fetching(holding_only_nodes(paths)):
        image = from_path(paths[0])
        change(paths[0])
        assert image.tobytes() == expected


def test_a_file_that_is_overwritten_meanwhile_never_gives_its_new_pixels(paths):
    expected, store = outcome(from_path(paths[0]).tobytes), holding_only_nodes(paths)
    with fetching(store):
        image = from_path(paths[0])
        paths[0].write_bytes(padded(encode(picture(5), "JPEG")))
        result = outcome(image.tobytes)
        del image
    assert result == expected


def test_an_overwritten_file_costs_no_other_image_its_pixels_or_its_pin(paths):
    store = holding_only_nodes(paths)
    with contextlib.suppress(OSError), fetching(store):
        kept = [CHAIN(from_path(paths[1])), from_path(paths[0])]
        paths[0].write_bytes(b"")
    pins = store.pins
    del kept
    assert (pins, open_files(paths)) == (0, [])


def test_closing_a_file_releases_its_lock(paths):
    def locked(path):
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return Image.open(file).convert("RGB")

    expected = [CHAIN(rgb(paths[0]))] * 2
    with fetching(holding_only_nodes(paths)):
        assert [CHAIN(locked(paths[0])) for _ in range(2)] == expected


def test_a_header_warns_only_when_the_file_is_opened(tmp_path, settle):
    content = encode(picture(0), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0")
    paths = settle(write_files(tmp_path, {"odd.jpg": padded(content)}))
    with pytest.warns(UserWarning, match="EXIF"):
        store = holding_only_nodes(paths)
    with fetching(store):
        with pytest.warns(UserWarning, match="EXIF"):
            image = from_path(paths[0])
        assert outcome(image.tobytes)[1] == []

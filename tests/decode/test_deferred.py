"""An image whose pixels are still in the pool behaves as any other, however it is used or kept."""

import copy
import io
import mmap
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from torchvision import transforms as v1
from torchvision.transforms import v2

import potluck
from tests.support.files import picture
from tests.support.image_datasets import (
    Files,
    encode,
    outcome,
    rgb,
    same_on_files,
    write_files,
)
from tests.support.parity import assert_same, describe
from tests.support.stores import HarshStore, fetching

CHAIN = v1.Compose([v1.Resize(20), v1.ToTensor()])


def saved(image):
    return encode(image, "PNG")


def set_pixel(image):
    image.load()[0, 0] = image.getpixel((5, 5))


def pasted_elsewhere(image):
    canvas = Image.new("RGB", (50, 50))
    canvas.paste(image, (3, 4))
    return canvas


USES = {
    "array": np.asarray,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "equality": lambda image: (image == image.copy(), image.copy() == image.copy()),
    "save": saved,
    "filter": lambda image: image.filter(ImageFilter.BLUR),
    "split": lambda image: image.split(),
    "paste from": pasted_elsewhere,
    "paste into": lambda image: image.paste("red", (0, 0, 40, 40)),
    "draw": lambda image: ImageDraw.Draw(image).line((0, 0, 50, 50), "white", 9),
    "pixel access": set_pixel,
    "thumbnail": lambda image: image.thumbnail((30, 30)),
    "putalpha": lambda image: image.putalpha(99),
    "putpalette": lambda image: image.putpalette(bytes(range(256)) * 3),
    "frombytes": lambda image: image.frombytes(bytes(120 * 90 * 3)),
    "info": lambda image: image.info.update(note=[1]),
    "close": lambda image: image.close(),
    "convert": lambda image: (image.convert(), image.convert(mode=image.mode), image.convert("F")),
    "matrix": lambda image: image.convert("RGB", (0, 1, 0, 0) * 3),
    "v2 dispatch": lambda image: v2.functional.rotate(image, 30),
}


@pytest.fixture
def paths(tmp_path):
    colour, grey = picture(0), picture(1).convert("L")
    kinds = {
        "a.jpg": (colour, "JPEG"),
        "b.jpg": (grey, "JPEG"),
        "c.png": (colour, "PNG"),
        "d.png": (grey, "PNG"),
    }
    return write_files(tmp_path, {name: encode(*kind) for name, kind in kinds.items()})


@pytest.fixture
def warm_store(paths):
    store = HarshStore()
    with fetching(store):
        for path in paths:
            rgb(path).tobytes()
    return store


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_of_one_image_is_right_and_leaves_its_copies_alone(use, paths, warm_store):
    def run(path):
        original = Image.open(path)
        used, bystander = original.copy(), original.copy()
        results = [outcome(use, image) for image in (used, original, Image.open(path))]
        images = (bystander, used, original)
        return results, [outcome(CHAIN, image) for image in images], [outcome(image.copy) for image in images]

    expected = [run(path) for path in paths]
    with fetching(warm_store) as counters:
        assert [run(path) for path in paths] == expected
    assert counters.reused >= len(paths)
    assert warm_store.pins == 0


def test_kept_images_outlive_their_pins(paths, warm_store):
    with fetching(warm_store) as counters:
        kept = []
        for path in paths * 10:
            (image := Image.open(path)).tobytes()
            kept += [image.copy(), image]
            assert warm_store.pins <= 8
    assert (counters.reused, warm_store.pins) == (40, 0)
    expected = [image for path in paths * 10 for image in (Image.open(path).copy(), Image.open(path))]
    assert describe(kept) == describe(expected)


def test_a_fetch_that_fails_releases_its_pins(paths, warm_store):
    kept = []

    def fail():
        with fetching(warm_store):
            kept.append(rgb(paths[0]))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert (warm_store.pins, kept) == (0, [rgb(paths[0])])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("only_decodes_pooled")
def test_a_dataset_that_caches_its_images(image_folder, workers):
    paths = sorted(image_folder.glob("*/*"))
    same_on_files(paths, rgb, epochs=1)

    def build(loader_class):
        cache = {}

        def cached(path):
            if path not in cache:
                cache[path] = rgb(path)
            return CHAIN(cache[path])

        return loader_class(Files(paths, cached), 12, num_workers=workers, persistent_workers=workers > 0)

    stats = assert_same(build).stats()
    assert (stats.decoded, stats.reused, stats.fused) == (0, 24, 48)


@pytest.mark.parametrize("workers", [0, 2])
def test_images_as_samples(paths, workers):
    class Images(Files):
        def __getitem__(self, index):
            return rgb(self.paths[index])

    loader = assert_same(lambda cls: cls(Images(paths, None), 2, collate_fn=list, num_workers=workers))
    assert loader.stats().reused == len(paths)


def test_threads_inside_getitem(paths):
    def threaded(path):
        with ThreadPoolExecutor(3) as threads:
            handed_over = threads.map(CHAIN, [rgb(path)] * 3 + [rgb(other) for other in paths * 3])
            return list(handed_over), threads.submit(rgb, path).result()

    stats = same_on_files(paths, threaded)
    assert stats.decoded + stats.reused == 2 * len(paths) * 13  # Those threads load with Pillow's own code.


def pixels_seen_by_a_child(image, once_forked=lambda: None):
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(writing)
            os.read(reading, 1)
            os._exit(image.tobytes()[-1])
        finally:
            os._exit(0)
    once_forked()
    os.close(reading)
    os.close(writing)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_inside_getitem(paths):
    same_on_files(paths, rgb, epochs=1)
    assert same_on_files(paths, lambda path: pixels_seen_by_a_child(rgb(path))).reused >= len(paths)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_is_fetching(paths, warm_store):
    class SharedHeld(HarshStore.Held):
        """As in the real pool, the child sees what happens to the space after the parent's release."""

        def __init__(self, store, value):
            super().__init__(store, value)
            self.data = memoryview(mmap.mmap(-1, len(value)))
            self.data[:] = value

    warm_store.Held = SharedHeld
    kept, loaded, forked = [], threading.Event(), threading.Event()

    def fetch():
        with fetching(warm_store):
            kept.append(rgb(paths[0]))
            kept[0].tobytes()
            loaded.set()
            forked.wait(60)

    thread = threading.Thread(target=fetch)
    thread.start()
    assert loaded.wait(60)
    assert warm_store.pins == 1
    seen = pixels_seen_by_a_child(kept[0], lambda: (forked.set(), thread.join()))
    assert seen == rgb(paths[0]).tobytes()[-1] != 0x55


@pytest.mark.usefixtures("only_decodes_pooled")
def test_a_loader_inside_getitem(paths):
    def nested(path):
        outer = rgb(path)
        return list(potluck.DataLoader(Files(paths, rgb), batch_size=2)), CHAIN(outer), outer

    stats = same_on_files(paths, nested)
    assert stats.reused == stats.fused == 2 * len(paths)


def test_an_image_used_after_its_file_was_closed(paths):
    def too_late(path):
        with Image.open(path) as image:
            pass
        with io.BytesIO(path.read_bytes()) as file:
            other = Image.open(file)
        verified = Image.open(path)
        verified.verify()
        return rgb(path), [outcome(CHAIN, late) for late in (image, other, verified)]

    assert same_on_files(paths, too_late).reused == len(paths)


def test_images_that_the_collation_drops_are_never_decoded(paths):
    class Images(Files):
        def __getitem__(self, index):
            return rgb(self.paths[index])

    loader = potluck.DataLoader(Images(paths[:2], None), 2, collate_fn=len)
    assert (list(loader), loader.stats().decoded) == ([2], 0)


def test_each_jpeg_has_quantization_tables_of_its_own(paths):
    def tables(path):
        (found := Image.open(path).quantization)[0][0] += 1
        return found

    same_on_files(paths[:2], tables)

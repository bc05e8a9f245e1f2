"""Many uses of one image don't repeat the work on all of it, and odd storage stays Pillow's."""

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from potluck.pipeline import runner
from potluck.transforms import kernels
from tests.support.files import picture
from tests.support.image_datasets import encode, same_on_files, write_files
from tests.support.stores import ProfilerUntilPlanned, fetching


@pytest.fixture
def paths(tmp_path):
    image = picture(0, 200, 160)
    contents = {"a.jpg": (image, "JPEG"), "b.png": (image, "PNG"), "palette.png": (image.convert("P"), "PNG")}
    return write_files(tmp_path, {name: encode(*kind) for name, kind in contents.items()})


def tiles(image):
    return [np.asarray(image.crop((x, y, x + 40, y + 40))) for x in range(0, 160, 40) for y in (0, 40, 80)]


def read_often(image):
    image.copy()
    return [np.asarray(image) for _ in range(9)]


@pytest.mark.parametrize(
    "use",
    [
        tiles,
        lambda image: tiles(image.convert("RGBA")),
        lambda image: tiles(Image.new("RGB", image.size)),
        lambda image: tiles(ImageOps.expand(image.resize((190, 150)).filter(ImageFilter.BoxBlur(1)), 9)),
        lambda image: read_often(image.resize((190, 150))),
    ],
    ids=["tiles", "another mode", "a blank", "padded", "a dropped copy"],
)
def test_the_whole_image_is_worked_on_twice_at_most(paths, use, monkeypatch, replace_in_fetchers):
    def spy(owner, name, is_whole):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (wholes.append(is_whole(*a)), original(*a))[1])

    replace_in_fetchers("new_profiler", ProfilerUntilPlanned)
    expected, wholes = use(Image.open(paths[1])), []
    with fetching():
        use(Image.open(paths[1]))  # The checks before first use.
        spy(kernels, "render", lambda *arguments: arguments[5][2] > 100)
        spy(runner, "packed", lambda pixels: type(pixels) is not memoryview and pixels.size[0] > 100)
        spy(runner, "unpacked", lambda pixels, mode, size: size[0] > 100)
        assert np.array_equal(use(Image.open(paths[1])), expected)
    assert sum(wholes) <= 2


def test_loops_of_small_calls_get_pillows_own_storage(paths):
    with fetching():
        cut, read = Image.open(paths[0]), Image.open(paths[0])
        parts = [cut.crop((x, 0, x + 4, 4)) for x in range(40)]
        read.getpixel((0, 0))
        small = Image.fromarray(np.zeros((32, 32, 3), np.uint8))
        assert {type(image._im).__name__ for image in (cut, parts[-1], read, small)} == {"ImagingCore"}


class ReadsItsStorage(Image.Image):
    def _new(self, im):
        (made := super()._new(im)).info["first"] = im[0]
        return made


def test_a_subclass_with_its_own_new_and_a_grey_image_with_a_palette(paths):
    def use(path):
        (own := ReadsItsStorage()).__setstate__(Image.open(path).__getstate__())
        return own.resize((9, 9)), Image.open(path).point(list(range(256)), "L").rotate(9).getpalette()

    same_on_files(paths[2:], use)

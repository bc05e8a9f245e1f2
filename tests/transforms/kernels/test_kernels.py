"""The kernel against Pillow, on every path that this CPU can run."""

import ctypes
import itertools
import mmap
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from potluck.transforms import kernels
from potluck.transforms.kernels import BICUBIC, BILINEAR, Box, edits
from tests.support.kernel_paths import forced_path

pytestmark = pytest.mark.skipif(not kernels.paths(), reason="the C extension is not built")

TABLE = np.random.default_rng(0).standard_normal((3, 256), dtype=np.float32)
MAX_SIDE = 2**20
FILTERS = [int(resample) for resample in Image.Resampling]


@dataclass
class Case:
    shape: tuple[int, int, int]
    box: Box
    size: tuple[int, int]
    resample: int
    window: Box
    flip_x: bool = False
    flip_y: bool = False
    planar: bool = False
    floats: bool = False
    part: kernels.Part | None = None

    def pixels(self, seed=0):
        noise = np.random.default_rng(seed).integers(0, 256, self.shape, dtype=np.uint8)
        # Pure black and white drive the cubic filter past both ends of the range.
        return noise if seed % 3 else (noise >> 7) * np.uint8(255)

    def by_pillow(self, pixels):
        channels = self.shape[2]
        image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
        image = image.crop(corners(self.box))
        image = image._new(image.im.resize(self.size[::-1], self.resample, self.part or (0, 0, *image.size)))
        image = image.crop(corners(self.window))
        if self.flip_x:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flip_y:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        result = np.asarray(image).reshape(*self.window[2:], channels)
        if self.floats:
            result = TABLE[np.arange(channels), result]
        return (result.transpose(2, 0, 1) if self.planar else result).tobytes()

    def render(self, source, out):
        table = TABLE[: self.shape[2]] if self.floats else None
        geometry = (self.shape, self.box, self.size, self.resample, self.window)
        kernels.render(source, *geometry, self.flip_x, self.flip_y, out, self.planar, table, self.part)

    def check(self, seed=0):
        pixels = self.pixels(seed)
        expected = self.by_pillow(pixels)
        out = bytearray(len(expected))
        self.render(pixels, out)
        same = out == expected
        assert same, self


def corners(box):
    top, left, height, width = box
    return left, top, left + width, top + height


def whole_image(height, width, new_height, new_width, channels, resample, **options):
    size = (new_height, new_width)
    return Case((height, width, channels), (0, 0, height, width), size, resample, (0, 0, *size), **options)


def random_box(rng, height, width):
    if rng.random() < 0.4:
        return 0, 0, height, width
    rows, columns = rng.randint(1, height), rng.randint(1, width)
    return rng.randint(0, height - rows), rng.randint(0, width - columns), rows, columns


def random_part(rng, height, width, size):
    def ends(side, new_side):
        start = rng.randint(0, max(0, side - new_side))
        as_long = (start, min(start + new_side, side))
        halves = sorted(half / 2 for half in rng.sample(range(2 * side + 1), 2))
        anywhere = sorted(rng.uniform(0, side) for _ in range(2))
        return rng.choice([(0, side), as_long, halves, anywhere, anywhere, (side - 0.01, side)])

    (top, bottom), (left, right) = ends(height, size[0]), ends(width, size[1])
    return left, top, right, bottom


def random_case(rng, limits=(4, 20, 70, 200)):
    def side():
        return rng.randint(1, rng.choice(limits))

    shape = (side(), side(), rng.choice((1, 3)))
    box = random_box(rng, *shape[:2])
    size = tuple(old if rng.random() < 0.2 else side() for old in box[2:])
    options = (rng.random() < 0.5 for _ in range(4))
    resample = rng.choice([BILINEAR, BICUBIC, *FILTERS])
    part = random_part(rng, *box[2:], size) if rng.random() < 0.5 else None
    return Case(shape, box, size, resample, random_box(rng, *size), *options, part)


@pytest.fixture(params=kernels.paths())
def path(request):
    with forced_path(request.param):
        yield request.param


@pytest.fixture
def unchecked():
    """The next use checks the kernel against Pillow again."""
    kernels._pass_order.cache_clear()
    yield
    kernels._pass_order.cache_clear()


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("width", [7, 75, 224])
def test_writes_the_entries_of_a_table_that_is_or_nearly_is_a_normalisation(width):
    rng = np.random.default_rng(width)
    levels, size = np.arange(256, dtype=np.float32), (30_000 // width, width)
    pixels = rng.integers(0, 256, (*size, 3), dtype=np.uint8)
    for trial in range(60):
        scaled = levels / np.float32(255) if trial % 2 else levels * np.float32(1 / 255)
        mean, deviation = rng.uniform(-1, 1, (2, 3, 1)).astype(np.float32)
        table = np.tile(scaled, (3, 1)) if trial < 4 else (scaled - mean) / deviation
        if trial % 3 == 0:
            table.view(np.uint32)[rng.integers(3), rng.integers(256)] ^= 1
        out, box = np.empty((3, *size), np.float32), (0, 0, *size)
        kernels.render(pixels, pixels.shape, box, size, BILINEAR, box, False, False, out, True, table)
        same = out.tobytes() == table[np.arange(3), pixels].transpose(2, 0, 1).tobytes()
        assert same, trial


@pytest.mark.usefixtures("path", "unchecked")
def test_available_with_the_installed_pillow():
    assert kernels.unavailable() is None
    assert [resample for resample in range(-1, 16) if kernels.can_resize(8, 8, 4, 4, resample)] == sorted(
        FILTERS
    )


@pytest.mark.usefixtures("path")
def test_random_cases_equal_pillow():
    rng = random.Random(1)
    for seed in range(5000):
        random_case(rng).check(seed)


@pytest.mark.usefixtures("path")
def test_both_sides_of_the_pass_order_rule():
    for width, new_width, excess in itertools.product((20, 33, 64), (7, 19, 32, 65), range(-2, 3)):
        for height in (130 + 2 * (width - new_width) + excess, 130 + excess, 100 * width + excess):
            whole_image(height, width, 130, new_width, 3, BILINEAR).check(1)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1),
        (1, 1, 300, 300),
        (700, 900, 1, 1),
        (900, 700, 3, 40),
        (1, 5000, 40, 7),
        (5000, 1, 7, 40),
        (3, 70_000, 2, 1),
        (40_000, 12, 1, 11),
        (2, 3, 3, 20_000),
        (1, MAX_SIDE, 2, 3),
    ],
    ids=str,
)
def test_extreme_sizes(sizes):
    assert kernels.can_resize(*sizes)
    for channels, resample in ((1, BILINEAR), (3, BICUBIC), (3, kernels.NEAREST), (1, kernels.LANCZOS)):
        whole_image(*sizes, channels, resample).check(1)


@pytest.mark.parametrize("resample", [kernels.LANCZOS, kernels.HAMMING])
def test_estimated_sines_over_many_weights(resample):
    """Enough weights that some are too close to a tie for an estimate."""
    for width in range(3001, 3021):
        whole_image(8, width, 8, 1777, 1, resample).check(width)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("offset", [0, 4, 16, 32])
def test_large_float_output_at_any_alignment(offset):
    for channels, planar, width in itertools.product((1, 3), (False, True), (320, 328, 331)):
        case = whole_image(150, 200, 224, width, channels, BILINEAR, planar=planar, floats=True)
        pixels = case.pixels(1)
        expected = case.by_pillow(pixels)
        with mmap.mmap(-1, offset + len(expected) + 64) as memory:
            case.render(pixels, memoryview(memory)[offset:-64])
            same = memory[:] == bytes(offset) + expected + bytes(64)
        assert same, case


@contextmanager
def between_unreadable_pages(pages):
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    with mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for page in (0, pages + 1):
            assert mprotect(start + page * mmap.PAGESIZE, mmap.PAGESIZE, 0) == 0
        with memoryview(memory)[mmap.PAGESIZE : -mmap.PAGESIZE] as view:
            yield view


@pytest.mark.usefixtures("path")
def test_float_planes_of_every_width_stay_inside_their_buffers():
    with between_unreadable_pages(1) as source, between_unreadable_pages(2) as out:
        for width in range(60, 200):
            case = whole_image(2, width, 2, width, 3, BILINEAR, planar=True, floats=True)
            pixels = case.pixels(width)
            expected = case.by_pillow(pixels)
            source[-pixels.nbytes :] = pixels.tobytes()
            case.render(source[-pixels.nbytes :], out[-len(expected) :])
            assert bytes(out[-len(expected) :]) == expected, width


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("at_end", [False, True])
def test_buffers_flush_against_unreadable_pages(at_end):
    def flush(view, length):
        return view[-length:] if at_end else view[:length]

    rng = random.Random(2)
    with between_unreadable_pages(16) as sources, between_unreadable_pages(16) as outs:
        for seed in range(1000):
            case = random_case(rng, limits=(4, 20, 70))
            pixels = case.pixels(seed)
            expected = case.by_pillow(pixels)
            with flush(sources, pixels.size) as source, flush(outs, len(expected)) as out:
                source[:] = pixels.tobytes()
                case.render(source, out)
                same = out == expected
            assert same, case


def test_threads_do_not_disturb_each_other():
    rng = random.Random(3)
    cases = [random_case(rng, limits=(300,)) for _ in range(200)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Case.check, cases))


def good_arguments():
    return {
        "source": bytes(8 * 10 * 3),
        "shape": (8, 10, 3),
        "box": (1, 2, 6, 7),
        "size": (5, 4),
        "resample": BILINEAR,
        "window": (1, 1, 4, 3),
        "flip_x": False,
        "flip_y": False,
        "out": bytearray(4 * 3 * 3 * 4),
        "planar": True,
        "table": TABLE,
    }


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("source", bytes(239), "`source` has 239 bytes"),
        ("source", bytes(241), "`source` has 241 bytes"),
        ("source", np.zeros((8, 10, 3), np.uint8, order="F"), "not C-contiguous"),
        ("source", memoryview(bytes(480))[::2], "not C-contiguous"),
        ("shape", (8, 15, 2), "1 or 3 channels"),
        ("shape", (0, 10, 3), "leaves the source"),
        ("shape", (MAX_SIDE, MAX_SIDE, 3), "`source` has 240 bytes"),
        ("shape", (2**32 + 8, 10, 3), "from 0 to"),
        ("box", (-1, 2, 6, 7), "from 0 to"),
        ("box", (3, 2, 6, 7), "leaves the source"),
        ("box", (1, 4, 6, 7), "leaves the source"),
        ("box", (1, 2, 0, 7), "is empty"),
        ("box", (2**63 - 1, 2, 6, 7), "from 0 to"),
        ("size", (0, 4), "leaves the resized image"),
        ("size", (5, MAX_SIDE + 1), "from 0 to"),
        ("size", (10**30, 4), "from 0 to"),
        ("resample", 8, "filter 8"),
        ("part", (0, 0, 7.5, 6), "leaves the box"),
        ("part", (0, -0.5, 7, 6), "leaves the box"),
        ("part", (2, 0, 2 + 1e-9, 6), "is empty"),
        ("part", (0, 0, float("nan"), 6), "is empty"),
        ("part", (0, 0, 7), "4 numbers"),
        ("window", (2, 1, 4, 3), "leaves the resized image"),
        ("window", (1, 2, 4, 3), "leaves the resized image"),
        ("window", (1, 1, 4, 0), "is empty"),
        ("out", bytearray(143), "`out` has 143 bytes"),
        ("out", bytes(144), "read-only"),
        ("out", memoryview(bytearray(145))[1:], "multiple of 4"),
        ("table", None, "`out` has 144 bytes"),
        ("table", TABLE[:1], "`table` has 1024 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(name, value, message):
    kernels.render(**good_arguments())
    with pytest.raises(ValueError, match=message):
        kernels.render(**good_arguments() | {name: value})


def test_buffers_are_released_after_a_refusal():
    source, out = bytearray(240), bytearray(1)
    with pytest.raises(ValueError, match="`out` has 1 bytes"):
        kernels.render(**good_arguments() | {"source": source, "out": out})
    # A bytearray can't be resized while its buffer is held.
    source.clear()
    out.clear()


def test_sizes_past_the_limits():
    assert not kernels.can_resize(0, 5, 5, 5)
    assert not kernels.can_resize(5, 5, 5, MAX_SIDE + 1)
    assert not kernels.can_resize(5, 5, 5, 5, BILINEAR, (0, 0, 5.1, 5))
    assert kernels.can_resize(5, 5, 5, 5, BILINEAR, (0, 0, 5 + 1e-9, 5))  # It is 5 in single precision.


def test_an_unknown_path_is_refused():
    with pytest.raises(ValueError, match="path"), forced_path("abacus"):
        edits.spread(bytearray(3), (1, 1, 3), False)


def pretend_resize(monkeypatch, resize):
    """Make `resize(core, size, resample, part)` stand for Pillow's C in images that are made from bytes."""
    frombytes = Image.frombytes

    def pretending(*arguments):
        image = frombytes(*arguments)
        return SimpleNamespace(im=SimpleNamespace(resize=partial(resize, image.im)), _new=image._new)

    monkeypatch.setattr(Image, "frombytes", pretending)


def in_order(vertical_first, core, size, resample, part):
    (width, height), (left, top, right, bottom) = core.size, part
    if vertical_first(height, width, size[1], size[0]):
        core = core.resize((width, size[1]), resample, (0, top, width, bottom))
        return core.resize(size, resample, (left, 0, right, size[1]))
    core = core.resize((size[0], height), resample, (left, 0, right, height))
    return core.resize(size, resample, (0, top, size[0], bottom))


@pytest.mark.usefixtures("path", "unchecked")
@pytest.mark.parametrize("reorders", [False, True])
def test_follows_the_pass_order_of_other_pillow_releases(monkeypatch, reorders):
    def rule(height, width, new_height, new_width):
        return reorders and height - new_height > max(0, 2 * (width - new_width))

    pretend_resize(monkeypatch, partial(in_order, rule))
    assert kernels._pass_order(BILINEAR) is kernels._pass_order(BICUBIC) is reorders


@pytest.mark.usefixtures("unchecked")
def test_an_unknown_pass_order_is_a_reason(monkeypatch):
    pretend_resize(monkeypatch, partial(in_order, lambda height, width, new_height, _: new_height < height))
    assert "different pixels from Pillow" in kernels.unavailable()


@pytest.mark.usefixtures("unchecked")
def test_a_filter_that_differs_leaves_the_others_in_use(monkeypatch):
    def resize(core, size, resample, part):
        return core.resize(size, BICUBIC if resample == kernels.LANCZOS else resample, part)

    pretend_resize(monkeypatch, resize)
    assert kernels.unavailable() is None
    assert kernels.can_resize(8, 8, 4, 4, kernels.HAMMING)
    assert not kernels.can_resize(8, 8, 4, 4, kernels.LANCZOS)


@pytest.mark.usefixtures("unchecked")
def test_different_pixels_are_a_reason(monkeypatch):
    pretend_resize(monkeypatch, lambda core, size, _, part: core.resize(size, kernels.BOX, part))
    assert "different pixels from Pillow" in kernels.unavailable()
    assert not kernels.can_resize(8, 8, 4, 4)
    with pytest.raises(RuntimeError, match="different pixels from Pillow"):
        kernels.render(**good_arguments())


def test_a_missing_extension_is_a_reason():
    script = (
        "import sys; sys.modules['potluck.transforms.kernels._native'] = None\n"
        "from potluck.transforms import kernels\n"
        "assert not kernels.paths() and not kernels.can_resize(8, 8, 4, 4)\n"
        "print(kernels.unavailable())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "did not load" in result.stdout

"""The kernel for brightness, contrast and saturation against Pillow, on every path that this CPU can run."""

import math
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from potluck.transforms import kernels
from tests.support.kernel_paths import forced_path

ENHANCERS = {
    kernels.TOWARDS_BLACK: ImageEnhance.Brightness,
    kernels.TOWARDS_MEAN_GREY: ImageEnhance.Contrast,
    kernels.TOWARDS_OWN_GREY: ImageEnhance.Color,
}
EDGE_FACTORS = [0, 1e-9, 0.5, 1 - 1e-7, 1 - 1e-9, 1, 1 + 1e-9, 1 + 2e-7, 2, kernels.MAX_BLEND_FACTOR]
MARGIN = b"\xa5" * 64

each_kind = pytest.mark.parametrize("towards", ENHANCERS, ids=[cls.__name__ for cls in ENHANCERS.values()])


@pytest.fixture(params=kernels.paths(), autouse=True)
def path(request):
    with forced_path(request.param):
        yield


def equals_pillow(pixels, towards, factor):
    """And leaves the bytes on either side alone."""
    image, memory = Image.fromarray(pixels), bytearray(MARGIN + pixels.tobytes() + MARGIN)
    kernels.blend(memoryview(memory)[len(MARGIN) : -len(MARGIN)], len(image.mode), towards, factor)
    return memory == MARGIN + ENHANCERS[towards](image).enhance(factor).tobytes() + MARGIN


@each_kind
def test_random_cases_equal_pillow(towards):
    for seed in range(400):
        r = random.Random(seed)
        shape = (r.randint(1, 70), r.randint(1, 70), *r.choice([[], [3], [3]]))
        low, high = r.choice([(0, 255), sorted(r.choices(range(256), k=2))])
        pixels = np.random.default_rng(seed).integers(low, high + 1, shape, np.uint8)
        factor = r.choice([r.random(), r.uniform(1, 3), r.choice(EDGE_FACTORS)])
        assert equals_pillow(pixels, towards, factor), seed


@each_kind
@pytest.mark.parametrize("count", [1, 31, 32, 33, 1023, 1024, 1025, 2049])
def test_lengths_around_a_vector_and_a_chunk(towards, count):
    pixels = np.random.default_rng(count).integers(0, 256, (1, count, 3), np.uint8)
    assert [factor for factor in EDGE_FACTORS if not equals_pillow(pixels, towards, factor)] == []


def test_a_mean_half_way_between_two_levels_is_rounded_as_pillow_does():
    pairs = [np.array([[level, level + 1]], np.uint8) for level in range(255)]
    assert all(equals_pillow(pair, kernels.TOWARDS_MEAN_GREY, 0) for pair in pairs)


def test_a_sum_of_levels_beyond_32_bits():
    assert equals_pillow(np.full((4200, 4100), 255, np.uint8), kernels.TOWARDS_MEAN_GREY, 0.5)


@pytest.mark.parametrize(
    ("size", "channels", "towards", "factor"),
    [
        (7, 3, 0, 0.5),
        (8, 2, 0, 0.5),
        (6, 0, 0, 0.5),
        (6, 3, 3, 0.5),
        (6, 3, -1, 0.5),
        (6, 3, 0, -0.1),
        (6, 3, 0, kernels.MAX_BLEND_FACTOR + 1),
        (6, 3, 0, math.nan),
    ],
)
def test_arguments_that_do_not_fit_are_refused(size, channels, towards, factor):
    pixels = bytearray(range(size))
    with pytest.raises(ValueError):  # noqa: PT011
        kernels.blend(pixels, channels, towards, factor)
    assert pixels == bytes(range(size))


def test_read_only_pixels_are_refused():
    with pytest.raises((TypeError, BufferError)):
        kernels.blend(bytes(6), 3, kernels.TOWARDS_BLACK, 0.5)

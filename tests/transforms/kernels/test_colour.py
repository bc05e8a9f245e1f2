"""The colour kernels and filters against Pillow, on every path that this CPU can run."""

import math
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from potluck.transforms import kernels
from potluck.transforms.kernels import colour
from tests.support.kernel_paths import forced_path

pytestmark = pytest.mark.skipif(not kernels.paths(), reason="the C extension is not built")

ENHANCERS = {
    colour.TOWARDS_BLACK: ImageEnhance.Brightness,
    colour.TOWARDS_MEAN_GREY: ImageEnhance.Contrast,
    colour.TOWARDS_OWN_GREY: ImageEnhance.Color,
}
EDGE_FACTORS = [0, 1e-9, 0.5, 1 - 1e-7, 1 - 1e-9, 1, 1 + 1e-9, 1 + 2e-7, 2, -1e-9, -1]
EDGE_FACTORS += [colour.MAX_BLEND_FACTOR, -colour.MAX_BLEND_FACTOR]
EDGE_RADII = [0, 1e-30, 1e-4, 0.5, 1 - 1e-7, 1, math.sqrt(2), 2, math.sqrt(6), 3, colour.MAX_RADIUS]


def shape_of(image):
    return image.height, image.width, len(image.getbands())


def differing_paths(image, expected, kernel, *arguments):
    before, after, wrong = image.tobytes(), expected.tobytes(), []
    for path in kernels.paths():
        pixels = np.frombuffer(before, np.uint8).copy()  # Of the exact size, for AddressSanitizer.
        with forced_path(path):
            kernel(pixels, shape_of(image), *arguments)
        wrong += [path] * (pixels.tobytes() != after)
    return wrong


def converts_like_pillow(image, mode):
    pixels, expected = image.tobytes(), image.convert(mode).tobytes()
    for path in kernels.paths():
        with forced_path(path):
            result = colour.convert(pixels, shape_of(image), image.mode, mode)
        if result.tobytes() != expected or result.readonly or result.shape != (len(expected),):
            return False
    return True


def noise(r, mode, size):
    """Some have few levels, and some only black and white."""
    low, high = r.choice([(0, 255), (0, 255), (0, 1), sorted(r.choices(range(256), k=2))])
    count = math.prod(size) * Image.getmodebands(mode)
    levels = np.random.default_rng(r.getrandbits(32)).integers(low, high + 1, count, np.uint8)
    return Image.frombytes(mode, size, levels * np.uint8(255 if high == 1 else 1))


def random_images(count, modes=("L", "RGB", "RGB")):
    """With a generator for each."""
    for r in map(random.Random, range(count)):
        yield r, noise(r, r.choice(modes), [r.randint(1, r.choice([4, 30, 70, 140])) for _ in "wh"])


def every_triple(mode):
    """All 2**24 pixels, in 256 images."""
    triples = np.empty((256, 256, 3), np.uint8)
    triples[..., 1], triples[..., 2] = np.indices((256, 256))
    for first in range(256):
        triples[..., 0] = first
        yield first, Image.frombytes(mode, (256, 256), triples)


def random_factor(r):
    return r.choice([r.random(), r.uniform(-2, 3), r.randint(0, 20) / 10, r.choice(EDGE_FACTORS)])


def random_radius(r):
    return r.choice(
        [r.uniform(0, 2), r.uniform(0, 10), r.uniform(0, colour.MAX_RADIUS), r.choice(EDGE_RADII)]
    )


def turned(image, turn):
    hue, *others = image.convert("HSV").split()
    hue = hue.point([(level + turn) % 256 for level in range(256)])
    return Image.merge("HSV", (hue, *others)).convert("RGB")


@pytest.mark.parametrize(
    ("kernel", "blur"),
    [(colour.gaussian_blur, ImageFilter.GaussianBlur), (colour.box_blur, ImageFilter.BoxBlur)],
)
def test_blurs(kernel, blur):
    for r, image in random_images(800):
        radii = r.choice([(random_radius(r),) * 2, (random_radius(r), random_radius(r))])
        assert not differing_paths(image, image.filter(blur(radii)), kernel, *radii), (image, radii)


@pytest.mark.exhaustive
def test_every_level_between_every_sum_of_neighbours():
    """Below radius 1 there is a shorter formula, which is wrong near a tie for a few radii."""
    sums, middle = np.indices((511, 256)).reshape(2, -1)
    image = Image.fromarray(
        np.stack([sums // 2, middle, sums - sums // 2], -1).astype(np.uint8).reshape(511, -1)
    )
    for radius in [*np.random.default_rng(0).random(400), *(np.arange(1, 100) / 100)]:
        expected = image.filter(ImageFilter.BoxBlur((radius, 0)))
        assert not differing_paths(image, expected, colour.box_blur, radius, 0), radius


def test_unsharp_mask():
    for r, image in random_images(200):
        percent = r.choice([r.randint(-300, 300), colour.MAX_PERCENT, -colour.MAX_PERCENT])
        settings = random_radius(r), percent, r.choice([r.randint(-2, 30), 100_000, -100_000])
        expected = image.filter(ImageFilter.UnsharpMask(*settings))
        assert not differing_paths(image, expected, colour.unsharp_mask, *settings), (image, settings)


def test_filters_of_three_by_three():
    for r, image in random_images(400):
        weights = r.choice(
            [
                r.choices(range(-3, 6), k=9),
                [r.uniform(-1, 2) for _ in range(9)],
                r.choices([0, colour.MAX_WEIGHT, -colour.MAX_WEIGHT], k=9),
            ]
        )
        scale, offset = r.choice([1, 6, 10, -3, r.uniform(1, 9)]), r.choice([0, 128, r.uniform(-99, 99)])
        expected = image.filter(ImageFilter.Kernel((3, 3), weights, scale, offset))
        assert not differing_paths(image, expected, colour.filter_3x3, scale, offset, weights), (
            image,
            weights,
        )


def test_sharpness():
    for r, image in random_images(300):
        expected = ImageEnhance.Sharpness(image).enhance(factor := random_factor(r))
        assert not differing_paths(image, expected, colour.sharpen, factor), (image, factor)


@pytest.mark.parametrize("towards", ENHANCERS, ids=[cls.__name__ for cls in ENHANCERS.values()])
def test_enhancements(towards):
    for r, image in random_images(300):
        expected = ENHANCERS[towards](image).enhance(factor := random_factor(r))
        assert not differing_paths(image, expected, colour.enhance, towards, factor), (image, factor)


def test_a_mean_half_way_between_two_levels_is_rounded_as_pillow_does():
    for level in range(255):
        pair = Image.frombytes("L", (2, 1), bytes([level, level + 1]))
        expected = ImageEnhance.Contrast(pair).enhance(0)
        assert not differing_paths(pair, expected, colour.enhance, colour.TOWARDS_MEAN_GREY, 0)


def test_a_sum_of_levels_beyond_32_bits():
    white = Image.new("L", (4200, 4100), 255)
    assert not differing_paths(white, white, colour.enhance, colour.TOWARDS_MEAN_GREY, 0.5)


def test_blends_with_a_colour_and_with_an_image():
    for r, image in random_images(300):
        factor, other, channels = random_factor(r), noise(r, image.mode, image.size), shape_of(image)[2]
        expected = Image.blend(other, image, factor)
        assert not differing_paths(image, expected, colour.blend, other.tobytes(), factor), (image, factor)
        plain = r.choice([r.randbytes(channels), r.randbytes(1) * channels])
        expected = Image.blend(Image.new(image.mode, image.size, tuple(plain)), image, factor)
        assert not differing_paths(image, expected, colour.fade, plain, factor), (image, factor)


def test_hue_and_grey():
    for r, image in random_images(150):
        turn = r.randrange(256)
        expected = turned(image, turn) if image.mode == "RGB" else image
        assert not differing_paths(image, expected, colour.turn_hue, turn), image
        assert not differing_paths(image, image.convert("L").convert(image.mode), colour.make_grey), image


@pytest.mark.exhaustive
def test_the_hue_of_every_colour():
    for red, image in every_triple("RGB"):
        turn = red * 7 % 256
        assert not differing_paths(image, turned(image, turn), colour.turn_hue, turn), red


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mode", "new_mode"), [("RGB", "HSV"), ("HSV", "RGB"), ("RGB", "L")])
def test_the_conversion_of_every_colour(mode, new_mode):
    assert [first for first, image in every_triple(mode) if not converts_like_pillow(image, new_mode)] == []


@pytest.mark.parametrize(("mode", "new_mode"), sorted(colour.CONVERSIONS))
def test_conversions(mode, new_mode):
    for _, image in random_images(60, [mode]):
        assert converts_like_pillow(image, new_mode), image


def test_tables_and_histograms():
    for r, image in random_images(200):
        channels = shape_of(image)[2]
        table = r.choice([r.randbytes(256 * channels), r.randbytes(256) * channels])
        assert not differing_paths(image, image.point(list(table)), colour.point, table), image
        assert colour.histogram(image.tobytes(), shape_of(image)) == image.histogram(), image


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        (colour.enhance, (3, 0.5)),
        (colour.enhance, (-1, 0.5)),
        (colour.enhance, (0, colour.MAX_BLEND_FACTOR + 1)),
        (colour.sharpen, (math.nan,)),
        (colour.fade, (b"ab", 0.5)),
        (colour.blend, (bytes(5), 0.5)),
        (colour.point, (bytes(256),)),
        (colour.gaussian_blur, (1, -0.1)),
        (colour.box_blur, (colour.MAX_RADIUS + 1, 1)),
        (colour.unsharp_mask, (1, colour.MAX_PERCENT + 1, 0)),
        (colour.filter_3x3, (0, 0, [0] * 9)),
        (colour.convert, ("L", "RGB")),
        (colour.convert, ("HSV", "L")),
        (colour.convert, ("RGB", "CMYK")),
    ],
)
def test_arguments_that_do_not_fit_are_refused(kernel, arguments):
    pixels = bytearray(range(6))
    with pytest.raises(ValueError, match=r"The kernel|has \d+ bytes"):
        kernel(pixels, (1, 2, 3), *arguments)
    assert pixels == bytes(range(6))


def test_read_only_pixels_are_not_changed():
    with pytest.raises(ValueError, match="read-only"):
        colour.make_grey(bytes(6), (1, 2, 3))

"""The kernels that make a new image against Pillow, on every path that this CPU can run."""

import math
import random

import numpy as np
import pytest
from PIL import Image

from potluck.transforms import kernels
from potluck.transforms.kernels import BICUBIC, BILINEAR, NEAREST, geometry
from tests.support.kernel_paths import forced_path

pytestmark = pytest.mark.skipif(not kernels.paths(), reason="the C extension is not built")


def differing_paths(image, expected, kernel, *arguments):
    pixels = np.frombuffer(image.tobytes(), np.uint8).copy()  # Of the exact size, for AddressSanitizer.
    pixels.flags.writeable = False
    wrong = []
    for path in kernels.paths():
        with forced_path(path):
            result = kernel(pixels, (image.height, image.width, len(image.mode)), *arguments)
        assert (result.readonly, result.ndim, result.format) == (False, 1, "B")
        wrong += [path] * (bytes(result) != expected.tobytes())
    assert pixels.tobytes() == image.tobytes()
    return wrong


def side(r):
    return r.randint(1, r.choice([4, 30, 70, 70, 280]))


def random_images(count, modes=("L", "RGB", "RGB")):
    """With a generator for each. Few levels make ties, and black and white make a cubic overshoot."""
    for seed in range(count):
        r = random.Random(seed)
        mode, size = r.choice(modes), (side(r), side(r))
        noise = np.frombuffer(r.randbytes(math.prod(size) * len(mode)), np.uint8)
        levels = r.choice(
            [noise, noise, (noise >> 7) * np.uint8(255), noise // 90 * np.uint8(10) + np.uint8(99)]
        )
        yield r, Image.frombytes(mode, size, levels.tobytes())


def test_place():
    for r, image in random_images(500, ("L", "LA", "RGB", "RGBA")):
        width, height, fill = side(r) - 1, side(r) - 1, r.randbytes(len(image.mode))
        left, top = r.randint(-image.width - 1, width + 1), r.randint(-image.height - 1, height + 1)
        expected = Image.new(image.mode, (width, height), tuple(fill))
        expected.paste(image, (left, top))
        assert not differing_paths(image, expected, geometry.place, (height, width), left, top, fill), image


@pytest.mark.parametrize("offset", [2**20, -(2**20), 2**32, -(10**30)])
def test_an_image_placed_far_away_leaves_the_fill(offset):
    assert geometry.place(b"abcd", (2, 2, 1), (1, 3), offset, 0, b"-") == b"---"


def random_matrix(r):
    angle, shear = r.uniform(-4, 4), r.choice([r.uniform(-1, 1), 0.1, 0.25, -0.5])
    cos, sin, (x, y) = math.cos(angle), math.sin(angle), (r.uniform(-20, 40) for _ in "xy")
    scales = [r.choice([r.uniform(0, 1), r.uniform(0, 7), r.uniform(-3, 0), 0.1, 0.5, 2, 0]) for _ in "xy"]
    affine = r.choice(
        [
            (cos, sin, x, -sin, cos, y),
            (cos, sin, x, -sin, cos, y),
            (1, shear, 0, 0, 1, 0),
            (1, 0, 0, shear, 1, 0),
            (1, 0, r.choice([x, int(x)]), 0, 1, r.choice([y, int(y)])),
            (-1, 0, r.randint(0, 50), 0, -1, r.randint(0, 50)),
            (scales[0], 0, r.choice([x, 0, 70]), 0, scales[1], r.choice([y, 0])),
            (scales[0], 0, r.choice([x, 0, 70]), 0, scales[1], r.choice([y, 0])),
            [r.uniform(-2, 2) for _ in range(6)],
        ]
    )
    return (*affine, *r.choice([(), (), (), (0, 0), [r.uniform(-0.0017, 0.01) for _ in "xy"]]))


@pytest.mark.parametrize("resample", [NEAREST, BILINEAR, BICUBIC])
def test_warp(resample):
    for r, image in random_images(900):
        matrix, fill = random_matrix(r), r.randbytes(len(image.mode))
        size = r.choice([image.size, (side(r), side(r))])
        method = Image.AFFINE if len(matrix) == 6 else Image.PERSPECTIVE
        expected = image.transform(size, method, matrix, resample, fillcolor=tuple(fill))
        arguments = size[::-1], matrix, resample
        assert geometry.can_warp((image.height, image.width, len(fill)), *arguments)
        assert not differing_paths(image, expected, geometry.warp, *arguments, fill), (image, arguments)


@pytest.mark.parametrize(
    ("size", "matrix", "resample"),
    [
        ((2, 2), (1, 0.5, 32_000, 0, 1, 0), NEAREST),
        ((2, 2), (1, 0.5, 0, math.nan, 1, 0), BILINEAR),
        ((2, 2), (1, 0.5, 0, 0, math.inf, 0), BICUBIC),
        ((2, 2), (1, 0, -0.5, 0, 1, 0, -2, 0), BILINEAR),
        ((2, 2), (1, 0.5, 0, 0, 1, 0), kernels.LANCZOS),
        ((0, 2), (1, 0.5, 0, 0, 1, 0), BILINEAR),
    ],
)
def test_warps_without_a_kernel_are_refused(size, matrix, resample):
    assert not geometry.can_warp((2, 2, 1), size, matrix, resample)
    with pytest.raises(ValueError, match="no warp"):
        geometry.warp(bytes(4), (2, 2, 1), size, matrix, resample, b"-")


@pytest.mark.parametrize("method", range(2, 7))
def test_transpose(method):
    for _, image in random_images(200):
        assert not differing_paths(image, image.transpose(method), geometry.transpose, method), image


def test_reduce():
    for r, image in random_images(900):
        factor = tuple(r.randint(1, r.choice([4, 4, 9, 300])) for _ in "xy")
        (left, right), (top, bottom) = (sorted(r.sample(range(end + 1), 2)) for end in image.size)
        box = r.choice([(0, 0, *image.size), (left, top, right, bottom)])
        assert not differing_paths(image, image.reduce(factor, box), geometry.reduce, factor, box), image

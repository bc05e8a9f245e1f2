"""The kernels that work in place against Pillow, on every path that this CPU can run."""

import random

import numpy as np
import pytest
from PIL import Image, ImageOps

from potluck.transforms import kernels
from potluck.transforms.kernels import edits
from tests.support.kernel_paths import forced_path

pytestmark = pytest.mark.skipif(not kernels.paths(), reason="the C extension is not built")


def differing_paths(image, expected, kernel, *arguments):
    before, after, shape = image.tobytes(), expected.tobytes(), (image.height, image.width, len(image.mode))
    wrong = []
    for path in kernels.paths():
        pixels = np.frombuffer(before, np.uint8).copy()  # Of the exact size, for AddressSanitizer.
        with forced_path(path):
            kernel(pixels, shape, *arguments)
        wrong += [path] * (pixels.tobytes() != after)
    return wrong


def random_images(count):
    """With a generator for each. Some have few levels, and some only black and white."""
    for seed in range(count):
        r = random.Random(seed)
        shape = [r.randint(1, r.choice([4, 30, 70, 70])) for _ in "hw"] + r.choice([[], [3], [3]])
        low, high = r.choice([(0, 255), (0, 1), sorted(r.choices(range(256), k=2))])
        levels = np.random.default_rng(seed).integers(low, high + 1, shape, np.uint8)
        yield r, Image.fromarray(levels * np.uint8(255 if high == 1 else 1))


def test_autocontrast_and_equalize():
    for _, image in random_images(400):
        assert not differing_paths(image, ImageOps.autocontrast(image), edits.spread, False), image
        assert not differing_paths(image, ImageOps.equalize(image), edits.spread, True), image

"""Image files: made ones, and real ones from a folder that is not part of the project."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("POTLUCK_TEST_DATA") or ROOT.parent / "shared" / "data")


def real_data(name):
    if not (DATA / name).is_dir():
        pytest.skip(f"needs real data in {DATA / name}; set POTLUCK_TEST_DATA")
    return DATA / name


def picture(seed, width=120, height=90):
    """Smooth areas and noise, different for every seed."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(256, size=(5, 6, 3), dtype=np.uint8)).resize((width, height))
    noise = generator.integers(-20, 21, size=(height, width, 3))
    return Image.fromarray((np.asarray(coarse) + noise).clip(0, 255).astype(np.uint8))


def write_image_folder(root, count, width=120, height=90, seed=0):
    """Distinct JPEGs of slightly different sizes, in three classes."""
    for number in range(count):
        path = Path(root, f"class{number % 3}", f"{number:05}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture([seed, number], width + number % 7, height + number % 5).save(path, subsampling=number % 3)
    return Path(root)

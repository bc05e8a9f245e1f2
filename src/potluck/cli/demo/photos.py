"""The demo's images: a sample of the user's, or synthetic ones."""

import os
import random
import time
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

_SUFFIXES = {".jpg", ".jpeg", ".png"}
_MOST_LISTED = 50_000
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def find_images(folder: Path) -> list[Path]:
    """Return the JPEG and PNG files in a folder and below it, in a fixed random order."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    files = sorted(islice(_walk(folder), _MOST_LISTED))
    if not files:
        raise ValueError(f"There are no JPEG or PNG files in {folder} or below it.")
    random.Random(0).shuffle(files)
    return files


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file())


def is_image(path: Path, *, decode: bool = False) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                return not decode or bool(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
    except _UNREADABLE:
        return False


def seconds_per_image(sample: list[Path]) -> float:
    """Estimate the time that one core spends on each image under torch's loader."""
    is_image(sample[0], decode=True)
    began = time.perf_counter()
    for path in sample:
        is_image(path, decode=True)
    return (time.perf_counter() - began) / len(sample) + 0.002  # Converting, normalising and collating.


def write_synthetic(folder: Path, count: int, scenes: int = 40, quality: int = 95) -> list[Path]:
    """Write JPEGs the size of ImageNet's. A few scenes repeat, made distinct by trailing bytes."""
    folder.mkdir(exist_ok=True)
    files = [folder / f"{number:06}.jpg" for number in range(count)]
    for number, path in enumerate(files):
        if path.exists():
            continue
        if number < scenes:
            _scene(np.random.default_rng(number)).save(path, quality=quality, subsampling="4:4:4")
        else:
            path.write_bytes(files[number % scenes].read_bytes() + str(number).encode())
    return files


def _scene(generator: np.random.Generator) -> Image.Image:
    """Return an image of noise at several scales, which compresses about as well as a photo."""
    width, height = (500, 375) if generator.random() < 0.75 else (375, 500)
    pixels = np.full((height, width, 3), 128.0)
    for cell, strength, bands in ((100, 60, 3), (20, 25, 3), (4, 14, 1), (1, 5, 1)):
        noise = generator.uniform(-strength, strength, (bands, height // cell + 1, width // cell + 1))
        layers = [Image.fromarray(band).resize((width, height)) for band in noise.astype(np.float32)]
        pixels += np.dstack([np.asarray(layer) for layer in layers])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

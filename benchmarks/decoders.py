"""Later epochs with each decoder, and with datasets that nothing speeds up, beside torch's loader.

python -m benchmarks.decoders PHOTOS
"""

import functools
import importlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import potluck
from benchmarks.common import describe_machine, parser, print_ratio
from potluck.cli.demo.job_group import private_server
from potluck.cli.demo.photos import find_images
from potluck.machine.timeouts import timeouts


class Case(NamedTuple):
    module: str
    suffix: str
    read: Callable[[Any, str], Any]
    side: int | None = None  # Of the images, if they are not to be photos.
    target: float | None = None


def compute(numpy: Any, path: str) -> Any:
    return numpy.sort(numpy.random.default_rng(len(path)).random(20_000))


CASES = {
    "imread": Case("cv2", "jpg", lambda cv2, path: cv2.imread(path)),
    "imdecode": Case("cv2", "jpg", lambda cv2, path: cv2.imdecode(np.fromfile(path, np.uint8), 1)),
    "torchvision": Case("torchvision.io", "jpg", lambda io, path: io.decode_image(path)),
    "torchcodec": Case("torchcodec.decoders", "jpg", lambda codec, path: codec.decode_image(path)),
    "webp": Case("PIL.Image", "webp", lambda image, path: np.asarray(image.open(path))),
    "flac": Case("soundfile", "flac", lambda soundfile, path: soundfile.read(path, dtype="float32")[0]),
    "small-jpeg": Case("cv2", "jpg", lambda cv2, path: cv2.imread(path), 128),
    "small-png": Case("cv2", "png", lambda cv2, path: cv2.imread(path), 64),
    "numpy": Case("numpy", "bmp", compute, 1, 0.95),
    "bmp": Case("cv2", "bmp", lambda cv2, path: cv2.imread(path), 64, 0.95),
    "wav": Case("soundfile", "wav", lambda soundfile, path: soundfile.read(path)[0], None, 0.95),
}


class Reading(torch.utils.data.Dataset[Any]):
    def __init__(self, case: Case, paths: list[str]) -> None:
        self.read, self.paths = functools.partial(case.read, importlib.import_module(case.module)), paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return torch.tensor(np.asarray(self.read(self.paths[index])).flat[:3])


def write_files(case: Case, photos: list[Path], folder: str, count: int) -> list[str]:
    paths = [f"{folder}/{number}.{case.suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        if case.module == "soundfile":
            noise = np.random.default_rng(number).normal(0, 0.05, 80_000 if case.suffix == "flac" else 8000)
            importlib.import_module("soundfile").write(path, noise, 16_000)
        else:  # Turned by an angle of its own, so that no two files are equal.
            image = Image.open(photos[number % len(photos)]).convert("RGB").rotate(number // len(photos))
            (image.resize((case.side, case.side)) if case.side else image).save(
                path, quality=90, icc_profile=None
            )
    os.sync()
    time.sleep(timeouts.file_settle_s)
    return paths


def rate(loader: Any) -> float:
    """Over whole epochs, for a second at least."""
    began, samples = time.perf_counter(), 0
    while time.perf_counter() < began + 1:
        samples += sum(len(batch) for batch in loader)
    return samples / (time.perf_counter() - began)


def compare(dataset: Reading, workers: int, repeats: int) -> list[tuple[float, float]]:
    with private_server(8 << 30) as environment:
        os.environ.update(environment)
        theirs, ours = (
            cls(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
            for cls in (torch.utils.data.DataLoader, potluck.DataLoader)
        )
        rate(theirs), rate(ours)  # The first epochs.
        return [(rate(theirs), rate(ours)) for _ in range(repeats)]


def main() -> None:
    arguments = parser(__doc__, list(CASES))
    arguments.set_defaults(files=800)
    options = arguments.parse_args()
    print(describe_machine())
    torch.set_num_threads(1)
    for name in options.cases:
        if not importlib.util.find_spec((case := CASES[name]).module.partition(".")[0]):
            print(f"{name}: {case.module} is not installed")
            continue
        with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
            dataset = Reading(case, write_files(case, find_images(options.photos), folder, options.files))
            for workers in (0, 2):
                print_ratio(
                    f"{name}, {workers} workers", compare(dataset, workers, options.repeats), case.target
                )


if __name__ == "__main__":
    main()

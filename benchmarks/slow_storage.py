"""The cases of `benchmarks.storage` in which each open waits: two workers, and a pool of a tenth."""

import argparse
import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import soundfile
import torch
import xxhash
from PIL import Image
from torchvision import datasets

import potluck
from benchmarks.common import Files, distinct_files, print_ratio
from benchmarks.slow_mount import mounted
from potluck.cli.demo.job import imagenet_recipe
from potluck.cli.demo.job_group import private_server

FAST = "fast-disk"

_TARGET = 5
_BATCH, _WORKERS = 32, 2
_CLIP = 32_000  # Two seconds of speech.


class Listed(torch.utils.data.Dataset):
    """Calls a function on each of a list of files."""

    def __init__(self, root: Path, load: Callable[[str], Any]) -> None:
        self.paths, self.load = sorted(map(str, root.glob("*/*"))), load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.paths[index]), index


class Built(torch.utils.data.Dataset):
    """Has no list of its files."""

    def __init__(self, root: Path) -> None:
        self.root, self.transform = root, imagenet_recipe()
        self.count, self.suffix = len(files := list(root.glob("*/*"))), files[0].suffix

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.root / f"class{index % 10}" / f"{index:06}{self.suffix}")
        return self.transform(image.convert("RGB")), index


def by_opencv(path: str) -> Any:
    return cv2.resize(cv2.imread(path), (224, 224))


def by_soundfile(path: str) -> Any:
    return soundfile.read(path, dtype="float32")[0]


@potluck.shared
def spectrum(path: str) -> Any:
    return np.abs(np.fft.rfft(np.load(path).reshape(-1, 400))).astype(np.float32)


CASES: dict[str, tuple[str, Callable[[Path], Any]]] = {  # The kind of file, and the dataset.
    "ImageFolder": ("photos", lambda root: datasets.ImageFolder(root, imagenet_recipe())),
    "built-paths": ("photos", Built),
    "cv2.imread": ("photos", lambda root: Listed(root, by_opencv)),
    "soundfile-flac": ("flac", lambda root: Listed(root, by_soundfile)),
    "soundfile-wav": ("wav", lambda root: Listed(root, by_soundfile)),
    "shared": ("npy", lambda root: Listed(root, spectrum)),
}


@contextlib.contextmanager
def files_of(kind: str, options: argparse.Namespace) -> Iterator[Files]:
    with distinct_files(options.photos, options.files if kind == "photos" else 0) as files:
        if kind != "photos":
            files.count, files.decoded_bytes = options.files, options.files * _CLIP * 4
            (folder := Path(files.folder, "clips")).mkdir()
            for number in range(files.count):
                noise = np.random.default_rng(number).normal(0, 0.01, _CLIP)
                clip = (0.3 * np.sin(np.arange(_CLIP) * 0.05) + noise).astype(np.float32)
                path = folder / f"{number:06}.{kind}"
                np.save(path, clip) if kind == "npy" else soundfile.write(path, clip, 16_000)
        yield files


def epochs(loader_class: Any, dataset: Any, count: int) -> tuple[list[float], list[list[int]], Any]:
    """Return each epoch's samples a second and the hashes of its batches, and the loader."""
    torch.manual_seed(0)
    loader, rates, hashes = loader_class(dataset, _BATCH, shuffle=True, num_workers=_WORKERS), [], []
    for _ in range(count):
        began = time.perf_counter()
        hashes.append([xxhash.xxh3_64_intdigest(part.numpy()) for batch in loader for part in batch])
        rates.append(len(dataset) / (time.perf_counter() - began))
    return rates, hashes, loader


@contextlib.contextmanager
def new_pool(files: Files, **settings: str) -> Iterator[None]:
    with private_server(files.decoded_bytes // 10) as home, mock.patch.dict(os.environ, home | settings):
        yield


def run(case: str, options: argparse.Namespace) -> None:
    if case == FAST:
        run_on_fast_disk(options)
        return
    kind, build = CASES[case]
    with files_of(kind, options) as files, mounted(files.folder, options.wait_ms) as mount:
        dataset, runs = build(mount.folder), []
        for _ in range(options.repeats):
            [theirs], [expected], _ = epochs(torch.utils.data.DataLoader, dataset, 1)  # Its epochs are alike.
            with new_pool(files):
                before = len(mount.opened())
                ours, hashes, first_job = epochs(potluck.DataLoader, dataset, 2)
                [beside], [hashes_beside], _ = epochs(potluck.DataLoader, build(mount.folder), 1)
                opens = (len(mount.opened()) - before) / (3 * files.count)
            assert hashes[0] == hashes_beside == expected, "the batches differ"
            runs.append([(theirs, rate) for rate in (*ours, beside)])
    names = ("first epoch", "second epoch", "first epoch of a second job")
    for name, rates in zip(names, zip(*runs, strict=True), strict=True):
        print_ratio(f"{case}, {name}", rates, None if (case, name) == ("built-paths", names[0]) else _TARGET)
    stats = first_job.stats()
    print(
        f"  {stats.read_ahead / stats.samples:.0%} read ahead, {opens:.2f} opens for each sample", flush=True
    )


def run_on_fast_disk(options: argparse.Namespace) -> None:
    """Compare the workers' CPU time with and without the probes, for files in the page cache."""
    with files_of("photos", options) as files:
        dataset, seconds = CASES["ImageFolder"][1](Path(files.folder)), {"": [], "0": []}
        for setting in [*seconds] * options.repeats:
            with new_pool(files, POTLUCK_READ_AHEAD=setting):
                before = resource.getrusage(resource.RUSAGE_CHILDREN)
                loader = epochs(potluck.DataLoader, dataset, 2)[2]
                after = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds[setting].append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
            assert not loader.stats().read_ahead
    print(f"{FAST}: {min(seconds['']) / min(seconds['0']):.3f} times the CPU time with POTLUCK_READ_AHEAD=0")

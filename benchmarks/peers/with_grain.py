"""Grain, which leaves images to other libraries: here OpenCV. Its workers import this file, and not torch."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import cv2
import grain
import numpy as np
from absl import flags

from benchmarks.peers.recipe import SIDE, crop_box, list_files, normalised

if TYPE_CHECKING:
    from benchmarks.jobs import JobSpec

cv2.setNumThreads(1)  # Grain's threads or workers fill the cores.


def prepare(spec: "JobSpec") -> list[tuple[str, int]]:
    import torch

    torch.set_num_threads(1)
    flags.FLAGS.mark_as_parsed()  # Grain's workers are given its flags.
    return list_files(spec.folder)


def _load(file: tuple[str, int], generator: np.random.Generator) -> tuple[np.ndarray, int]:
    image = cv2.imdecode(np.fromfile(file[0], np.uint8), cv2.IMREAD_COLOR_RGB)
    left, top, width, height = crop_box(image.shape[1], image.shape[0], generator.uniform)
    image = cv2.resize(image[top : top + height, left : left + width], (SIDE, SIDE))
    return cv2.flip(image, 1) if generator.random() < 0.5 else image, file[1]


def _to_tensors(batch: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
    import torch

    return normalised(torch.from_numpy(batch[0])), torch.tensor(batch[1])


def epochs(spec: "JobSpec", files: list[tuple[str, int]]) -> Iterator[Iterable[Any]]:
    reading = grain.ReadOptions(spec.extras["threads"], spec.extras["prefetch"])
    workers = grain.MultiprocessingOptions(spec.extras["workers"])
    for seed in itertools.count(1000 * spec.seed):
        samples = grain.MapDataset.source(files).seed(seed).shuffle().random_map(_load)
        yield samples.to_iter_dataset(reading).batch(spec.batch_size).mp_prefetch(workers).map(_to_tensors)

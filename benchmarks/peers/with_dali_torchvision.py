"""DALI's stand-in for torchvision's v2 transforms, on the CPU, in torch's loader."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from nvidia.dali.experimental import torchvision as dali
from torchvision.datasets import ImageFolder

from benchmarks.jobs import JobSpec
from benchmarks.peers.recipe import MEAN, SIDE, STD
from benchmarks.peers.with_torch import arguments


def prepare(spec: JobSpec) -> ImageFolder:
    steps = [dali.RandomResizedCrop(SIDE), dali.RandomHorizontalFlip(), dali.PILToTensor()]
    normalize = dali.Normalize([255 * value for value in MEAN], [255 * value for value in STD])
    return ImageFolder(spec.folder, dali.Compose([*steps, normalize], num_threads=1))


def epochs(spec: JobSpec, dataset: ImageFolder) -> Iterator[Iterable[Any]]:
    return itertools.repeat(torch.utils.data.DataLoader(dataset, **arguments(spec)))

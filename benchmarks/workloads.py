"""Five loads whose best settings differ, for the tuning benchmark."""

import multiprocessing
import random
import time
from dataclasses import dataclass

import torch
from torchvision import datasets

from potluck.cli.demo.job import imagenet_recipe

BATCH_SIZE = 16

_LENGTH = 1_000_000  # No run reaches the end of an epoch.
_RARE = 250
_GROWTH, _GROWTH_STEPS = 5_000_000, 30


@dataclass(frozen=True)
class Workload:
    about: str
    then: str  # What it turns into mid-run. That has a grid of its own, so the judge knows its best rate.
    step_s: float = 0.0
    cap: int | None = None


WORKLOADS = {
    "photos": Workload("real photos through the ImageNet training recipe", then="storage"),
    "storage": Workload("waits of 5 to 20 ms, and 2 ms of CPU", then="step"),
    "rare": Workload("2 ms of CPU, and a wait of 250 ms for one sample in 250", then="photos"),
    "memory": Workload("workers that wait 10 ms a sample and grow to 150 MB", "photos", cap=1_200_000_000),
    "step": Workload("the slow storage, and a step of 64 ms", then="rare", step_s=0.064),
}


class Load(torch.utils.data.Dataset):
    """Does one workload's work for each sample. `become` reaches workers that are already running."""

    def __init__(self, name: str, photos: str) -> None:
        self._photos = datasets.ImageFolder(photos, imagenet_recipe())
        self._current = multiprocessing.RawValue("i")
        self._kept: list[bytes] = []
        self.become(name)

    @property
    def name(self) -> str:
        return list(WORKLOADS)[self._current.value]

    def become(self, name: str) -> None:
        self._current.value = list(WORKLOADS).index(name)

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        name = self.name
        if name == "photos":
            return self._photos[index * 7919 % len(self._photos)]
        if name == "memory":
            if len(self._kept) < _GROWTH_STEPS:
                self._kept.append(b"x" * _GROWTH)
            _work(0.001, 0.010)
        elif name == "rare":
            _work(0.002, 0.25 * (index % _RARE == random.Random(index // _RARE).randrange(_RARE)))
        else:
            _work(0.002, random.Random(index).uniform(0.005, 0.020))
        return torch.zeros(3, 32, 32), index


def collate(samples: list[tuple[torch.Tensor, int]]) -> list[torch.Tensor]:
    """A batch in which the workload changed has samples of two shapes."""
    alike = [sample for sample in samples if sample[0].shape == samples[-1][0].shape]
    return torch.utils.data.default_collate(alike)


def _work(cpu_s: float, wait_s: float) -> None:
    if wait_s:
        time.sleep(wait_s)
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        pass

"""Datasets for real trials, and settings under which those take a moment."""

import os
import time

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import potluck

QUICK = {"trial_seconds": 0.01, "max_workers": 1, "max_prefetch": 1, "progress": False}
Torch = torch.utils.data.DataLoader
both = pytest.mark.parametrize("cls", [Torch, potluck.DataLoader], ids=["torch", "potluck"])


def tune(loader, search="grid", **options):
    return potluck.tune(loader, search, **QUICK | options)


class Sleepy(Dataset):
    def __init__(self, length=64, wait_s=0.001):
        self.length, self.wait_s, self.reads = length, wait_s, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        self.reads += 1
        return torch.rand(4), index


class Logged(Sleepy):
    """Appends each index that it is asked for to a file, with the trial's process group."""

    def __init__(self, log, length):
        super().__init__(length)
        self.log = log

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            file.write(f"{os.getpgid(0)} {index}\n")
        return super().__getitem__(index)

    def by_trial(self):
        trials = {}
        for group, index in map(str.split, self.log.read_text().splitlines()):
            trials.setdefault(group, set()).add(int(index))
        return list(trials.values())


class Calling(Sleepy):
    def __init__(self, function, length=64):
        super().__init__(length)
        self.function = function

    def __getitem__(self, index):
        self.function(index)
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __init__(self, length, workers=None):
        self.length, self.workers = length, workers

    def __iter__(self):
        info = get_worker_info()
        assert self.workers in (None, info.num_workers if info else 0)
        return iter(range(self.length))

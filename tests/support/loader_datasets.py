"""Datasets for the loader's tests, importable by spawned workers."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

WIDE = 8192  # Floats in a sample, so that even one is too large to travel inside a pickle.


def draws():
    return torch.rand(2), random.random(), np.random.rand(2)


def identity(value):
    return value


class Made(Dataset):
    """Sample `index` is `make(index)`."""

    def __init__(self, make, length=8):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Noisy(Dataset):
    """Draws from all three global generators, and tells which worker did."""

    def __init__(self, length=11):
        self.length, self.epoch = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        info = get_worker_info()
        worker = (info.id, info.num_workers, info.seed, info.dataset is self) if info else ()
        return index, self.epoch, worker, *draws()


class Stream(IterableDataset):
    """Each worker yields a different number of samples."""

    def __init__(self, lengths=(7, 2, 12)):
        self.lengths = lengths

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return ((worker, number, *draws()) for number in range(self.lengths[worker]))


def wide(index):
    return torch.full((WIDE,), float(index))


def wide_and_random(index):
    return wide(index), *draws()


def pid(_):
    return os.getpid()


def reseed_numpy(worker):
    np.random.seed(100 + worker)


def buffer_of(tensor):
    """The inode of the batch buffer that holds the tensor, or None. Unlike an address, it is not recycled."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            if "potluck-batch" in line:
                span, _, _, _, inode, *_ = line.split()
                start, end = (int(edge, 16) for edge in span.split("-"))
                if start <= tensor.data_ptr() < end:
                    return int(inode)
    return None

"""A script for `potluck verify` that sets a start method, and whose dataset fails in a forked worker."""

import multiprocessing
import sys

import torch
from torch.utils.data import DataLoader


class Unforked:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert __name__ != "__main__", "the worker was forked from the script"
        return torch.rand(2) + index


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    for _ in DataLoader(Unforked(), 2, shuffle=True, num_workers=1):
        raise AssertionError("the script must not train")

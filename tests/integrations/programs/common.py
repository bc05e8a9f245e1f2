"""What the programs compare. Each takes a folder of images as its first argument."""

import contextlib
import logging
import random
import sys

import numpy as np
import torch


def images():
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(sys.argv[1], transforms.Compose(steps))


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def epochs(loader, count=2):
    seed()
    return [batch for _ in range(count) for batch in loader]


def assert_equal(ours, theirs):
    assert len(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


@contextlib.contextmanager
def notices():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("potluck").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("potluck").removeHandler(handler)

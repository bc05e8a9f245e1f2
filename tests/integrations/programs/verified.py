"""Loaders for `potluck verify`, one for each verdict."""

import os

import torch
from common import images
from torch.utils.data import DataLoader
from torchvision import transforms

import potluck
from potluck.context.fetch import current


def unseeded(tensor):
    return tensor + int.from_bytes(os.urandom(2), "big")


def faulty(tensor):
    """Stands for a fault of Potluck's."""
    return tensor + (current.fetch is not None)


def broken(tensor):
    raise KeyError("no such label")


class Named(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, 5, collate_fn=lambda rows: {"x": torch.stack([row[0] for row in rows])})


def with_step(step):
    dataset = images()
    dataset.transform = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor(), step])
    return dataset


torch.multiprocessing.set_start_method("fork")  # This script has no guard, which the others need.
print("the script's own output")
opened = os.open(__file__, os.O_RDONLY)
loaders = [
    DataLoader(images(), 5, shuffle=True, num_workers=2),
    potluck.DataLoader(images(), 5, shuffle=True, num_workers="auto", share="all"),
    DataLoader(with_step(unseeded), 5),
    Named(with_step(faulty)),
    DataLoader(with_step(broken), 5),
    DataLoader(range(9), collate_fn=lambda _: os.read(opened, 8)),  # Each pass must start at the same offset.
    DataLoader(range(9), collate_fn=lambda _: os._exit(3)),
]
for _ in loaders[0]:
    raise AssertionError("the script must not train")

"""Several loaders in one process, which are several jobs, on a folder five times the size of their pool."""

import random

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

import potluck
from potluck.loader.epoch.seeding import Seeder, seed_all
from potluck.machine.timeouts import timeouts
from tests.support.pools import start_server

FILES = 240
SMALL_POOL = FILES * 123 * 92 * 3 // 5


def small_server(home, monkeypatch, memory=SMALL_POOL):
    """With no wait or pause that depends on how busy the machine is."""
    monkeypatch.setenv("POTLUCK_MEMORY", f"{memory}B")
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "job_report_s", 0)
    monkeypatch.setattr(timeouts, "metrics_update_s", 0)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)
    monkeypatch.setattr(timeouts, "pool_full_s", 0)
    return start_server(home, memory)


def augmentation(*more):
    steps = [
        transforms.RandomResizedCrop(24),
        transforms.RandomHorizontalFlip(),
        *more,
        transforms.ToTensor(),
    ]
    return transforms.Compose(steps)


def slow_step():
    """So slow that sharing its results pays on any machine."""
    return transforms.RandomRotation(30, transforms.InterpolationMode.BICUBIC)


def numbered_folder(root, transform=None):
    """An `ImageFolder` in which each label is the file's number."""
    dataset = datasets.ImageFolder(root, transform or augmentation())
    dataset.samples = dataset.imgs = [(path, number) for number, (path, _) in enumerate(dataset.samples)]
    return dataset


class Backwards(torch.utils.data.Dataset):
    """A class of the user's own, with the same files in another order, which draws from every generator."""

    def __init__(self, root):
        self.paths, self.transform = sorted(root.glob("*/*.jpg"), reverse=True), augmentation()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        pixels = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return pixels + random.random() + np.random.random(), len(self.paths) - 1 - index


def loader_of(dataset, seed, batch_size=6, share="order", **how):
    shuffle = None if how.keys() & {"sampler", "batch_sampler"} else True
    generator = torch.Generator().manual_seed(seed)
    return potluck.DataLoader(dataset, batch_size, shuffle, generator=generator, share=share, **how)


def job_seed(seed):
    """The first draw of torch's loader."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed)))


def under_torchvision(dataset, salt, indices=None, names=None):
    """Each label's pixels, made outside any loader under the sample's own seed."""
    indices, found = list(range(len(dataset)) if indices is None else indices), {}
    for index, seed in zip(indices, Seeder(salt, 0).seeds(names or indices).samples, strict=True):
        seed_all(seed)
        pixels, label = dataset[index]
        found[label] = pixels
    return found


def samples_of(loader):
    for pixels, labels in loader:
        yield from (
            zip(labels.tolist(), pixels.clone(), strict=True) if loader.batch_sampler else [(labels, pixels)]
        )


def side_by_side(loaders, after_each=lambda count: None):
    """One epoch of each as (label, pixels), a sample at a time in turn."""
    epochs = [[] for _ in loaders]
    running = {number: samples_of(loader) for number, loader in enumerate(loaders)}
    while running:
        for number, samples in list(running.items()):
            if (sample := next(samples, None)) is None:
                del running[number]
            else:
                epochs[number].append(sample)
        after_each(len(epochs[0]))
    return epochs


def labels_of(epoch):
    return [label for label, _ in epoch]


def assert_epoch(epoch, expected):
    assert sorted(labels_of(epoch)) == sorted(expected)
    assert [label for label, pixels in epoch if not torch.equal(pixels, expected[label])] == []


def total(loaders, name):
    return sum(getattr(loader.stats(), name) for loader in loaders)

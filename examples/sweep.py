"""Three jobs with different learning rates, which decode each image once between them.

    python examples/sweep.py [FOLDER]

The jobs know nothing of each other. They could as well be started from three terminals.
"""

import multiprocessing
import sys

import synthetic
import torch
from torch import nn
from torchvision import datasets, transforms

from potluck import DataLoader


def train(folder, rate):
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers="auto", share="order")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(dataset.classes)))
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
    stats = loader.stats()
    sys.stdout.write(f"lr {rate}: loss {loss.item():.3f}, decoded {stats.decoded}, reused {stats.reused}\n")


if __name__ == "__main__":
    with synthetic.images(sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        jobs = [multiprocessing.Process(target=train, args=(folder, rate)) for rate in (0.01, 0.1, 1.0)]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
    sys.exit(any(job.exitcode for job in jobs))

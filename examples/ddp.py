"""Plain torch code for two ranks on the CPU. The launcher gives them Potluck's loader and one pool.

potluck run examples/ddp.py [FOLDER]
"""

import os
import sys
import tempfile

import synthetic
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

RANKS = 2


def train(rank, folder, meeting):
    dist.init_process_group("gloo", f"file://{meeting}/ranks", rank=rank, world_size=RANKS)
    chain = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    dataset = datasets.ImageFolder(folder, chain)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=16, sampler=sampler, num_workers=1)
    layers = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(dataset.classes)))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    given = sys.argv[1] if len(sys.argv) > 1 else None
    with synthetic.images(given) as folder, tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(train, (folder, meeting), RANKS, start_method="fork")

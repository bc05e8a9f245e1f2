"""One of two ranks, in code that doesn't name Potluck. 23 samples don't divide between them."""

import os
import sys

import torch
import torch.distributed as dist
from common import assert_equal, images, seed
from torch.utils.data import DataLoader, DistributedSampler, Subset


class Indexed(Subset):
    __getitems__ = None

    def __getitem__(self, index):
        return self.dataset[index][0], index


def train(loader):
    """Each step needs the other rank, so one with more batches would hang."""
    seed()
    model, batches = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1)), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        seen = []
        for batch in loader:
            model(batch[0]).sum().backward()
            batches.append(batch)
            seen += batch[1].tolist()
        assert sorted(seen) == sorted(loader.sampler)
    return batches


rank = int(os.environ["RANK"])
torch.multiprocessing.set_start_method("fork")  # This script has no guard, which the others need.
dist.init_process_group("gloo", f"file://{sys.argv[2]}/ranks", rank=rank, world_size=2)
dataset = Indexed(images(), range(23))
for drop_last in (False, True):
    options = {"batch_size": 5, "sampler": DistributedSampler(dataset, drop_last=drop_last), "num_workers": 1}
    os.environ["POTLUCK_DISABLE"] = "1"
    expected = train(DataLoader(dataset, **options))
    del os.environ["POTLUCK_DISABLE"]
    loader = DataLoader(dataset, **options)
    assert_equal(train(loader), expected)
    assert loader.stats().reused
    train(DataLoader(dataset, **options | {"num_workers": "auto", "share": "order"}))
dist.destroy_process_group()

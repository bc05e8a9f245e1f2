"""One rank of a job on several machines, which needs no Ray. Prints what it read in two epochs."""

import glob
import json
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DistributedSampler

import potluck


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(glob.glob(f"{folder}/*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).convert("RGB").resize((8, 8))), index


folder, rank, os.environ["GLOO_SOCKET_IFNAME"], store = sys.argv[1:]
dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=2)
dataset = Photos(folder)
sampler = DistributedSampler(dataset)
ours, torchs = (cls(dataset, 4, sampler=sampler) for cls in (potluck.DataLoader, torch.utils.data.DataLoader))
total = torch.zeros((), dtype=torch.int64)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for (pixels, indices), expected in zip(ours, torchs, strict=True):
        assert torch.equal(pixels, expected[0])
        assert torch.equal(indices, expected[1])
        dist.all_reduce(count := torch.tensor(len(indices)))
        total += count
print(json.dumps({"total": int(total), **dict(ours.stats())}))
dist.destroy_process_group()

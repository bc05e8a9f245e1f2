"""Datasets that get at their files in the ways that reading ahead must follow."""

from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image

from tests.support.files import picture

COUNT = 48


def write_files(root, count=COUNT, suffixes=("jpg",)):
    """For each number, a distinct file of each kind in the one class folder."""
    (folder := Path(root, "all")).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        noise = np.random.default_rng(number).uniform(-0.5, 0.5, 12_000)
        for suffix in suffixes:
            path = folder / f"{number:03}.{suffix}"
            if suffix == "npy":
                np.save(path, noise)
            elif suffix in ("wav", "flac"):
                soundfile.write(path, noise, 8000)
            else:
                picture(number, 160, 120).save(path)
    return Path(root)


def pixels(file):
    return np.array(Image.open(file).convert("RGB"))


class Listed(torch.utils.data.Dataset):
    def __init__(self, root, load=pixels, suffix="jpg", count=COUNT):
        self.paths, self.load = [f"{root}/all/{number:03}.{suffix}" for number in range(count)], load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


class Built(torch.utils.data.Dataset):
    """Has no list of its files."""

    def __init__(self, root, suffixes=("jpg",), count=COUNT):
        self.root, self.suffixes, self.count = Path(root), suffixes, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return [pixels(self.root / "all" / f"{index:03}.{suffix}") for suffix in self.suffixes]


def loading(dataset, **options):
    """For `assert_same`."""
    return lambda cls: cls(dataset, **{"batch_size": 8, "shuffle": True, "num_workers": 1} | options)

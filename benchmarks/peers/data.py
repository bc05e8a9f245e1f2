"""The datasets and recipes that torch's loader and Potluck read, written as their users write them."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

from benchmarks.peers.cases import Setting
from benchmarks.peers.recipe import MEAN, SIDE, STD


class OwnImages(torch.utils.data.Dataset):
    def __init__(self, images: np.ndarray, labels: list[int], transform: Any) -> None:
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def dataset(data: str, folder: str, size: int, setting: Setting) -> torch.utils.data.Dataset:
    if data in ("imagenet", "simclr"):
        loader = _decode if setting.get("input") == "decode_image" else datasets.folder.default_loader
        return datasets.ImageFolder(folder, _recipe(data, setting), loader=loader)
    generator, labels = np.random.default_rng(0), [index % 10 for index in range(size)]
    if data == "tensors":
        features = torch.from_numpy(generator.random((size, 1, 28, 28), np.float32))
        return torch.utils.data.TensorDataset(features, torch.tensor(labels))
    images = generator.integers(0, 256, (size, 32, 32, 3), np.uint8)
    return (_cifar10 if data == "cifar" else OwnImages)(images, labels, _recipe(data, setting))


def _cifar10(images: np.ndarray, labels: list[int], transform: Any) -> datasets.CIFAR10:
    """torchvision's own class, without the download."""
    cifar = object.__new__(datasets.CIFAR10)
    datasets.VisionDataset.__init__(cifar, "", transform=transform)
    cifar.train, cifar.data, cifar.targets = True, images, labels
    return cifar


def _decode(path: str) -> torch.Tensor:
    return io.decode_image(path, io.ImageReadMode.RGB)


def _recipe(data: str, setting: Setting) -> Any:
    """v2's steps work on a Pillow image, on one that `ToImage` converts first, or on a decoded tensor."""
    if setting["transforms"] == "v1":
        steps = [*_augmentation(data, transforms), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        return transforms.Compose(steps)
    before = [v2.ToImage()] if setting["input"] == "ToImage" else []
    after = [v2.ToImage()] if setting["input"] == "pillow" else []
    to_float = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*before, *_augmentation(data, v2), *after, *to_float])


def _augmentation(data: str, steps: Any) -> list[Any]:
    flip = steps.RandomHorizontalFlip()
    if data == "imagenet":
        return [steps.RandomResizedCrop(SIDE), flip]
    if data == "simclr":
        jitter = steps.RandomApply([steps.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8)
        return [steps.RandomResizedCrop(SIDE), flip, jitter, steps.RandomGrayscale(p=0.2)]
    return [steps.RandomCrop(32, padding=4), flip]

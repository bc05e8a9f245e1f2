"""DINO's recipe: two global and eight local crops of each photo, with Pillow's blur and solarisation."""

import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import datasets, transforms

from benchmarks.recipes.classification import MEAN, STD, TRAINING, Loading


class Blur:
    """Blurs an image with the given probability, by a random radius."""

    def __init__(self, probability: float) -> None:
        self.probability = probability

    def __call__(self, image: Image.Image) -> Image.Image:
        if random.random() > self.probability:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class Solarize:
    """Solarises an image with the given probability."""

    def __init__(self, probability: float) -> None:
        self.probability = probability

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.solarize(image) if random.random() < self.probability else image


class MultiCrop:
    """Makes a list of ten tensors from one image, each by a `Compose` with others nested in it."""

    def __init__(self) -> None:
        jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
        colour = transforms.Compose(
            [transforms.RandomHorizontalFlip(), jitter, transforms.RandomGrayscale(0.2)]
        )
        finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

        def view(size: int, scale: tuple[float, float], *effects: Any) -> transforms.Compose:
            crop = transforms.RandomResizedCrop(size, scale, interpolation=Image.BICUBIC)
            return transforms.Compose([crop, colour, *effects, finish])

        self.views = [view(224, (0.4, 1.0), Blur(1.0)), view(224, (0.4, 1.0), Blur(0.1), Solarize(0.2))]
        self.views += [view(96, (0.05, 0.4), Blur(0.5))] * 8

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self.views]


def dino(photos: Path, scratch: Path) -> Loading:
    return datasets.ImageFolder(photos, MultiCrop()), TRAINING

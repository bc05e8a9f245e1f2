"""The recipes that make one square tensor from each photo's file."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import Dataset
from torchvision import datasets, models, transforms

Loading = tuple[Dataset[Any], dict[str, Any]]  # A dataset, and the keyword arguments of its loader.

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAINING = {"batch_size": 32, "shuffle": True}


class Photos(Dataset[Any]):
    """A user's own dataset class, which gives each path to a function."""

    def __init__(self, photos: Path, load: Callable[[str], Any]) -> None:
        self.samples, self.load = datasets.ImageFolder(photos).samples, load

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return self.load(path), label


def deit(photos: Path, scratch: Path) -> Loading:
    """DeiT's default training transform, from timm: RandAugment and random erasing."""
    from timm.data import create_transform

    transform = create_transform(
        224,
        is_training=True,
        interpolation="bicubic",
        color_jitter=0.3,
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
    )
    return datasets.ImageFolder(photos, transform), TRAINING


def weights(photos: Path, scratch: Path) -> Loading:
    """Validation with the transform that comes with a torchvision model's weights."""
    transform = models.ResNet50_Weights.IMAGENET1K_V2.transforms()
    return datasets.ImageFolder(photos, transform), {"batch_size": 32}


class MaybeToTensor(transforms.ToTensor):
    """A `ToTensor` that lets tensors through, as OpenCLIP and timm have."""

    def __call__(self, image: Any) -> torch.Tensor:
        return image if isinstance(image, torch.Tensor) else transforms.functional.to_tensor(image)


def clip(photos: Path, scratch: Path) -> Loading:
    """OpenCLIP's training transform, on a file that is opened and converted only after the crop."""
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, (0.9, 1.0), interpolation=transforms.InterpolationMode.BICUBIC),
            lambda image: image.convert("RGB"),
            MaybeToTensor(),
            transforms.Normalize((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
        ]
    )
    return Photos(photos, lambda path: transform(Image.open(path))), TRAINING


def bare_pillow(photos: Path, scratch: Path) -> Loading:
    """Augmentation with Pillow and NumPy alone."""

    def load(path: str) -> torch.Tensor:
        image = ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), Image.Resampling.LANCZOS)
        image = image.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(random.uniform(0.7, 1.3))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255

    return Photos(photos, load), TRAINING


def opencv(photos: Path, scratch: Path) -> Loading:
    """`cv2.imread` and the ImageNet training recipe in albumentations."""
    import albumentations
    import cv2
    from albumentations.pytorch import ToTensorV2

    transform = albumentations.Compose(
        [
            albumentations.RandomResizedCrop((224, 224)),
            albumentations.HorizontalFlip(),
            albumentations.Normalize(MEAN, STD),
            ToTensorV2(),
        ]
    )

    def start_worker(worker: int) -> None:
        cv2.setNumThreads(0)  # As albumentations advises.
        transform.set_random_seed(torch.initial_seed())  # It has generators of its own.

    def load(path: str) -> torch.Tensor:
        return transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))["image"]

    return Photos(photos, load), TRAINING | {"worker_init_fn": start_worker}

"""The ImageNet training recipe's parts, for loaders that bring none. Importing this doesn't import torch."""

import math
from collections.abc import Callable
from typing import Any

SIDE = 224
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
AREA, RATIO, ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10


def list_files(folder: str) -> list[tuple[str, int]]:
    from torchvision import datasets

    return datasets.ImageFolder(folder).samples


def crop_box(width: int, height: int, uniform: Callable[[float, float], float]) -> tuple[int, int, int, int]:
    """Left, top, width and height, distributed as `RandomResizedCrop`'s."""
    for _ in range(ATTEMPTS):
        area, ratio = width * height * uniform(*AREA), math.exp(uniform(*map(math.log, RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return int(uniform(0, width - across + 1)), int(uniform(0, height - down + 1)), across, down
    across, down = min(width, round(height * RATIO[1])), min(height, round(width / RATIO[0]))
    return (width - across) // 2, (height - down) // 2, across, down


def normalised(batch: Any) -> Any:
    """From a tensor of bytes, NHWC. Each image is finished while it is in the CPU's cache."""
    import torch

    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    out, scale = torch.empty(len(batch), 3, SIDE, SIDE), 1 / std
    for target, image in zip(out, batch.permute(0, 3, 1, 2), strict=True):
        target.copy_(image).sub_(mean).mul_(scale)
    return out

"""Segmentation and detection as in torchvision's reference scripts, with made-up masks and boxes."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import functional, v2

from benchmarks.recipes.classification import MEAN, STD, Loading

_BASE, _CROP, _IGNORED = 520, 480, 255
_PALETTE = random.Random(0).randbytes(768)


def _objects(path: str, seed: int) -> tuple[tuple[int, int], list[list[float]], list[int]]:
    """Return a photo's size, and the corners and labels of 1 to 13 objects. COCO has 7 on average."""
    with Image.open(path) as image:
        width, height = image.size
    generator, boxes = random.Random(seed), []
    for _ in range(generator.randint(1, 13)):
        (left, right), (top, bottom) = (
            sorted(generator.uniform(0, side) for _ in range(2)) for side in (width, height)
        )
        boxes.append([left, top, right, bottom])
    return (width, height), boxes, [generator.randint(1, 20) for _ in boxes]


class Segmentation(Dataset[Any]):
    """Photos with palette PNG masks like Pascal VOC's. Both go through the same calls of `functional`."""

    def __init__(self, photos: Path, masks: Path) -> None:
        self.pairs = []
        for number, (path, _) in enumerate(datasets.ImageFolder(photos).samples):
            size, boxes, labels = _objects(path, number)
            mask = Image.new("P", size)
            mask.putpalette(_PALETTE)
            for box, label in zip(boxes, labels, strict=True):
                ImageDraw.Draw(mask).ellipse(box, fill=label, outline=_IGNORED, width=4)
            mask.save(mask_path := str(masks / f"{number:06}.png"))
            self.pairs.append((path, mask_path))

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        path, mask_path = self.pairs[index]
        image, mask = Image.open(path).convert("RGB"), Image.open(mask_path)
        side = random.randint(_BASE // 2, _BASE * 2)
        image = functional.resize(image, side)
        mask = functional.resize(mask, side, transforms.InterpolationMode.NEAREST)
        if random.random() < 0.5:
            image, mask = functional.hflip(image), functional.hflip(mask)
        if side < _CROP:
            padding = [0, 0, max(_CROP - image.width, 0), max(_CROP - image.height, 0)]
            image, mask = functional.pad(image, padding), functional.pad(mask, padding, _IGNORED)
        place = transforms.RandomCrop.get_params(image, (_CROP, _CROP))
        image, mask = functional.crop(image, *place), functional.crop(mask, *place)
        pixels = functional.convert_image_dtype(functional.pil_to_tensor(image), torch.float)
        return functional.normalize(pixels, MEAN, STD), torch.as_tensor(np.array(mask), dtype=torch.int64)


def segmentation(photos: Path, scratch: Path) -> Loading:
    return Segmentation(photos, scratch), {"batch_size": 8, "shuffle": True}


class Detection(Dataset[Any]):
    """Photos with boxes, as `wrap_dataset_for_transforms_v2` gives COCO's."""

    def __init__(self, photos: Path, transform: v2.Transform) -> None:
        self.paths = [path for path, _ in datasets.ImageFolder(photos).samples]
        self.objects = [_objects(path, number) for number, path in enumerate(self.paths)]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index]).convert("RGB")
        _, corners, labels = self.objects[index]
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(image.height, image.width))
        return self.transform(image, {"image_id": index, "boxes": boxes, "labels": torch.tensor(labels)})


def _transpose(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


def detection(photos: Path, scratch: Path) -> Loading:
    """The "multiscale" preset with v2 transforms on Pillow images. The images are not stacked."""
    transform = v2.Compose(
        [
            v2.RandomShortestSize(list(range(480, 801, 32)), max_size=1333),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float, scale=True),
            v2.ConvertBoundingBoxFormat("XYXY"),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )
    return Detection(photos, transform), {"batch_size": 2, "shuffle": True, "collate_fn": _transpose}

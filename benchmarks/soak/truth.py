"""What the soak's jobs read, and the right value of every sample, as torch's own libraries make it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image, ImageFilter, ImageOps
from torchvision import datasets
from torchvision import transforms as t

from potluck.cli.demo.photos import find_images
from potluck.loader.epoch.seeding import Seeder, seed_torch

BATCH_SIZE = 8
EPOCHS = 2  # That a passing job takes from one loader.

_NORMAL = t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def _several_crops(image: Image.Image) -> torch.Tensor:
    """Stack four crops that are blurred and solarised by Pillow, as self-supervised recipes do."""
    crops = [t.RandomResizedCrop(48, interpolation=Image.BICUBIC)(image) for _ in range(4)]
    crops = [crop.filter(ImageFilter.GaussianBlur(2 * torch.rand(1).item())) for crop in crops]
    return torch.stack([t.ToTensor()(crop) for crop in [ImageOps.solarize(crops[0]), *crops[1:]]])


RECIPES = {
    "multi-crop": [_several_crops],
    "train": [t.RandomResizedCrop(64), t.RandomHorizontalFlip(), t.ToTensor(), _NORMAL],
    "crop": [t.Resize(80), t.RandomCrop(64), t.RandomHorizontalFlip(), t.ToTensor()],
    "validate": [t.Resize(80), t.CenterCrop(64), t.ToTensor(), _NORMAL],
}


class Photos(datasets.ImageFolder):
    """Any folder of images, each labelled with its number."""

    def __init__(self, paths: Sequence[str], recipe: str) -> None:
        datasets.VisionDataset.__init__(self, transform=t.Compose(RECIPES[recipe]))
        self.loader = datasets.folder.default_loader
        self.samples = self.imgs = [(path, number) for number, path in enumerate(paths)]


@dataclass(frozen=True)
class Course:
    recipe: str
    share: str
    workers: int | str
    persistent: bool = False
    sealed: bool = True  # A plain `ImageFolder`, which Potluck reads by a shorter way than a user's class.
    slow: bool = False  # Its files are on a mount where each open waits.
    seed: int = 0

    @property
    def is_torchs(self) -> bool:
        """Whether its batches are those of torch's loader. Otherwise each sample has its own seed."""
        return self.share == "exact" and self.workers != "auto"

    def loader(self, loader_class: Any, paths: Sequence[str], **more: Any) -> Any:
        dataset = Photos(paths, self.recipe)
        if self.sealed:
            dataset.__class__ = datasets.ImageFolder
        torch.manual_seed(self.seed)
        how = {"num_workers": self.workers, "persistent_workers": self.persistent}
        generator = torch.Generator().manual_seed(self.seed)
        return loader_class(dataset, BATCH_SIZE, shuffle=True, generator=generator, **how, **more)


def digest(pixels: torch.Tensor) -> int:
    return xxhash.xxh3_128_intdigest(repr((pixels.dtype, pixels.shape)).encode() + pixels.numpy().tobytes())


class Truth:
    """Made before the jobs are forked, in a process in which Potluck has patched nothing."""

    def __init__(self, folder: Path, files: int, courses: Sequence[Course]) -> None:
        self.paths = sorted(map(str, find_images(folder)[:files]))
        self.slow_paths: list[str] = []
        self._images = [datasets.folder.default_loader(path) for path in self.paths]
        self.decoded_bytes = sum(3 * image.width * image.height for image in self._images)
        self._epochs = {course: self._under_torch(course) for course in courses if course.is_torchs}
        resize = functools.cache(lambda step: [step(image) for image in self._images])
        # A first step that draws nothing is run only once.
        self._starts = {
            name: (resize(steps[0]), steps[1:]) if type(steps[0]) is t.Resize else (self._images, steps)
            for name, steps in RECIPES.items()
        }

    def checker(self, course: Course, epoch: int, round_: Sequence[int] | None) -> "Checker":
        """`round_` is the group's seed and round, under `share="all"`."""
        if course.is_torchs:
            samples = self._epochs[course][epoch]
            return Checker(len(self.paths), dict(samples).get, [number for number, _ in samples])
        generator = torch.Generator().manual_seed(course.seed)
        job_seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        salt = tuple(round_) if round_ else (job_seed, 0, epoch)
        seeds = Seeder(salt, 0).seeds(list(range(len(self.paths)))).samples
        return Checker(len(self.paths), lambda number: self._make(course.recipe, number, seeds[number]))

    def _under_torch(self, course: Course) -> list[list[tuple[int, int]]]:
        loader = course.loader(torch.utils.data.DataLoader, self.paths)
        return [
            [
                pair
                for pixels, labels in loader
                for pair in zip(labels.tolist(), map(digest, pixels), strict=True)
            ]
            for _ in range(EPOCHS)
        ]

    def _make(self, recipe: str, number: int, seed: int) -> int:
        """Step by step, since `Compose` is one of the things that Potluck patches."""
        images, steps = self._starts[recipe]
        seed_torch(seed)
        return digest(functools.reduce(lambda value, step: step(value), steps, images[number]))


class Checker:
    """For one epoch. A sample is wrong if its pixels or its place are, or if it comes twice or never."""

    def __init__(self, length: int, right: Any, order: Sequence[int] | None = None) -> None:
        self._length, self._right, self._order = length, right, order
        self._seen: Counter[int] = Counter()

    def wrong_in(self, pixels: torch.Tensor, labels: torch.Tensor) -> list[str]:
        found = []
        for sample, number in zip(pixels, labels.tolist(), strict=True):
            place = self._seen.total()
            self._seen[number] += 1
            if not 0 <= number < self._length or self._seen[number] > 1:
                found.append(f"sample {number} is one too many")
            elif self._order and list(self._order[place : place + 1]) != [number]:
                found.append(f"sample {number} is out of order")
            elif digest(sample) != self._right(number):
                found.append(f"sample {number} has wrong pixels")
        return found

    def missing(self) -> list[str]:
        return [f"sample {number} is missing" for number in range(self._length) if number not in self._seen]

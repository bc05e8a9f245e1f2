"""Ten ways in which public training code loads images, each written as its project writes it.

A recipe takes a folder of photos with one subfolder for each class, which it only reads, and an empty folder
for the files that it derives from them. It returns a dataset and the keyword arguments of its loader.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.recipes import classification, dense, multi_crop, stores
from benchmarks.recipes.classification import Loading

os.environ.update(HF_HUB_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1")


class Recipe(NamedTuple):
    """A row of the benchmark."""

    build: Callable[[Path, Path], Loading]
    package: str  # The one that it needs installed.
    files: int  # So many that an epoch of torch's loader takes five to nine seconds on two cores.
    targets: dict[str, float]  # Potluck's rate over torch's, for each pool.


RECIPES = {
    "timm": Recipe(classification.deit, "timm", 2560, {"large": 3.5, "pooled": 6}),
    "weights": Recipe(classification.weights, "torchvision", 3840, {"large": 3.5, "pooled": 10}),
    "multi-crop": Recipe(multi_crop.dino, "torchvision", 640, {"large": 4.5, "pooled": 5}),
    "segmentation": Recipe(dense.segmentation, "torchvision", 1280, {"large": 3.5, "pooled": 5}),
    "detection": Recipe(dense.detection, "torchvision", 960, {"large": 2.8, "pooled": 4.5}),
    "clip": Recipe(classification.clip, "torchvision", 3200, {"large": 3.5, "pooled": 8}),
    "pillow": Recipe(classification.bare_pillow, "PIL", 1920, {"large": 3.5, "pooled": 6}),
    "albumentations": Recipe(classification.opencv, "albumentations", 3840, {"large": 1.7, "pooled": 2.8}),
    "huggingface": Recipe(stores.hugging_face, "datasets", 3200, {"large": 3.5, "pooled": 7}),
    "webdataset": Recipe(stores.web_dataset, "webdataset", 3200, {"large": 3.2, "pooled": 6}),
}
MEDIAN_TARGETS = {"large": 3.5, "pooled": 6}

"""Fashion-MNIST as a folder of JPEG files, enlarged so that decoding and cropping are worth sharing."""

import contextlib
import gzip
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.common import Files

SIDE = 28  # Of the originals, and of what the networks see.
FILE_SIDE = 112


def training_recipe() -> transforms.Compose:
    crop = transforms.RandomResizedCrop(SIDE, scale=(0.7, 1))
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *_to_tensor()])


@contextlib.contextmanager
def training_files(source: Path, count: int) -> Iterator[Files]:
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
        for number, (jpeg, label) in enumerate(_jpegs(source, "train", count)):
            path = Path(folder, f"class{label}", f"{number:06}.jpg")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(jpeg)
        yield Files(folder, count, count * FILE_SIDE * FILE_SIDE * 3)


def test_tensors(source: Path, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Encoded and reduced again, so that they are as blurred as the training images."""
    recipe = transforms.Compose([transforms.Resize(SIDE), *_to_tensor()])
    samples = [(recipe(Image.open(io.BytesIO(jpeg))), label) for jpeg, label in _jpegs(source, "t10k", count)]
    images, labels = torch.utils.data.default_collate(samples)
    return images, labels


def _to_tensor() -> list[object]:
    return [transforms.ToTensor(), transforms.Normalize([0.286] * 3, [0.353] * 3)]


def _jpegs(source: Path, split: str, count: int) -> Iterator[tuple[bytes, int]]:
    images = _read_idx(source / f"{split}-images-idx3-ubyte.gz", header=16).reshape(-1, SIDE, SIDE)
    labels = _read_idx(source / f"{split}-labels-idx1-ubyte.gz", header=8)
    if count > len(labels):
        raise ValueError(f"{count:,} images were asked for, but the {split} split has {len(labels):,}.")
    for pixels, label in zip(images[:count], labels[:count].tolist(), strict=True):
        jpeg = io.BytesIO()
        Image.fromarray(pixels).resize((FILE_SIDE, FILE_SIDE)).convert("RGB").save(jpeg, "JPEG", quality=90)
        yield jpeg.getvalue(), label


def _read_idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

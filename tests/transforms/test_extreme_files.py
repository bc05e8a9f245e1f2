"""The smallest image, a very large one and an empty file, through both loaders."""

import io

import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from tests.support.files import picture
from tests.support.image_datasets import encode
from tests.support.parity import assert_same

HEAVY = [
    v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v1.RandAugment(9, interpolation=v1.InterpolationMode.BICUBIC),
    v1.RandomAdjustSharpness(2, 1),
    v1.GaussianBlur(1),
]
CHAINS = {
    "as it is": [*HEAVY, v1.ToTensor(), v1.RandomErasing(1)],
    "enlarged": [v1.RandomResizedCrop(9), v1.RandomHorizontalFlip(), *HEAVY, v1.ToTensor()],
    "as a tensor": [v2.ToImage(), v2.RandomResizedCrop(9), v2.ToDtype(torch.float32, scale=True)],
}


def same(folder, files, steps, workers=0, **how):
    (folder / "class").mkdir()
    for name, content in files.items():
        (folder / "class" / name).write_bytes(content)
    dataset = ImageFolder(folder, v1.Compose(steps))
    return assert_same(lambda cls: cls(dataset, num_workers=workers), **how).stats()


@pytest.mark.parametrize("chain", CHAINS)
def test_images_of_one_pixel(tmp_path, chain):
    pixels = [Image.new("RGB", (1, 1), (200, 30, 90)), Image.new("L", (1, 1), 77)]
    files = {f"{image.mode}.{kind}": encode(image, kind) for image in pixels for kind in ("JPEG", "PNG")}
    stats = same(tmp_path, files, CHAINS[chain], epochs=4)
    assert stats.samples == 16
    assert chain == "as a tensor" or stats.fused >= 16


@pytest.mark.parametrize("workers", [0, 2])
def test_empty_files_raise_and_the_others_load(tmp_path, workers):
    files = {"a.jpg": b"", "b.jpg": encode(picture(0), "JPEG"), "c.png": b""}
    assert same(tmp_path, files, CHAINS["enlarged"], workers, errors=True).fused == 2


@pytest.mark.parametrize("limit", [Image.MAX_IMAGE_PIXELS, None], ids=["Pillow warns", "no limit"])
def test_a_hundred_megapixels(tmp_path, monkeypatch, recwarn, large_file, limit):
    """Its 300 MB are more than a value may take of the tests' pool."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    steps = [v1.RandomResizedCrop(32, scale=(0.1, 0.2)), v1.ToTensor()]
    stats = same(tmp_path, {"large.jpg": large_file}, steps, epochs=1)
    assert (stats.decoded, stats.fused) == (1, 1)
    assert any(w.category is Image.DecompressionBombWarning for w in recwarn) == bool(limit)


@pytest.fixture(scope="module")
def large_file():
    picture(0, 100, 80).resize((12_500, 8_000), Image.NEAREST).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()

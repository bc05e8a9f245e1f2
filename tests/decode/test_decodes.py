"""Every kind of file gives the dataset what Pillow gives it, whatever the state of the pool."""

import io
import mmap
import os
import zipfile

import pytest
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.support.files import picture, real_data
from tests.support.image_datasets import (
    encode,
    everything,
    left_alone,
    rgb,
    same_on_files,
    write_files,
    write_odd_images,
)
from tests.support.parity import assert_same

RECIPE = [
    v1.RandomResizedCrop(48),
    v1.RandomHorizontalFlip(),
    v1.ToTensor(),
    v1.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
]


@pytest.fixture(params=["generated", "real"])
def odd_images(request, tmp_path):
    if request.param == "generated":
        return write_odd_images(tmp_path)
    return sorted(path for path in real_data("odd-images").glob("*/*") if path.name != "LICENSE")


def opened(path):
    with Image.open(path) as image:
        return everything(image)


def distinct(paths):
    return len({path.read_bytes() for path in paths})


@pytest.mark.parametrize("workers", [0, 2])
def test_odd_images_from_an_empty_pool_and_a_warm_one(odd_images, workers, filled_at_once):
    stats = same_on_files(odd_images, opened, workers)
    assert (stats.decoded, left_alone(stats, "decoding")) == (distinct(odd_images), 0)
    assert stats.decoded + stats.reused == 2 * len(odd_images)

    other_job = same_on_files(odd_images, opened, workers, epochs=1)
    assert (other_job.decoded, other_job.reused) == (0, len(odd_images))


@pytest.mark.parametrize("workers", [0, 2])
def test_odd_images_with_a_pool_too_small(odd_images, workers, tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_MEMORY", "4MB")
    large = write_files(tmp_path, {f"large{n}.jpg": encode(picture(n, 700, 600), "JPEG") for n in range(4)})
    paths = odd_images + large
    stats = same_on_files(paths, opened, workers)
    assert stats.decoded > len(paths)
    assert stats.decoded + stats.reused == 2 * len(paths)


@pytest.mark.filterwarnings("ignore:Palette images")
def test_odd_images_through_a_chain(odd_images):
    chain = v1.Compose(RECIPE)
    stats = same_on_files(odd_images, lambda path: chain(ImageOps.exif_transpose(rgb(path))))
    assert (stats.fused, stats.decoded) == (2 * len(odd_images), distinct(odd_images))


@pytest.mark.usefixtures("only_decodes_pooled")
def test_odd_images_through_a_chain_in_their_own_modes(odd_images):
    chain = v1.Compose([v1.Resize((20, 24)), v1.RandomVerticalFlip(), v1.PILToTensor()])
    stats = same_on_files(odd_images, lambda path: chain(Image.open(path)))
    assert stats.fused > len(odd_images)
    assert left_alone(stats, "only RGB and greyscale")


def test_orientation_is_applied_only_when_asked(odd_images):
    def both_ways(path):
        in_place = Image.open(path)
        ImageOps.exif_transpose(in_place, in_place=True)
        return rgb(path), ImageOps.exif_transpose(Image.open(path)), in_place

    turned = [path for path in odd_images if path.stem.startswith(("turned", "trailer", "Landscape_6"))]
    stats = same_on_files(turned, both_ways)
    assert (stats.decoded, stats.reused) == (len(turned), 5 * len(turned))


@pytest.mark.parametrize(("workers", "memory", "every"), [(0, "1GB", 8), (2, "1GB", 1), (2, "32MB", 4)])
def test_real_photos(workers, memory, every, monkeypatch, filled_at_once):
    monkeypatch.setenv("POTLUCK_MEMORY", memory)
    photos = ImageFolder(real_data("photos"), v1.Compose(RECIPE))
    photos.samples = photos.samples[::every]
    stats = assert_same(lambda cls: cls(photos, batch_size=50, shuffle=True, num_workers=workers)).stats()
    assert stats.fused == stats.decoded + stats.reused == 2 * len(photos)
    assert stats.reused == len(photos) if memory == "1GB" else 0 < stats.reused < len(photos)


class ShortReads(io.BytesIO):
    """Like a raw stream, it may give less than all when no size is asked for."""

    def read(self, size=-1):
        return super().read(size if size >= 0 else 900)


def in_archive(path):
    archive = zipfile.ZipFile(io.BytesIO(), "a", zipfile.ZIP_DEFLATED)
    archive.writestr("member", path.read_bytes())
    return archive.open("member")


def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def test_the_same_bytes_are_decoded_once_wherever_they_come_from(tmp_path):
    def from_everywhere(path):
        with open(path, "rb") as file, open(path, "rb", buffering=0) as raw:
            files = [file, raw, io.BytesIO(path.read_bytes()), in_archive(path), mapped(path)]
            images = [Image.open(source) for source in (path, str(path), os.fsencode(path), *files)]
            own_file = images[0].fp
            copies = [image.copy() for image in images]
            return copies, own_file.closed, [(file.closed, file.tell()) for file in files]

    paths = write_odd_images(tmp_path)
    stats = same_on_files(paths, from_everywhere)
    assert (stats.decoded, stats.reused) == (len(paths), 15 * len(paths))


def test_a_file_that_gives_short_reads_is_left_to_pillow(image_folder):
    paths = sorted(image_folder.glob("class0/*"))
    stats = same_on_files(paths, lambda path: Image.open(ShortReads(path.read_bytes())).convert("RGB"))
    assert (stats.decoded, stats.reused, left_alone(stats, "unreadable")) == (0, 0, 2 * len(paths))


def test_a_file_that_is_mostly_something_else_is_not_read_whole(tmp_path):
    paths = write_files(tmp_path, {"long.jpg": encode(picture(0), "JPEG") + bytes(5 << 20)})
    stats = same_on_files(paths, rgb)
    assert (stats.decoded, left_alone(stats, "mostly not an image")) == (0, 2)


def test_an_image_whose_pixels_are_never_used_is_never_decoded(tmp_path):
    def size(path):
        with Image.open(path) as image:
            return image.size

    stats = same_on_files(write_odd_images(tmp_path), size)
    assert (stats.decoded, stats.reused) == (0, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_other_formats_and_animations_are_untouched(tmp_path, workers):
    first, second = picture(0, 40, 30), picture(1, 40, 30)
    frames = {"save_all": True, "append_images": [second]}
    contents = {
        f"frames.{kind}": encode(first, kind, **frames) for kind in ("GIF", "TIFF", "WEBP", "PNG", "MPO")
    }
    contents |= {f"still.{kind}": encode(first, kind) for kind in ("GIF", "WEBP", "BMP")}
    contents["turned.tiff"] = encode(first, "TIFF", tiffinfo={274: 6})
    chain = v1.Compose([v1.Resize(16), v1.ToTensor()])

    def every_frame(path):
        with Image.open(path) as image:
            seen = [chain(image)]
            for frame in [*range(getattr(image, "n_frames", 1)), 0]:
                image.seek(frame)
                seen += [image.copy(), image.convert("RGB")]
            return seen

    stats = same_on_files(write_files(tmp_path, contents), every_frame, workers)
    assert (stats.decoded, stats.reused) == (0, 0)
    for kind in ("GIF", "TIFF", "WEBP", "PNG", "MPO", "BMP"):
        assert left_alone(stats, f"decoding {kind}: only still")

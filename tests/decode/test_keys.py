"""A decode is reused only for the same bytes and the same settings, and a failure never."""

import os

import pytest
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin
from torchvision import transforms as v1

from tests.support.files import picture
from tests.support.image_datasets import (
    Files,
    encode,
    left_alone,
    outcome,
    png_chunk,
    rgb,
    same_on_files,
    with_trailer,
    write_files,
)
from tests.support.parity import assert_same
from tests.support.stores import HarshStore, fetching

JPEG, PNG = encode(picture(0), "JPEG"), encode(picture(0), "PNG")
PROGRESSIVE = encode(picture(0), "JPEG", progressive=True)
TRUNCATED = {"half.jpg": JPEG[:1500], "scans.jpg": PROGRESSIVE[:1500], "half.png": PNG[:9000]}


def overwritten(content, position, junk):
    return content[:position] + junk + content[position + len(junk) :]


DAMAGED = TRUNCATED | {
    "no-end.jpg": JPEG[:-2],
    "no-end.png": PNG[:-12],
    "noise.jpg": overwritten(JPEG, 1200, b"\x13" * 60),
    "early-end.jpg": overwritten(JPEG, 1200, b"\xff\xd9"),
    "marker.jpg": overwritten(JPEG, 1200, b"\xff\xc0"),
    "noise.png": overwritten(PNG, 9000, b"\xff" * 60),
    "bad-text.png": with_trailer(PNG, png_chunk(b"zTXt", b"note\0\x07nonsense")),
    "cut-text.png": with_trailer(PNG, png_chunk(b"tEXt", b"note\0" + b"long" * 20))[:-40],
}


def tried_twice(path):
    """After a failure Pillow keeps what it has decoded so far, and a dataset may go on to use that."""
    with open(path, "rb") as file:
        image = Image.open(file)
        return outcome(image.convert, "RGB"), image.fp is None, image.tile, outcome(image.copy), file.closed


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("lenient", [False, True])
def test_damage_shows_inside_the_datasets_own_try(tmp_path, monkeypatch, lenient, workers):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    stats = same_on_files(write_files(tmp_path, DAMAGED), tried_twice, workers)
    assert stats.reused >= (5 if lenient else 2)


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("content", [JPEG, PROGRESSIVE, PNG], ids=["jpeg", "progressive", "png"])
def test_damage_anywhere_in_the_pixels(tmp_path, monkeypatch, content, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    store, reused = HarshStore(), 0
    for position in [*range(700, len(content), len(content) // 25), *range(len(content) - 22, len(content))]:
        for damaged in (
            content[:position],
            overwritten(content, position, bytes([content[position] ^ 0x5A])),
        ):
            [path] = write_files(tmp_path, {"file": damaged})
            expected = outcome(tried_twice, path)
            with fetching(store) as counters:
                assert [outcome(tried_twice, path) for _ in range(2)] == [expected] * 2, position
            reused += counters.reused
    assert reused > 0
    assert store.pins == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_is_raised_each_time_and_the_next_batch_comes(tmp_path, workers):
    paths = write_files(tmp_path, TRUNCATED | {"empty.jpg": b"", "whole.jpg": JPEG})
    stats = same_on_files(paths, lambda path: Image.open(path).copy(), workers, batch_size=1, errors=True)
    assert (stats.samples, stats.decoded, stats.reused) == (2, 1, 1)


def test_what_a_lenient_job_decoded_is_not_given_to_a_strict_one(tmp_path, monkeypatch):
    paths = write_files(tmp_path, TRUNCATED)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert same_on_files(paths, rgb).reused > 0
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert same_on_files(paths, rgb, batch_size=1, errors=True).reused == 0


def test_a_file_rewritten_with_the_same_size_and_time(tmp_path):
    versions = [encode(picture(seed), "JPEG").ljust(9000, b"\0") for seed in range(3)]
    path = tmp_path / "photo.jpg"

    def write(version):
        path.write_bytes(versions[version])
        os.utime(path, (1e9, 1e9))

    def build(loader_class):
        write(0)
        return loader_class(Files([path], rgb))

    stats = assert_same(build, epochs=4, between=lambda _, epoch: write((epoch + 1) % 3)).stats()
    assert (stats.decoded, stats.reused) == (3, 1)


def test_each_draft_has_a_key_of_its_own(tmp_path):
    drafts = [
        (None, None),
        ("RGB", (60, 45)),
        ("RGB", (30, 22)),
        ("L", None),
        ("YCbCr", None),
        ("L", (60, 45)),
    ]

    def drafted(path):
        images = [Image.open(path) for _ in drafts]
        return [(image.draft(*draft), image.copy()) for image, draft in zip(images, drafts, strict=True)]

    stats = same_on_files(write_files(tmp_path, {"photo.jpg": JPEG}), drafted)
    assert (stats.decoded, stats.reused) == (len(drafts), len(drafts))


@pytest.mark.usefixtures("only_decodes_pooled")
def test_two_jobs_that_differ_in_one_parameter_share_only_the_decode(image_folder):
    paths = sorted(image_folder.glob("class0/*"))
    chains = [v1.Compose([v1.Resize(30), v1.ToTensor(), v1.Normalize([mean], [0.2])]) for mean in (0.4, 0.5)]
    first, second = (same_on_files(paths, lambda path, chain=chain: chain(rgb(path))) for chain in chains)
    assert (first.decoded, second.decoded, second.fused) == (len(paths), 0, 2 * len(paths))


@pytest.mark.usefixtures("only_decodes_pooled")
def test_the_limit_on_pixels_holds_for_a_pooled_file(tmp_path, monkeypatch):
    paths = write_files(tmp_path, {"photo.jpg": JPEG, "photo.png": PNG})
    chain = v1.Compose([v1.CenterCrop((88, 118)), v1.ToTensor()])

    def use(path):
        return outcome(lambda: chain(rgb(path)))

    assert same_on_files(paths, use).reused == 2
    for limit, reused in [
        (10_000, 4),
        (5_000, 0),
    ]:  # Pillow warns above the limit, and raises above twice it.
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert same_on_files(paths, use).reused == reused


def test_the_limit_on_text_holds_for_a_pooled_file(tmp_path, monkeypatch):
    paths = write_files(tmp_path, {"text.png": with_trailer(PNG, png_chunk(b"tEXt", b"note\0" + b"x" * 99))})
    assert same_on_files(paths, tried_twice).reused == 1
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_MEMORY", 10)
    assert same_on_files(paths, tried_twice).reused == 2


def test_a_patched_decoder_runs_although_the_file_is_pooled(tmp_path, monkeypatch):
    paths = write_files(tmp_path, {"photo.jpg": JPEG})
    assert same_on_files(paths, rgb).reused == 1

    def blot(image):
        image.im.paste((1, 2, 3), (0, 0, 9, 9))

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", blot)
    stats = same_on_files(paths, rgb)
    assert (stats.reused, left_alone(stats, "patched")) == (0, 2)

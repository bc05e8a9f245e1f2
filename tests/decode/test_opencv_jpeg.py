"""Potluck's JPEG decoder where OpenCV's was called."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import potluck
from potluck.decode import jpeg
from potluck.decode.opencv_jpeg import OpenCvJpeg
from tests.support.files import ROOT, picture, real_data
from tests.support.image_datasets import Files, encode, write_files
from tests.support.parity import assert_same, describe

cv2 = pytest.importorskip("cv2")
pytestmark = pytest.mark.skipif(bool(jpeg.unavailable()), reason=str(jpeg.unavailable()))

NAMES = ("COLOR", "COLOR_RGB", "UNCHANGED", "GRAYSCALE", "ANYCOLOR", "ANYDEPTH", "IGNORE_ORIENTATION")
FLAGS = [getattr(cv2, f"IMREAD_{name}") for name in NAMES if hasattr(cv2, f"IMREAD_{name}")]
FLAGS += [cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION]


def imdecode(flags):
    return lambda content: cv2.imdecode(np.frombuffer(content, np.uint8), flags)


def count_accepted(flags, contents):
    decoder, accepted = OpenCvJpeg(cv2, imdecode(flags)), 0
    for number, content in enumerate(contents):
        if (ours := decoder.decode(content)) is not None:
            theirs, accepted = imdecode(flags)(content), accepted + 1
            assert describe(ours) == describe(theirs), number
            assert (str(ours.flags), ours.base) == (str(theirs.flags), theirs.base)
    return accepted


def exif_of(orientation, endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "a camera's maker", 0x0112: orientation, 0x0131: "its software"})
    return exif.tobytes()


def with_app1(content, *bodies):
    segments = (b"\xff\xe1" + (len(body) + 2).to_bytes(2, "big") + body for body in bodies)
    return content[:2] + b"".join(segments) + content[2:]


def random_file(seed):
    r = random.Random(seed)
    image = picture(seed, r.randint(1, 70), r.randint(1, 70)).convert(
        r.choice(["RGB"] * 5 + ["L", "L", "CMYK"])
    )
    options = {"quality": r.randint(5, 100), "subsampling": r.randrange(3), "progressive": seed % 9 == 0}
    content = bytearray(encode(image, "JPEG", **options, exif=r.choice([b"", exif_of(r.randrange(10))])))
    if seed % 2:
        content[r.randrange(len(content))] = r.randrange(256)
    return bytes(content[: r.choice([None] * 9 + [-2])])


@pytest.mark.parametrize("flags", FLAGS)
def test_whatever_it_accepts_is_what_opencv_gives(flags, capfd):
    assert count_accepted(flags, map(random_file, range(300))) > 120
    assert not capfd.readouterr().err  # libjpeg had nothing to warn of.


@pytest.mark.parametrize("flags", FLAGS)
def test_every_orientation_of_colour_and_grey_files(flags):
    plain = [encode(picture(0, 45, 30).convert(mode), "JPEG") for mode in ("RGB", "L")]
    files = [with_app1(file, exif_of(n, endian)) for file in plain for n in range(10) for endian in "<>"]
    assert count_accepted(flags, files) == len(files)


def test_damaged_and_repeated_exif_is_read_as_opencv_reads_it():
    plain, r, files = encode(picture(0, 45, 30), "JPEG"), random.Random(0), []
    for _ in range(600):
        exif = bytearray(exif_of(r.randint(2, 8), r.choice("<>")))
        exif[r.randrange(len(exif))] = r.choice([0, 1, 255, r.randrange(256)])
        bodies = [
            exif[: r.choice([None, r.randrange(len(exif))])],
            b"http://ns.adobe.com/xap/1.0/\0",
            exif_of(3),
        ]
        files.append(with_app1(plain, *r.sample(bodies, r.randint(1, 3))))
    assert count_accepted(cv2.IMREAD_COLOR, files) == len(files)


@pytest.mark.parametrize("flags", [cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE])
def test_real_photos(flags):
    paths = [*sorted(real_data("photos").rglob("*.JPEG"))[:60], *real_data("odd-images").glob("*/*.jpg")]
    assert count_accepted(flags, (path.read_bytes() for path in paths)) > 55


def test_it_declines_where_opencvs_pixels_differ():
    content = encode(picture(0), "JPEG")
    assert count_accepted(cv2.IMREAD_REDUCED_COLOR_2, [content]) == 0
    assert OpenCvJpeg(cv2, lambda file: imdecode(cv2.IMREAD_COLOR)(file) | 1).decode(content) is None


def test_a_header_that_claims_more_pixels_than_the_file_can_hold_is_declined():
    content = encode(picture(0), "JPEG")
    sides = content.index(b"\xff\xc0") + 5
    assert jpeg.read_header(content) == (120, 90, 3, b"")
    assert jpeg.read_header(content[:sides] + b"\x70\0\x70\0" + content[sides + 4 :]) is None


@pytest.mark.parametrize("share", ["exact", "none"])
def test_it_runs_in_a_loader_with_and_without_a_pool(share, tmp_path, monkeypatch):
    image, sizes, decode = picture(0, 240, 180), [], jpeg.decode
    contents = {
        "turned.jpg": encode(image, "JPEG", quality=95, exif=exif_of(6)),
        "grey.jpg": encode(image.convert("L"), "JPEG", quality=95),
        "progressive.jpg": encode(image, "JPEG", quality=95, progressive=True),
        "other.png": encode(image, "PNG"),
    }
    paths = [*write_files(tmp_path, contents), tmp_path / "missing.jpg"]
    dataset = Files(paths, lambda path: repr(describe([cv2.imread(str(path)), read_and_decode(path)])))

    def read_and_decode(path):
        return imdecode(cv2.IMREAD_GRAYSCALE)(path.read_bytes()) if path.exists() else None

    def build(cls):
        return cls(dataset, batch_size=None, **({"share": share} if cls is potluck.DataLoader else {}))

    monkeypatch.setattr(
        jpeg, "decode", lambda *given, **how: sizes.append(given[1:3]) or decode(*given, **how)
    )
    assert_same(build, epochs=1)
    assert sizes.count((240, 180)) == 4


@pytest.mark.slow
def test_opencvs_limit_on_sizes_still_holds(tmp_path):
    picture(0, 240, 180).save(path := tmp_path / "a.jpg", quality=95)
    script = f"""
import cv2, pytest
from tests.support.stores import fetching
with fetching(), pytest.raises(cv2.error):
    cv2.imread({str(path)!r})
"""
    environment = os.environ | {"OPENCV_IO_MAX_IMAGE_WIDTH": "100"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)

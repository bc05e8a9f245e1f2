"""Potluck's JPEG decoder where torchvision's was called."""

import io
import random

import pytest
import torch
from PIL import Image
from torchvision.io import decode_image, decode_jpeg

from potluck.decode import jpeg, tensor_jpeg
from tests.support.files import picture, real_data
from tests.support.parity import assert_same, describe

pytestmark = [
    pytest.mark.skipif(bool(jpeg.unavailable()), reason=str(jpeg.unavailable())),
    pytest.mark.filterwarnings("ignore:The image decoding and encoding"),
]


def stands_in(content):
    ours = tensor_jpeg.decode(torch.ops.image.decode_image.default, (3, False), content)
    if ours is not None:
        assert describe(ours) == describe(
            decode_image(torch.frombuffer(bytearray(content), dtype=torch.uint8), "RGB")
        )
    return ours is not None


def test_whatever_it_accepts_is_what_torchvision_gives(capfd):
    accepted = 0
    for seed in range(400):
        r, file = random.Random(seed), io.BytesIO()
        image = picture(seed, r.randint(1, 70), r.randint(1, 70)).convert(
            r.choice(["RGB"] * 6 + ["L", "CMYK"])
        )
        image.save(
            file, "JPEG", quality=r.randint(5, 100), subsampling=r.randrange(3), progressive=seed % 9 == 0
        )
        content = bytearray(file.getvalue())
        if seed % 2:
            content[r.randrange(len(content))] = r.randrange(256)
        accepted += stands_in(bytes(content[: r.choice([None] * 9 + [-2])]))
    assert accepted > 120
    assert not capfd.readouterr().err  # libjpeg had nothing to warn of.


def test_real_photos():
    paths = [*sorted(real_data("photos").rglob("*.JPEG"))[:60], *real_data("odd-images").glob("*.jp*g")]
    assert sum(stands_in(path.read_bytes()) for path in paths) > 50


class Turned(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 4

    def __getitem__(self, index):
        data = torch.frombuffer(bytearray(self.path.read_bytes()), dtype=torch.uint8)
        return (decode_jpeg, decode_image)[index // 2](data, apply_exif_orientation=bool(index % 2))


def test_it_runs_in_a_loader_unless_the_image_is_to_be_turned(tmp_path, monkeypatch):
    exif, sizes, decode = Image.Exif(), [], jpeg.decode
    exif[0x0112] = 6
    picture(0, 240, 180).save(tmp_path / "turned.jpg", quality=95, exif=exif)
    monkeypatch.setattr(jpeg, "decode", lambda *given: sizes.append(given[1:3]) or decode(*given))
    assert_same(lambda cls: cls(Turned(tmp_path / "turned.jpg"), batch_size=None))
    assert sizes.count((240, 180)) == 2

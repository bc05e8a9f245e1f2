"""Every example of every row in the table of decoders, against torch's loader."""

import functools
import io
import re

import numpy as np
import pytest
import torch

from potluck.patches.decoders import DECODERS
from tests.support.decoders import odd_images
from tests.support.files import picture, real_data
from tests.support.image_datasets import Files, encode, outcome, same_on_files, write_files
from tests.support.stores import HarshStore

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")

EXAMPLES = [pytest.param(row, name, id=f"{row.module} {name}") for row in DECODERS for name in row.examples]
ROWS = [pytest.param(row, id=row.module) for row in DECODERS]


@functools.cache
def content_of(suffix, seed):
    if suffix in ("jpg", "png", "webp"):
        return encode(picture(seed, 160, 120), {"jpg": "JPEG"}.get(suffix, suffix), quality=95)
    if suffix == "tif":
        pixels, file = np.asarray(picture(seed, 160, 120)), io.BytesIO()
        pytest.importorskip("tifffile").imwrite(file, pixels, compression="zlib", bigtiff=seed % 2)
        return file.getvalue()
    samples, file = np.random.default_rng(seed).uniform(-0.5, 0.5, (6000, 1 + seed % 2)), io.BytesIO()
    pytest.importorskip("soundfile").write(file, samples, 16000, format=suffix)
    return file.getvalue()


def good_files(row, folder):
    return write_files(folder, {f"{n}.{kind}": content_of(kind, n) for kind in row.suffixes for n in (0, 1)})


def inspected(value):
    """What `describe` leaves out. The value is then overwritten, which no other caller may see."""
    if isinstance(value, tuple):
        return [inspected(item) for item in value]
    if isinstance(value, np.ndarray):
        seen = (value.copy(), value.strides, str(value.flags), value.base is None)
        value[...] = 7
        return seen
    if isinstance(value, torch.Tensor):
        storage, base = value.untyped_storage(), value._base is not None and value._base.shape
        seen = (value.clone(), value.stride(), base, value._version, storage.nbytes(), storage.resizable())
        value.fill_(7)
        return seen
    return value


def user_of(row, name):
    module = pytest.importorskip(row.module)

    def use(path):
        seen = outcome(lambda: inspected(row.examples[name](module, str(path))))
        return re.sub(r" at 0x\w+", "", repr(seen))  # An error may name a file object.

    return use


@pytest.mark.parametrize(("row", "name"), EXAMPLES)
def test_results_are_the_librarys_and_private(row, name, tmp_path, same_through):
    paths = good_files(row, tmp_path)
    stats = same_through(HarshStore(), Files(paths, user_of(row, name)), epochs=3)
    assert (stats.decoded, stats.reused) == (len(paths), 2 * len(paths)), stats.left_alone


@pytest.mark.parametrize("row", ROWS)
def test_the_examples_never_take_each_others_results(row, tmp_path, same_through):
    users, paths = [user_of(row, name) for name in row.examples], good_files(row, tmp_path)
    stats = same_through(HarshStore(), Files(paths, lambda path: [use(path) for use in users]), epochs=2)
    assert stats.reused >= len(paths) * len(users)


@pytest.mark.parametrize("row", ROWS)
def test_workers_share_through_a_real_pool(row, tmp_path):
    paths = good_files(row, tmp_path)
    stats = same_on_files(paths, user_of(row, next(iter(row.examples))), workers=2)
    assert stats.decoded + stats.reused == 2 * len(paths)
    assert stats.reused


@pytest.mark.parametrize(("row", "name"), EXAMPLES)
def test_failures_are_the_librarys_and_never_pooled(row, name, tmp_path, same_through):
    contents = {"empty.jpg": b"", "text.flac": b"no media" * 999}
    for kind in row.suffixes:
        content = content_of(kind, 0)
        contents[f"blank.{kind}"] = content[:4] + bytes(len(content))
        if kind != "ogg":  # Its first pages are a shorter recording.
            contents[f"cut.{kind}"] = content[: len(content) * 3 // 4]
    paths, store = [*write_files(tmp_path, contents), tmp_path / "missing.png", tmp_path], HarshStore()
    same_through(store, Files(paths, user_of(row, name)), epochs=2)
    assert not store.values


@pytest.mark.parametrize(("row", "name"), [case for case in EXAMPLES if "jpg" in case.values[0].suffixes])
def test_real_and_odd_images(row, name, same_through):
    odd = odd_images("*/*", packed_palettes="torch" not in row.module)
    # The EXIF photos are large, so one that is turned stands for them here.
    odd = [path for path in odd if path.parent.name != "exif" or path.stem.endswith("6")]
    paths = odd + sorted(real_data("photos").glob("*/*"))[::200]
    assert same_through(HarshStore(), Files(paths, user_of(row, name)), 8, epochs=2).reused >= 3


@pytest.mark.parametrize("row", ROWS)
def test_a_full_pool_changes_nothing(row, tmp_path, same_through):
    paths, store = good_files(row, tmp_path), HarshStore()
    store.full = True
    stats = same_through(store, Files(paths, user_of(row, next(iter(row.examples)))), epochs=2)
    assert (stats.decoded, stats.reused) == (2 * len(paths), 0)

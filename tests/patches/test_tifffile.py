"""The kinds of TIFF file, against torch's loader. `test_decoder_table.py` has what all decoders share."""

import numpy as np
import pytest

from tests.support.image_datasets import Files, left_alone
from tests.support.stores import HarshStore

tifffile = pytest.importorskip("tifffile")

VOLUME = np.random.default_rng(0).integers(999, size=(5, 32, 48), dtype=np.uint16)


def read(path, **options):
    pixels = tifffile.imread(path, **options)
    return pixels, str(pixels.flags), getattr(pixels.base, "shape", None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"bigtiff": True, "byteorder": ">"},
        {"tile": (16, 16)},
        {"ome": True},
        {"imagej": True},
    ],
    ids=str,
)
def test_compressed_files_are_shared(options, tmp_path, same_through):
    arrays = [VOLUME, VOLUME[0], VOLUME[:1, :, :1], VOLUME.astype("f4")]
    for number, pixels in enumerate(arrays):
        tifffile.imwrite(tmp_path / f"{number}.tif", pixels, compression="zlib", **options)
    stats = same_through(HarshStore(), Files(sorted(tmp_path.glob("*.tif")), read), epochs=2)
    assert stats.reused == len(arrays), stats.left_alone


def test_plain_pixels_and_parts_are_left_and_lists_share_by_file(tmp_path, same_through):
    tifffile.imwrite(plain := tmp_path / "plain.tif", VOLUME)
    tifffile.imwrite(packed := tmp_path / "packed.tif", VOLUME, compression="zlib")
    cases = [(plain, {}), (packed, {"key": 1}), (str(tmp_path / "p*.tif"), {}), ([packed, plain], {})]
    stats = same_through(HarshStore(), Files(cases[:2], lambda case: read(case[0], **case[1])), epochs=2)
    assert (left_alone(stats, "only compressed"), left_alone(stats, "arguments")) == (2, 2)
    stats = same_through(HarshStore(), Files(cases[2:], lambda case: read(case[0])), epochs=2)
    assert (stats.decoded, stats.reused) == (1, 3)  # The library reads each file of a list by `imread`.


def test_a_volume_in_two_files_is_left_to_the_library(tmp_path, same_through):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in (0, 1)
    )
    sizes = 'DimensionOrder="XYZCT" Type="uint16" SizeX="48" SizeY="32" SizeZ="2" SizeC="1" SizeT="1"'
    for z in (0, 1):
        image = f"<Image><Pixels {sizes}>{planes}</Pixels></Image>"
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}">{image}</OME>'
        tifffile.imwrite(
            tmp_path / f"{z}.ome.tif", VOLUME[z], compression="zlib", description=xml, metadata=None
        )
    assert np.array_equal(tifffile.imread(tmp_path / "0.ome.tif"), VOLUME[:2])
    same_through(store := HarshStore(), Files([tmp_path / "0.ome.tif"], read), epochs=2)
    assert not store.values


def test_complaints_are_logged_each_time(tmp_path, same_through, caplog):
    path = tmp_path / "odd.tif"
    tifffile.imwrite(path, VOLUME[0], compression="zlib", description='{"shape": [7, 7]}', metadata=None)
    read(path)
    assert (each := len(caplog.records))
    same_through(HarshStore(), Files([path], read), epochs=2)
    assert len(caplog.records) == 5 * each

import collections
import dataclasses
import http
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from potluck.cache.values import Unshareable, decode, encode
from tests.support.files import picture
from tests.support.parity import describe
from tests.support.shared_functions import Mode, Span

GRID = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
TENSOR = torch.arange(120.0).reshape(1, 4, 5, 6)
MODES = ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "F"]


def with_attribute(value):
    value.note = 1
    return value


def with_info(image, **info):
    image.info.update(info)
    return image


@dataclasses.dataclass(frozen=True)
class Record:
    data: object


VALUES = [
    *[Record(GRID), Span(1, TENSOR), Mode.FINE, http.HTTPStatus.OK, tv_tensors.Mask(TENSOR)],
    *[None, True, 0, -(10**30), -0.0, float("nan"), 1 - 2j, "", "é\udc80", b"", b"ab", bytearray(b"ab")],
    *[pathlib.Path("a/b"), pathlib.PurePosixPath("/a"), [], (), {}, [1, 2], [1, True], [2**63], {1, 2}],
    *[{"b": [1.5, (b"x", GRID)], 3: b"y"}, collections.OrderedDict(a=1), torch.Size([2]), frozenset([3])],
    *[np.float32(1.5), np.longlong(3), np.int64(3), np.bool_(True), np.str_("ab"), np.str_("")],
    *[
        np.datetime64("2020-01-02"),
        np.array(["a", "bc"]),
        np.array(2.5),
        np.zeros((0, 3)),
        GRID.astype(">f4"),
    ],
    *[GRID, GRID.T, GRID[::-1, 1:, ::2], GRID[:, None], np.broadcast_to(GRID[0], (3, 5, 6)), GRID * 1j],
    *[TENSOR, TENSOR.permute(0, 3, 1, 2), TENSOR[..., ::2], TENSOR[0, 1:], TENSOR.expand(3, 4, 5, 6)],
    *[TENSOR.bfloat16(), TENSOR > 3, TENSOR.to(torch.complex128), torch.tensor(3), torch.zeros(2, 0)],
    *[tv_tensors.Image(TENSOR[0]), (TENSOR[0, 0], TENSOR[0, 1])],
    *[picture(0).convert(mode) for mode in MODES],
    *[picture(0).quantize(7), picture(0).convert("RGBA").quantize(7), Image.new("RGB", (0, 3))],
    *[Image.new("P", (2, 2)), Image.new("I;16", (3, 2), 999), with_info(picture(1), dpi=(72, 72), exif=b"x")],
]
LOOP = []
LOOP.append(LOOP)
REFUSED = [
    *[object(), LOOP, collections.namedtuple("Pair", "a b")(1, 2), collections.defaultdict(list)],
    *[np.array([None]), np.ma.array([1]), np.zeros(2, "i4,f4"), np.zeros((2, 1 << 20))[:, 0]],
    *[(GRID, GRID[1]), (GRID, torch.from_numpy(GRID)), torch.ones(1, requires_grad=True), TENSOR.to_sparse()],
    *[(TENSOR * 1j).conj(), torch.ones(1, device="meta"), with_attribute(torch.ones(1))],
    *[with_attribute(picture(0)), with_info(picture(0), other=object())],
    Image.new("1", (2, 2), 1),
]


def stored(value):
    return bytearray().join(encode(value))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_the_same_and_private(value):
    data = stored(value)
    copy = decode(memoryview(data))
    assert stored(copy) == data
    data[:] = bytes(len(data))
    data.clear()  # This fails while anything refers to it.
    assert describe(copy) == describe(value)


@pytest.mark.parametrize("value", REFUSED, ids=lambda value: type(value).__name__)
def test_what_would_not_come_back_the_same_is_refused(value):
    with pytest.raises(Unshareable):
        encode(value)


def test_an_object_that_is_held_twice_stays_one():
    first, second, third = decode(memoryview(stored([inner := [GRID], inner, GRID])))
    assert first is second
    assert first[0] is third


def test_a_class_is_found_among_the_known_objects():
    ours, theirs = (dataclasses.make_dataclass("Local", ["x"], slots=True) for _ in range(2))
    assert decode(memoryview(b"".join(encode(ours(1), [ours]))), [theirs]) == theirs(1)


def test_stored_data_builds_no_other_class():
    name = f"{Record.__module__}:Record".encode()
    data = stored(Record(1)).replace(name, b"subprocess:" + b"Popen".rjust(len(name) - 11, b"_"))
    with pytest.raises(ValueError, match="not an encoded value"):
        decode(memoryview(data))
    with pytest.raises(ValueError, match="not an encoded value"):
        decode(memoryview(b"".join(encode(Record(1), [Record]))), [subprocess.Popen])


def test_parts_are_flat_bytes():
    assert all(len(part) == memoryview(part).nbytes for part in encode([GRID.T, TENSOR, picture(0)]))


def test_copies_are_writable_where_the_original_was():
    locked = GRID.copy()
    locked.flags.writeable = False
    free, still_locked, image = decode(memoryview(stored([GRID, locked, picture(0)])).toreadonly())
    assert (free.flags.writeable, still_locked.flags.writeable, image.readonly) == (True, False, 0)


def test_tensors_stay_resizable():
    tensor = torch.ones(3)
    decode(memoryview(stored(tensor))).resize_(100)
    tensor.resize_(100)


def test_an_inference_tensor_stays_one():
    with torch.inference_mode():
        tensor = torch.ones(3)
    assert decode(memoryview(stored(tensor))).is_inference()


def test_a_transparent_palette_converts_alike():
    image = with_info(picture(0).quantize(7), transparency=2)
    assert describe(decode(memoryview(stored(image))).convert("RGBA")) == describe(image.convert("RGBA"))


def test_data_of_the_wrong_length_is_rejected():
    data = stored({"a": GRID[0, 0], "b": TENSOR[0, 0, 0], "c": Image.new("L", (2, 2))})
    for damaged in [*(data[:length] for length in range(len(data))), data + b"x"]:
        with pytest.raises(ValueError, match="not an encoded value"):
            decode(memoryview(damaged))


@pytest.mark.slow
def test_torchvision_is_not_imported():
    script = (
        "import sys, torch; from potluck.cache.values import decode, encode;"
        "decode(memoryview(b''.join(encode(torch.ones(2))))); assert 'torchvision' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

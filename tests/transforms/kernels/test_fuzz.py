"""Every C entry point, given seeded arguments that fit and then the same with one or two of them spoiled.

A call either raises an ordinary error, having written nothing, or gives the same result on every path.
`.ci/sanitize` also runs this under AddressSanitizer, for which each buffer is allocated at its exact size.
"""

import io
import math
import random

import numpy as np
import pytest
from PIL import Image

from potluck.decode import jpeg as baseline
from potluck.transforms import kernels
from potluck.transforms.kernels.colour import CONVERSIONS
from tests.support.files import picture
from tests.support.jpeg_index import forged

native = pytest.importorskip("potluck.transforms.kernels._native")
decoder = pytest.importorskip("potluck.decode.jpeg._native")

PATH = "the path in turn"
REFUSALS = (ValueError, TypeError, OverflowError, BufferError)
ODD_NUMBERS = [-1, 0, 1, 2, 3, 4, 255, 256, 257, 2**16, 2**20, 2**20 + 1, 2**31 - 1, 2**31, 2**32 + 3, 2**63]
ODD_NUMBERS += [-(2**31), -(2**63), 10**30, 0.5, -0.0, 1e-45, 31999.0, 1e39, math.inf, -math.inf, math.nan]


def side(r):
    return r.randint(1, r.choice([3, 20, 70]))


def noise(r, count):
    return np.frombuffer(r.randbytes(count), np.uint8).copy()


def box_in(r, height, width):
    rows, columns = r.randint(1, height), r.randint(1, width)
    return r.randint(0, height - rows), r.randint(0, width - columns), rows, columns


def resample(r):
    return r.choice([kernels.BILINEAR, kernels.BICUBIC]) + r.choice([0, kernels.LIKE_TORCH])


def image(r, channels=(1, 3)):
    shape = (side(r), side(r), r.choice(channels))
    return [PATH, noise(r, math.prod(shape)), shape]


def render(r):
    _, source, shape = image(r)
    size, (flip_x, flip_y, planar, floats, order) = (side(r), side(r)), r.choices([False, True], k=5)
    window, table = box_in(r, *size), np.arange(256 * shape[2], dtype=np.float32) if floats else None
    out = np.zeros(window[2] * window[3] * shape[2], np.float32 if floats else np.uint8)
    box = box_in(r, *shape[:2])
    how, part = r.choice(
        [(resample(r), None), (r.randrange(8), None), (r.randrange(8), part_of(r, *box[2:]))]
    )
    return [source, shape, box, size, how, window, flip_x, flip_y, out, planar, table, part, order, PATH]


def part_of(r, height, width):
    (left, right), (top, bottom) = (sorted(r.uniform(0, end) for _ in range(2)) for end in (width, height))
    return left, top, right, bottom


def place(r):
    _, pixels, shape = image(r, [1, 2, 3, 4])
    return [pixels, shape, (side(r), side(r)), r.randint(-30, 30), r.randint(-30, 30), r.randbytes(shape[2])]


def warp(r):
    arguments, reach = image(r), r.choice([1, 1, 40, 200])
    matrix = tuple(r.choice([0, 1, *[r.uniform(-reach, reach)] * 3]) for _ in range(6))
    matrix += r.choice([(), (r.uniform(-0.005, 1), r.uniform(-0.005, 0.005))])
    return [*arguments, (side(r), side(r)), matrix, r.choice([0, 2, 3]), r.randbytes(arguments[2][2])]


def reduce(r):
    top, left, rows, columns = box_in(r, *(arguments := image(r))[2][:2])
    return [*arguments, (side(r), side(r)), (left, top, left + columns, top + rows)]


def factor(r):
    return r.choice([r.uniform(-3, 3), 1000, -1000])


def radius(r):
    return r.choice([0, r.uniform(0, 2), r.uniform(0, 127), 127])


def with_bytes(r, count, *others):
    """An image, as many bytes as `count` asks for given its shape, and the other arguments."""
    return [*(arguments := image(r)), noise(r, count(arguments[2])), *others]


def convert(r):
    mode, new_mode = r.choice(sorted(CONVERSIONS))
    return [*image(r, [len(mode)]), mode, new_mode]


def blur(r):
    def weights(length):
        raw = np.array([r.random() ** r.choice([1, 40]) + 1e-40 for _ in range(2 * r.randrange(length) + 1)])
        return (raw / raw.sum()).astype(np.float32)

    height, width, _ = (arguments := image(r))[2]
    return [*arguments, weights(min(width, r.choice([3, 3, 9, 64]))), weights(min(height, r.choice([3, 9])))]


def sums_match(r):
    return [*(arguments := blur(r)), np.zeros(arguments[1].size, np.float32)]


def jpeg(r):
    """Most are damaged, in the headers as often as in the scan."""
    width, height, channels, file = side(r), side(r), r.choice([1, 3]), io.BytesIO()
    options = {"quality": r.randint(1, 100), "restart_marker_blocks": r.choice([0, 0, 1, 3])}
    options |= {"subsampling": r.randrange(3), "optimize": r.random() < 0.5}
    picture(0, width, height).convert("L" if channels == 1 else "RGB").save(file, "JPEG", **options)
    content = bytearray(file.getvalue())
    for _ in range(r.choice([0, 1, 1, 2, 8])):
        at = r.randrange(len(content))
        content[at : at + r.choice([0, 1, 1, 1, 9])] = r.choice([r.randbytes(1), b"\xff", b"\0", b"\xff\xd9"])
    content = (
        content[: r.randrange(len(content))] + r.choice([b"", b"\xff\xd9"]) if r.random() < 0.2 else content
    )
    return [np.frombuffer(content, np.uint8).copy(), width, height, channels]


def decode(r):
    _, width, height, channels = arguments = jpeg(r)
    top, left, rows, columns = r.choice([(0, 0, height, width), box_in(r, height, width)])
    layout = r.choice([None, "L", "RGB", "BGR"])
    out = np.zeros(width * height * (len(layout) if layout else channels), np.uint8)
    arguments += [out, (top, left, top + rows, left + columns), layout]
    if r.random() < 0.3:
        return arguments
    index = decoder.decode(*arguments, b"") or b""
    return [*arguments, np.frombuffer(r.choice([index, forged(index, r), b""]), np.uint8).copy()]


def read_header(r):
    content, exif = jpeg(r)[0].tobytes(), b"\xff\xe1\0" + bytes([r.randrange(12)]) + r.randbytes(6)
    return [content[:2] + r.choice([b"", exif, b"\xff\xe1\0\4ab" * 2]) + content[2:]]


def tensor_greys(r):
    _, _, (height, width, _) = arguments = image(r, [3])
    return [*arguments, np.zeros(height * width, np.float32)]


def tensor_pass(r, item_size, out_size):
    channels, pixels = r.randint(1, 4), r.choice([side(r), side(r) * side(r)])
    return [PATH, noise(r, pixels * channels * item_size), noise(r, pixels * channels * out_size), channels]


def normalize(r):
    _, source, _, channels = arguments = tensor_pass(r, 4, 4)
    source.view(np.float32)[:] = source[::4]
    mean, std = (np.array([r.uniform(0.1, 9) for _ in range(channels)], np.float32) for _ in range(2))
    return [*arguments, r.random() < 0.5, mean, std]


def copy_planes(r):
    size = r.choice([1, 2, 4, 8])
    return [*tensor_pass(r, size, size), size, r.random() < 0.5]


ENTRY_POINTS = {
    native.render: render,
    native.can_resize: lambda r: [side(r), side(r), side(r), side(r), r.randrange(8), part_of(r, 2, 2)],
    native.place: place,
    native.can_warp: lambda r: warp(r)[2:6],
    native.warp: warp,
    native.transpose: lambda r: [*image(r), r.randint(2, 6)],
    native.reduce: reduce,
    native.rounds_clearly: lambda r: [side(r), side(r), resample(r)],
    native.gaussian_blur: lambda r: [*image(r), radius(r), radius(r)],
    native.box_blur: lambda r: [*image(r), radius(r), radius(r)],
    native.unsharp_mask: lambda r: [*image(r), radius(r), r.choice([150, -100_000]), r.randint(-1, 9)],
    native.filter_3x3: lambda r: [*image(r), r.uniform(0.1, 9), factor(r), tuple(map(factor, [r] * 9))],
    native.sharpen: lambda r: [*image(r), factor(r)],
    native.enhance: lambda r: [*image(r), r.randrange(3), factor(r)],
    native.fade: lambda r: with_bytes(r, lambda shape: shape[2], factor(r)),
    native.blend: lambda r: with_bytes(r, math.prod, factor(r)),
    native.point: lambda r: with_bytes(r, lambda shape: 256 * shape[2]),
    native.convert: convert,
    native.histogram: image,
    native.turn_hue: lambda r: [*image(r), r.randrange(256)],
    native.make_grey: image,
    native.spread: lambda r: [*image(r), r.random() < 0.5],
    native.tensor_greys: tensor_greys,
    native.tensor_fade: lambda r: [*image(r, [3]), r.choice([r.uniform(0, 3), 1000]), r.uniform(0, 255)],
    native.tensor_saturate: lambda r: [*image(r, [3]), r.choice([r.uniform(0, 3), 1000])],
    native.tensor_turn_hue: lambda r: [*image(r, [3]), r.uniform(-0.5, 0.5)],
    native.unit_floats: lambda r: [*tensor_pass(r, 1, 4), r.random() < 0.5],
    native.normalize: normalize,
    native.copy_planes: copy_planes,
    native.blur: blur,
    native.sums_match: sums_match,
    decoder.decode: decode,
    decoder.is_sound: jpeg,
    decoder.read_header: read_header,
}


def spoiled(r, value):
    if r.random() < 0.08:
        return r.choice([None, "abacus", (), b"", 7, [1.5] * 3])
    if type(value) is tuple and value:
        place = r.randrange(len(value))
        return (*value[:place], *[spoiled(r, value[place])] * r.choice([1] * 8 + [0, 2]), *value[place + 1 :])
    if type(value) is np.ndarray and value.size and value.flags.c_contiguous:
        data = value.view(np.uint8)
        misaligned, strided = np.concatenate([data[:1], data])[1:], np.repeat(value, 2)[::2]
        others = [data[:-1].copy(), np.concatenate([data, data[:4]]), data[:0], noise(r, data.size)]
        return r.choice([misaligned, strided, value[::-1], data.tobytes(), *others])
    if type(value) is int and r.random() < 0.5:
        return value + r.choice([-1, 1, 2**32, -(2**32)])
    return r.choice(ODD_NUMBERS)


def contents(arguments):
    return [value.tobytes() for value in arguments if type(value) is np.ndarray]


def attempt(function, arguments, path):
    """What it returns and leaves in its buffers, which are then put back; or None if it refuses."""
    before = [value.copy() if type(value) is np.ndarray else value for value in arguments]
    try:
        result = function(*(path if value is PATH else value for value in arguments)), contents(arguments)
    except REFUSALS:
        assert contents(arguments) == contents(before)
        return None
    for value, old in zip(arguments, before, strict=True):
        if type(value) is np.ndarray:
            value[...] = old
    return result


def test_every_entry_point_is_fuzzed():
    functions = {value for module in (native, decoder) for value in vars(module).values() if callable(value)}
    assert functions - {native.paths, decoder.supported} == set(ENTRY_POINTS)


@pytest.mark.parametrize("function", ENTRY_POINTS, ids=lambda function: function.__name__)
def test_calls_are_refused_or_alike_on_every_path(function):
    cases, refused = 300, 0
    for seed in range(cases):
        r = random.Random(f"{function.__name__} {seed}")
        arguments = ENTRY_POINTS[function](r)
        paths = kernels.paths() if any(value is PATH for value in arguments) else ["any"]
        for spoils in range(3):
            first, *others = [attempt(function, arguments, path) for path in paths]
            assert all(other == first for other in others), seed
            assert first or spoils, seed
            refused += first is None
            arguments[place] = spoiled(r, arguments[place := r.randrange(len(arguments))])
    assert refused > cases / 4


@pytest.mark.skipif(baseline.unavailable() is not None, reason=str(baseline.unavailable()))
def test_the_damaged_files_reach_the_decoders_scan():
    calls = [decode(random.Random(seed)) for seed in range(1500)]
    verdicts = {
        (decoder.is_sound(*arguments[:4]), decoder.decode(*arguments) is not None) for arguments in calls
    }
    assert verdicts >= {(True, True), (True, False), (False, False)}


@pytest.mark.skipif(baseline.unavailable() is not None, reason=str(baseline.unavailable()))
@pytest.mark.parametrize("subsampling", [None, 0, 1, 2])
def test_forged_indexes_reach_the_decoders_streams(subsampling):
    r, verdicts = random.Random(subsampling or 0), []
    for _ in range(30):
        width, height, channels = r.randint(5, 700), r.randint(1, 150), 1 if subsampling is None else 3
        image = Image.frombytes(
            "L" if channels == 1 else "RGB", (width, height), r.randbytes(width * height * 3)
        )
        options = r.choice([{"quality": 30, "optimize": True}, {"quality": 5}, {"quality": 100}])
        image.save(file := io.BytesIO(), "JPEG", subsampling=subsampling or 0, **options)
        arguments = [file.getvalue(), width, height, channels, np.zeros(width * height * channels, np.uint8)]
        index, expected = baseline.decode_indexed(*arguments, None, b""), arguments[-1].copy()
        for _ in range(10):
            box, other = r.choice([None, box_in(r, height, width)]), forged(index, r)
            found = baseline.decode_indexed(*arguments, box, other)
            assert found is other or found is None
            verdicts.append(found is None)
        assert baseline.decode_indexed(*arguments, None, index) is index
        assert (arguments[-1] == expected).all()
    assert 30 < sum(verdicts) < 270

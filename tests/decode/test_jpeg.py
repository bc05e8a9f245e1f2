"""Potluck's JPEG decoder gives Pillow's pixels or declines."""

import ctypes
import io
import itertools
import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from potluck.decode import jpeg as baseline
from potluck.decode.jpeg import choice
from tests.support.files import picture, real_data

pytestmark = pytest.mark.skipif(baseline.unavailable() is not None, reason=str(baseline.unavailable()))

KINDS = ("grey", "4:4:4", "4:2:2", "4:2:0")
SOF, DHT, SOS, DQT, APP0, APP14 = 0xC0, 0xC4, 0xDA, 0xDB, 0xE0, 0xEE
END = b"\xff\xd9"
each_kind = pytest.mark.parametrize("kind", KINDS)


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saturated(seed, width, height):
    """Patches of the corners of the colour cube, one to three pixels wide."""
    return (
        noise(seed, width, height)
        .point(lambda level: 255 * (level > 127))
        .resize((width, height), Image.NEAREST, (0, 0, width / (1 + seed % 3), height / (1 + seed % 3)))
    )


def encode(image, kind="4:4:4", **options):
    file = io.BytesIO()
    if kind == "grey":
        image.convert("L").save(file, "JPEG", **options)
    else:
        image.save(file, "JPEG", subsampling=kind, **options)
    return file.getvalue()


def opened(content):
    return JpegImagePlugin.JpegImageFile(io.BytesIO(content))


def decoded(content, size, channels=3):
    out = bytearray(size[0] * size[1] * channels)
    return bytes(out) if baseline.decode(content, *size, channels, out) else None


def index_of(content, size, channels=3):
    """Made while decoding one pixel."""
    out = bytearray(size[0] * size[1] * channels)
    return baseline.decode_indexed(content, *size, channels, out, (0, 0, 1, 1), b"")


def accepted(content):
    """Fails if the file is accepted, with or without an index, and Pillow has other pixels or an error."""
    image = opened(content)
    pixels = decoded(content, image.size, len(image.mode))
    assert pixels is None or pixels == image.tobytes()
    if index := index_of(content, image.size, len(image.mode)):
        out = bytearray(image.width * image.height * len(image.mode))
        found = baseline.decode_indexed(content, *image.size, len(image.mode), out, None, index)
        assert (found is index and out == pixels) if pixels else found is None
    return pixels is not None


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + bytes(body)


def body_of(content, marker):
    return content.index(bytes([0xFF, marker])) + 4


def patched(content, marker, offset, new):
    at = body_of(content, marker) + offset
    return content[:at] + bytes(new) + content[at + len(new) :]


def without(content, marker):
    at = body_of(content, marker)
    return content[: at - 4] + content[at - 2 + int.from_bytes(content[at - 2 : at], "big") :]


def starting_with(content, extra):
    return content[:2] + extra + content[2:]


def written_by_hand(blocks, factor=1, code_length=8):
    """A grey row of blocks. Each is a DC difference and AC symbols as (run, value); (0, 0) ends it."""
    meanings = sorted({run << 4 | abs(value).bit_length() for _, ac in blocks for run, value in ac})

    def symbol(code, length, value):
        size = abs(value).bit_length()
        return f"{code << size | (value - (value < 0)) % (1 << size):0{length + size}b}"

    bits = ""
    for dc, ac in blocks:
        bits += symbol(abs(dc).bit_length(), 4, dc)
        for run, value in ac:
            bits += symbol(meanings.index(run << 4 | abs(value).bit_length()), code_length, value)
    bits += "1" * (-len(bits) % 8)
    counts = [len(meanings) * (length == code_length) for length in range(1, 17)]
    parts = [
        b"\xff\xd8",
        segment(DQT, [0] + [factor] * 64),
        segment(SOF, [8, 0, 8, *(8 * len(blocks)).to_bytes(2, "big"), 1, 1, 0x11, 0]),
        segment(DHT, [0, 0, 0, 0, 13, *[0] * 12, *range(13), 0x10, *counts, *meanings]),
        segment(SOS, [1, 1, 0, 0, 63, 0]),
        int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"),
    ]
    return b"".join(parts) + END


@each_kind
def test_every_small_size(kind):
    source = noise(0, 70, 35)
    for width, height in itertools.product([*range(1, 36), 47, 48, 49, 63, 64, 65], range(1, 36)):
        too_narrow_to_interpolate = kind in ("4:2:2", "4:2:0") and width <= 4
        content = encode(source.crop((0, 0, width, height)), kind, quality=90)
        assert accepted(content) != too_narrow_to_interpolate, (width, height)


@each_kind
@pytest.mark.parametrize("make", [noise, saturated, picture])
def test_every_quality(kind, make):
    for quality in range(1, 101):
        image = make(quality, 45, 37)
        assert accepted(encode(image, kind, quality=quality)), quality
        assert accepted(encode(image, kind, quality=quality, optimize=True)), quality


@each_kind
@pytest.mark.parametrize("interval", [1, 2, 3, 7, 35, 1000])
def test_restart_intervals(kind, interval):
    assert accepted(encode(picture(0, 100, 75), kind, restart_marker_blocks=interval))


@pytest.mark.parametrize("size", [(65500, 3), (5, 65500)])
def test_the_longest_sides(size):
    assert accepted(encode(noise(0, *size), "4:2:0"))


def test_every_pair_of_chroma_values():
    cb, cr = np.indices((256, 256), np.uint8).repeat(8, axis=1).repeat(8, axis=2)
    planes = [Image.fromarray(plane) for plane in (cb * 37 + cr * 101, cb, cr)]
    assert accepted(encode(Image.merge("YCbCr", planes), quality=100))


def test_real_photos():
    for path in sorted(real_data("photos").glob("*/*")):
        content = path.read_bytes()
        assert accepted(content) == (opened(content).layer[0][1:3] != (1, 2)), path


@pytest.mark.parametrize("code_length", [2, 3, 9, 10, 11, 16])
def test_the_ways_a_block_can_end(code_length):
    def check(ac):
        return accepted(written_by_hand([(0, ac), (3, [(0, 1), (0, 0)])], 9, code_length))

    for start in ([], [(0, -1)]):  # Either of two symbols that share a lookup may be the last.
        ones = [(0, 1)] * (47 - len(start))
        assert check(start + ones + [(0, 1)] * 16)
        assert check(start + ones + [(0, 1)] * 15 + [(0, 0)])
        assert check(start + ones + [(15, 0)])
        assert check(start + ones + [(15, 1)])
        assert not check([*start, *ones, (0, 1), (15, 0)])
        assert not check([*start, *ones, (0, 1), (15, 1)])
        assert not check([*start, (3, 0)])


def test_coefficients_are_declined_before_they_overflow():
    def check(dc, value, factor):
        return accepted(written_by_hand([(dc, [(0, value), (0, 0)])], factor))

    assert check(2000, 1, 1)
    assert check(-1990, 1, 2)
    assert check(0, 1023, 2)
    assert not check(2047, 1, 3)
    assert not check(0, 512, 128)  # The product is 0 in 16 bits.
    assert not check(512, 1, 128)
    assert not check(0, 1024, 1)
    assert not check(2048, 1, 1)
    for run in (1, 8, 9, 14):  # In other rows, of small blocks and of others.
        assert not accepted(written_by_hand([(0, [(run, 512), (0, 0)])], 128))


def test_large_coefficients_are_declined_or_equal():
    rng = random.Random(0)
    results = []
    for _ in range(1500):
        most = 1 << rng.randint(1, 10)
        ac = [
            (rng.randrange(6), rng.choice([-1, 1]) * rng.randrange(1, most)) for _ in range(rng.randint(0, 9))
        ]
        block = (rng.randrange(-most, most), [*ac, (0, 0)])
        results.append(accepted(written_by_hand([block], rng.choice([1, 3, 16, 64, 255]))))
    assert 0.2 < np.mean(results) < 0.8


def test_colour_space_follows_libjpeg():
    def adobe(transform):
        return segment(APP14, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))

    def named_rgb(content):
        for place, letter in enumerate(b"RGB"):
            content = patched(patched(content, SOF, 6 + 3 * place, [letter]), SOS, 1 + 2 * place, [letter])
        return content

    jfif = encode(picture(0))
    bare = without(jfif, APP0)
    assert accepted(bare)
    assert accepted(named_rgb(jfif))
    assert accepted(starting_with(jfif, adobe(0)))
    assert accepted(starting_with(named_rgb(bare), adobe(1)))
    assert not accepted(named_rgb(bare))
    assert not accepted(starting_with(bare, adobe(0)))
    assert not accepted(starting_with(bare, adobe(2)))
    assert not accepted(starting_with(bare, adobe(1) + adobe(0)))


def test_the_last_table_before_the_scan_counts():
    content = encode(picture(0))
    at = body_of(content, SOS) - 4
    assert accepted(content[:at] + segment(DQT, [0] + [3] * 64) + content[at:])


def test_bytes_after_the_end_are_ignored():
    assert accepted(encode(picture(0)) + b"trailer\xff\xd8")


UNUSUAL = {
    "no end marker": lambda file: file[:-2],
    "a byte before the end marker": lambda file: file[:-2] + b"\0" + END,
    "fill before the end marker": lambda file: file[:-2] + b"\xff" + END,
    "a table after the scan": lambda file: file[:-2] + segment(DQT, [0] + [3] * 64) + END,
    "a short scan": lambda file: file[:-4] + END,
    "a byte between segments": lambda file: starting_with(file, segment(0xFE, b"") + b"\0"),
    "a wrong restart number": lambda file: file.replace(b"\xff\xd1", b"\xff\xd2"),
    "no restart interval": lambda file: without(file, 0xDD),
    "no Huffman table": lambda file: without(file, DHT),
    "no quantisation table": lambda file: without(file, DQT),
    "a code of all ones": lambda file: patched(file, DHT, 8, [2, 0]),
    "JFIF 2": lambda file: patched(file, APP0, 5, [2]),
    "12 bits": lambda file: patched(file, SOF, 0, [12]),
    "4:4:0": lambda file: patched(file, SOF, 7, [0x12]),
    "part of each block": lambda file: patched(file, SOS, 8, [62]),
    "progressive": lambda file: encode(opened(file), progressive=True),
}


@pytest.mark.parametrize("change", UNUSUAL)
def test_unusual_files_are_declined(change):
    content = encode(picture(0), restart_marker_blocks=20)
    assert decoded(content, (120, 90))
    assert decoded(UNUSUAL[change](content), (120, 90)) is None


def test_another_size_is_declined_and_a_wrong_buffer_refused():
    content = encode(picture(0))
    assert decoded(content, (90, 120)) is None
    assert decoded(content, (120, 90), 1) is None
    with pytest.raises(ValueError, match="has 5 bytes"):
        baseline.decode(content, 120, 90, 3, bytearray(5))


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(2, len(content))
        flipped = content[at] ^ 1 << rng.randrange(8)
        content[at : at + rng.choice([1, 1, 1, 0])] = rng.choice([[flipped]] * 3 + [[0], [0xFF], []])
    return bytes(content)


@each_kind
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"optimize": True, "restart_marker_blocks": 2}])
def test_mutated_files_are_declined_or_equal(kind, options):
    rng = random.Random(0)
    original = encode(picture(0, 37, 21), kind, **options)
    mutants = [mutated(original, rng) for _ in range(1500)]
    survivors = [content for content in mutants if decoded(content, (37, 21), 1 if kind == "grey" else 3)]
    assert len(survivors) > 50
    assert all(accepted(content) for content in survivors)


def part_is_right(content, box, index=None):
    """False if it is declined. Fails if it differs from Pillow's, or if anything around it is written."""
    image, (top, left, height, width) = opened(content), box
    expected = np.full_like(whole := np.asarray(image), 77)
    out, inside = expected.copy(), np.s_[top : top + height, left : left + width]
    expected[inside] = whole[inside]
    if index is None:
        done = baseline.decode(content, *image.size, len(image.mode), out, box)
    else:
        found = baseline.decode_indexed(content, *image.size, len(image.mode), out, box, index)
        done = found is index if index else found is not None
    assert not done or (out == expected).all(), box
    return done


def any_box(rng, width, height):
    (top, bottom), (left, right) = (sorted(rng.sample(range(side + 1), 2)) for side in (height, width))
    return top, left, bottom - top, right - left


@each_kind
def test_parts(kind):
    rng = random.Random(0)
    for seed in range(30):
        size = rng.randint(5, 130), rng.randint(1, 70)
        content = encode(noise(seed, *size), kind, restart_marker_blocks=rng.choice([0, 0, 1, 5]))
        assert all(part_is_right(content, any_box(rng, *size)) for _ in range(20))


@each_kind
def test_parts_with_an_index(kind):
    rng = random.Random(0)
    for seed in range(30):
        size = rng.randint(5, rng.choice([130, 1500])), rng.randint(1, 300)
        image = rng.choice([noise, picture])(seed, *size)
        image.paste(noise(seed, 90, 8), (0, rng.randrange(size[1])))  # One stream falls behind the others.
        options = {"quality": rng.choice([20, 90, 100]), "restart_marker_rows": rng.choice([0, 0, 1, 3])}
        content = encode(image, kind, **options)
        assert (index := index_of(content, size, 1 if kind == "grey" else 3))
        assert all(part_is_right(content, any_box(rng, *size), given) for given in [b""] + [index] * 10)


def test_parts_of_real_photos_with_an_index():
    rng, indexed = random.Random(0), 0
    for path in sorted(real_data("photos").glob("*/*")):
        image = opened(content := path.read_bytes())
        if index := index_of(content, image.size, len(image.mode)):
            assert part_is_right(content, any_box(rng, *image.size), index), path
            indexed += 1
    assert indexed > 0


@each_kind
@pytest.mark.parametrize("layout", ["L", "RGB", "BGR"])
def test_every_layout_is_the_same_with_an_index(kind, layout):
    content, channels = encode(noise(0, 333, 150), kind), 1 if kind == "grey" else 3
    index, outs = index_of(content, (333, 150), channels), np.zeros((2, 333 * 150 * len(layout)), np.uint8)
    assert baseline._native.decode(content, 333, 150, channels, outs[0], (3, 40, 150, 333), layout) == b""
    assert (
        baseline._native.decode(content, 333, 150, channels, outs[1], (3, 40, 150, 333), layout, index)
        is index
    )
    assert (outs[0] == outs[1]).all()


@pytest.mark.parametrize("value", [1, -127, 128])
def test_a_lone_coefficient_in_every_place(value):
    for place in range(1, 64):
        ac = [(15, 0)] * ((place - 1) // 16) + [((place - 1) % 16, value)] + [(0, 0)] * (place < 63)
        assert accepted(written_by_hand([(0, ac), (0, [(0, 0)])], 99 if value == 1 else 3, 2)), place


def test_an_index_that_does_not_fit_is_replaced():
    content, size = encode(picture(0)), (120, 90)
    pixels, index = choice.decode_indexed(content, "RGB", size, None)
    assert pixels == opened(content).tobytes()
    assert index == index_of(content, size)
    others = [index[:-1], index + b"\0", index[8:], bytes(len(index)), index_of(encode(picture(1)), size)]
    others += [index[:at] + bytes([index[at] ^ 1]) + index[at + 1 :] for at in range(len(index))]
    for other in others:
        assert choice.decode_indexed(content, "RGB", size, None, other) == (pixels, index)
    view = memoryview(b"\0" + index)[1:]
    assert choice.decode_indexed(content, "RGB", size, None, view)[1] is view


def test_an_index_fits_no_file_with_a_changed_byte():
    content, size = encode(picture(0, 40, 24)), (40, 24)
    index = index_of(content, size)
    for at in range(len(content)):
        changed = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        found = choice.decode_indexed(changed, "RGB", size, None, index)
        assert (found and found[0]) == decoded(changed, size)
        assert not found or found[1] != index


def test_files_without_an_index_are_still_decoded():
    restarts_inside_rows = encode(picture(0), restart_marker_blocks=7)
    damaged_at_the_end = encode(picture(0))[:-4] + END
    huge_predictor = written_by_hand([(1100, [(0, 0)])] * 2 + [(0, [(0, 0)])] * 40)
    for content in (restarts_inside_rows, damaged_at_the_end, huge_predictor):
        image = opened(content)
        assert index_of(content, image.size, len(image.mode)) == b""
        assert part_is_right(content, (0, 0, 8, 50), b"")


@pytest.mark.parametrize("box", [(-1, 0, 2, 2), (0, 0, 91, 2), (0, 119, 2, 2), (5, 5, -1, 2)])
def test_a_part_outside_the_image_is_refused(box):
    with pytest.raises(ValueError, match="leave an image of width 120"):
        baseline.decode(encode(picture(0)), 120, 90, 3, bytearray(120 * 90 * 3), box)


@each_kind
@pytest.mark.parametrize("options", [{}, {"optimize": True, "restart_marker_blocks": 2}])
def test_pillow_decodes_every_sound_file_however_damaged(kind, options):
    rng, size, channels = random.Random(0), (53, 45), 1 if kind == "grey" else 3
    original = encode(picture(0, *size), kind, **options)
    mutants = [mutated(original, rng) for _ in range(500)]
    damaged = [m for m in mutants if baseline.is_sound(m, *size, channels) and not decoded(m, size, channels)]
    for index in (None, b""):
        parts = [part_is_right(content, any_box(rng, *size), index) for content in damaged]
        assert min(parts.count(True), parts.count(False)) > 3


def test_pillow_survives_a_sum_of_dc_differences_that_overflows():
    head = [
        b"\xff\xd8",
        segment(DQT, [0] + [1] * 64),
        segment(SOF, [8, 8, 64, 8, 64, 1, 1, 0x11, 0]),
        segment(DHT, [0, 1, *[0] * 15, 15, 0x10, 0, 0, 0, 0, 0, 0, 0, 1, *[0] * 8, 0]),
        segment(SOS, [1, 1, 0, 0, 63, 0]),
    ]
    content = b"".join(head) + b"\x7f\xfe\0" * 264**2 + END
    assert baseline.is_sound(content, 2112, 2112, 1)
    assert len(opened(content).tobytes()) == 2112**2


def test_a_truncated_file_is_not_sound():
    content = encode(picture(0), restart_marker_blocks=20)
    assert [n for n in range(len(content) + 1) if baseline.is_sound(content[:n], 120, 90, 3)] == [
        len(content)
    ]


def fenced(size):
    """Whole pages of memory, with an unreadable page on each side."""
    page = mmap.PAGESIZE
    memory = memoryview(mmap.mmap(-1, (size // page + 3) * page))
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + len(memory) - page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    return memory[page:-page]


@each_kind
@pytest.mark.parametrize("width", [5, 31, 33])
def test_whole_and_truncated_files_stay_inside_their_buffers(kind, width):
    content = encode(noise(0, width, 17), kind, restart_marker_blocks=3)
    expected = opened(content).tobytes()
    source, target = fenced(len(content)), fenced(len(expected))
    for size, flush in itertools.product(range(1, len(content) + 1), ("start", "end")):
        file = source[:size] if flush == "start" else source[-size:]
        out = target[: len(expected)] if flush == "start" else target[-len(expected) :]
        file[:] = content[:size]
        assert baseline.decode(file, width, 17, 1 if kind == "grey" else 3, out) == (size == len(content))
        assert size < len(content) or out == expected


def test_threads():
    files = [encode(picture(n, 200 + 9 * n, 150), KINDS[n % 4], optimize=True) for n in range(24)]
    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(accepted, files * 10))


def test_both_decoders_pass_their_check():
    assert choice.agrees_with_pillow(choice.by_potluck)
    assert choice.agrees_with_pillow(choice.by_simplejpeg)


def wrong(content, mode, size, out):
    out[:] = 0
    return True


@pytest.mark.parametrize("broken", ["by_potluck", "by_simplejpeg"])
def test_a_decoder_that_fails_its_check_leaves_the_work_to_the_other(broken, monkeypatch):
    monkeypatch.setattr(choice, broken, wrong)
    content = encode(picture(0))
    assert choice.decode(opened(content), content) == opened(content).tobytes()


def test_a_declined_file_goes_to_simplejpeg():
    content = encode(picture(0))[:-2] + b"\xff" + END
    assert not accepted(content)
    assert choice.decode(opened(content), content) == opened(content).tobytes()

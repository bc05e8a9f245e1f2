"""Datasets that open images as users' datasets do, and files of every kind for them to open."""

import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from tests.support.files import picture
from tests.support.parity import assert_same, describe


class Files(torch.utils.data.Dataset):
    """Each sample is what `use` makes of a path, as text, so that a worker can send all of it."""

    def __init__(self, paths, use):
        self.paths, self.use = list(paths), use

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return repr(describe(self.use(self.paths[index])))


def same_on_files(paths, use, workers=0, batch_size=4, **how):
    """Assert that both loaders give the same for these files, and return Potluck's statistics."""

    def build(loader_class):
        return loader_class(Files(paths, use), batch_size=batch_size, num_workers=workers)

    return assert_same(build, **how).stats()


def rgb(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def through(chain, paths):
    return Files(paths, lambda path: chain(rgb(path)))


def outcome(action, *arguments):
    """Call the action, and return a description of its result or exception, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # These come whenever garbage is collected.
        # NumPy 2.5 says this of tifffile's own code, which does not run for a result from the pool.
        warnings.filterwarnings("ignore", "Setting the shape", DeprecationWarning, "tifffile")
        try:
            result = describe(action(*arguments))
        except Exception as error:
            result = ("raised", type(error), str(error))
    return result, [(warning.category, str(warning.message)) for warning in caught]


def everything(image):
    """All that a dataset can ask of an opened image."""
    before = describe([image.mode, image.size, image.info])
    copy = image.copy()
    state = (image.fp is None, image.tile, bool(image.readonly), image.decoderconfig, sorted(vars(image)))
    extras = (dict(image.getexif()), getattr(image, "text", None), getattr(image, "private_chunks", None))
    converted = outcome(image.convert, "RGB" if image.mode != "RGB" else "RGBA")
    return before, copy, state, extras, converted, np.asarray(image), image


def left_alone(stats, words):
    return sum(count for reason, count in stats.left_alone.items() if words in reason)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def encode(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_trailer(png, *chunks):
    """Insert chunks between a PNG's pixels and its end."""
    return png[:-12] + b"".join(chunks) + png[-12:]


def padded(content):
    """The same image in a file that is long enough to be worth a note in the pool."""
    if len(content) > 8192:
        return content
    filler = bytes(8192)
    is_png = content.startswith(b"\x89PNG")
    return content[:33] + png_chunk(b"pADd", filler) + content[33:] if is_png else content + filler


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def _raw_png(pixels, depth, colour_type, interlaced):
    """Encode a PNG by hand, since Pillow writes neither interlaced files nor 16-bit colour."""
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    passes = [pixels[y::down, x::across] for y, x, down, across in adam7] if interlaced else [pixels]
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for part in passes for row in part))
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], depth, colour_type, 0, 0, interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", data[:100]), (b"IDAT", data[100:]), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def write_files(root, contents):
    for name, content in contents.items():
        Path(root, name).write_bytes(content)
    return [Path(root, name) for name in contents]


def write_odd_images(root):
    """One distinct JPEG or PNG of each kind."""
    colour = picture(1, 61, 43)
    grey, palette = colour.convert("L"), colour.quantize(40)
    deep = np.random.default_rng(0).integers(1 << 16, size=(43, 61, 3), dtype=np.uint16)
    trailer = [(b"tEXt", b"note\0late"), (b"eXIf", orientation(6).tobytes()[6:]), (b"prVt", b"private")]
    contents = {
        "colour.jpg": encode(colour, "JPEG", dpi=(72, 96), comment="a comment"),
        "grey.jpg": encode(grey, "JPEG"),
        "cmyk.jpg": encode(colour.convert("CMYK"), "JPEG"),
        "progressive.jpg": encode(colour, "JPEG", progressive=True),
        "untransformed.jpg": encode(colour, "JPEG", keep_rgb=True),
        "pixel.jpg": encode(colour.resize((1, 1)), "JPEG"),
        **{f"turned{n}.jpg": encode(colour, "JPEG", exif=orientation(n)) for n in (3, 5, 6, 8)},
        "really-png.JPEG": encode(colour, "PNG"),
        "grey.png": encode(grey, "PNG"),
        "grey-keyed.png": encode(grey, "PNG", transparency=90),
        "colour-keyed.png": encode(colour, "PNG", transparency=colour.getpixel((0, 0))),
        "bilevel.png": encode(colour.convert("1"), "PNG"),
        "grey-alpha.png": encode(Image.merge("LA", colour.split()[:2]), "PNG"),
        "alpha.png": encode(Image.merge("RGBA", (*colour.split(), grey)), "PNG"),
        "palette.png": encode(palette, "PNG"),
        "palette-2-bit.png": encode(colour.quantize(4), "PNG", bits=2),
        "palette-keyed.png": encode(palette, "PNG", transparency=3),
        "palette-alpha.png": encode(palette, "PNG", transparency=bytes(range(0, 240, 6))),
        "grey-16.png": encode(Image.fromarray(deep[..., 0].copy()), "PNG"),
        "colour-16.png": _raw_png(deep, 16, 2, interlaced=False),
        "interlaced.png": _raw_png(np.asarray(colour), 8, 2, interlaced=True),
        "trailer.png": with_trailer(encode(colour, "PNG"), *(png_chunk(*chunk) for chunk in trailer)),
    }
    return write_files(root, contents)


class Annotated(torch.utils.data.Dataset):
    """Photos with palette masks and any number of boxes, as detection and segmentation datasets give them."""

    def __init__(self, root, transforms, wrap):
        self.photos, self.transforms, self.wrap = sorted(Path(root).glob("*.jpg")), transforms, wrap

    @staticmethod
    def write(root, count):
        for number in range(count):
            photo = picture(number, 80 + 3 * number, 70 - number)
            photo.save(Path(root, f"{number}.jpg"))
            photo.quantize(5).save(Path(root, f"{number}.png"))

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        image = Image.open(self.photos[index]).convert("RGB")
        mask = Image.open(self.photos[index].with_suffix(".png"))
        if not self.wrap:
            return self.transforms(image, mask)
        corners = torch.arange(index % 4).reshape(-1, 1) * 5.0 + torch.tensor([2, 3, 40, 30])
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        target = {"boxes": boxes, "labels": torch.arange(len(boxes)), "mask": tv_tensors.Mask(mask)}
        return self.transforms(image, target)

"""The formats whose decodes are shared, and leaving an image as Pillow's own `load` would."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import PIL
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from potluck.context.originals import PatchDetector
from potluck.decode import png
from potluck.decode.jpeg import choice

_BITS = {"1": 1, "L": 8, "P": 8, "LA": 16, "I;16": 16, "RGB": 24, "YCbCr": 24, "RGBA": 32, "CMYK": 32}
_OLDEST_PILLOW = 11  # The first release in which an image's storage is a property.
_LOADING = ("load", "load_prepare", "load_read", "load_end")


@dataclass(frozen=True)
class Format:
    """How one of Pillow's file formats is decoded and pooled."""

    codec: str
    library: str  # With its version.
    seconds_per_byte: float  # Roughly, of the decoded image. Bounds the wait for another worker's decode.
    methods: PatchDetector
    decode: Callable[[Any, bytes], memoryview | None] = lambda image, content: None
    may_pool: Callable[[bytes], bool] = lambda content: True
    read_trailer: Callable[[Any], None] | None = None
    summarise: Callable[[bytes], bytes] = lambda content: b""  # What `read_trailer` needs of the file.
    expand: Callable[[bytes], bytes] = lambda summary: b""  # Makes an equivalent file of a summary.


def _library(*names: str) -> str:
    versions = [str(getattr(vars(Image)["core"], name, None)) for name in names]
    build = os.path.getsize(vars(Image)["core"].__file__)  # Equal wheels in two environments still share.
    return " ".join(["Pillow", PIL.__version__, str(build), *versions])


FORMATS: dict[type, Format] = {
    JpegImagePlugin.JpegImageFile: Format(
        "jpeg",
        _library("jpeglib_version", "libjpeg_turbo_version", "HAVE_MOZJPEG"),
        3e-9,
        PatchDetector(JpegImagePlugin.JpegImageFile, _LOADING),
        decode=choice.decode,
    ),
    PngImagePlugin.PngImageFile: Format(
        "zip",
        _library("zlib_version", "zlib_ng_version"),
        1e-8,
        PatchDetector(PngImagePlugin.PngImageFile, _LOADING),
        may_pool=png.is_whole,
        read_trailer=png.read_trailer,
        summarise=png.summarise,
        expand=png.expand,
    ),
}


def format_of(image: Any) -> Format | str:
    """Return the image's format, or the reason why Pillow must load it."""
    form = FORMATS.get(type(image))
    if form is None or getattr(image, "n_frames", 1) != 1 or image.custom_mimetype:
        return "only still JPEG, PNG and WebP images are shared"
    standard = (
        len(image.tile) == 1
        and image.tile[0][0] == form.codec
        and form.codec not in Image.DECODERS
        and image.mode in _BITS
        and form.methods.intact()
        and vars(image).keys().isdisjoint((*_LOADING, "tile_prefix"))
    )
    return form if standard else "the decoder has been patched or redirected"


def open_jpeg(content: bytes) -> Any:
    """Open these bytes without loading them. Return None unless they are a JPEG that may be shared."""
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    except Exception:  # Whoever opens the file for the dataset gets the same error, and raises it.
        return None
    return None if isinstance(format_of(image), str) else image


def packed_size(image: Any) -> int:
    return int((image.width * _BITS[image.mode] + 7) // 8 * image.height)


def decode_settings(image: Any, form: Format) -> str:
    """Describe all that decides the pixels but the file's bytes. `draft` shows in the tile and the config."""
    settings = (image.decoderconfig, image.decodermaxblock, bool(ImageFile.LOAD_TRUNCATED_IMAGES))
    interlaced = bool(image.info.get("interlace"))
    return repr((form.library, image.mode, image.size, tuple(image.tile[0]), settings, interlaced))


def note_purpose(form: Format) -> str:
    """Describe all but the file itself that decides how Pillow would open and decode it."""
    return f"{form.library} {bool(ImageFile.LOAD_TRUNCATED_IMAGES)} {ImageFile.MAXBLOCK}"


def finish_loading(image: Any, form: Format, content: bytes) -> None:
    """Put an image that has been given its pixels in the state in which Pillow's `load` leaves it."""
    image.map = None
    if form.read_trailer:
        with reading(image, content):
            form.read_trailer(image)
    image.tile, image.readonly = [], 0
    _finish_with_file(image, image.fp)


def _finish_with_file(image: Any, file: Any) -> None:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None


@contextlib.contextmanager
def reading(image: Any, content: bytes) -> Iterator[None]:
    """Have Pillow read the bytes that were hashed, since the file may have changed since."""
    file, copy = image.fp, io.BytesIO(content)
    readers = [image, *filter(None, [getattr(image, "png", None)])]
    for reader in readers:
        reader.fp = copy
    try:
        yield
    finally:
        if not copy.closed:
            file.seek(copy.tell() - len(content), io.SEEK_END)  # From the end, where an expanded file agrees.
        for reader in readers:
            if reader.fp is copy:
                reader.fp = file
        if image.fp is None:
            _finish_with_file(image, file)


def pillow_too_old() -> str | None:
    """Return why Potluck can't work with the installed Pillow, or None if it can."""
    if int(PIL.__version__.partition(".")[0]) < _OLDEST_PILLOW:
        return f"it needs Pillow {_OLDEST_PILLOW} or newer, and this is {PIL.__version__}"
    return None

"""Loading one Pillow image through the pool, leaving the object as Pillow's own `load` would."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import PIL
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from potluck.seams import jpeg, png
from potluck.seams.deferred import Decoded
from potluck.seams.fetch import Fetch
from potluck.steps.originals import Watch
from potluck.steps.store import Held, content_key

_BITS = {
    "1": 1,
    "L": 8,
    "P": 8,
    "LA": 16,
    "I;16": 16,
    "RGB": 24,
    "YCbCr": 24,
    "RGBA": 32,
    "CMYK": 32,
    "I": 32,
}
_METADATA_ALLOWANCE = 4 << 20  # A file that is far longer than its pixels is not read whole to be hashed.
_LOADING = ("load", "load_prepare", "load_read", "load_end")


@dataclass(frozen=True)
class Format:
    codec: str
    library: str  # With its version.
    seconds_per_byte: float  # Roughly, of the decoded image. Bounds the wait for another worker's decode.
    methods: Watch
    decode: Callable[[Any, bytes], memoryview | None] = lambda image, content: None
    may_pool: Callable[[bytes], bool] = lambda content: True
    read_trailer: Callable[[Any], None] | None = None


def _library(*names: str) -> str:
    versions = [str(getattr(vars(Image)["core"], name, None)) for name in names]
    return " ".join(["Pillow", PIL.__version__, *versions])


FORMATS: dict[type, Format] = {
    JpegImagePlugin.JpegImageFile: Format(
        "jpeg",
        _library("jpeglib_version", "libjpeg_turbo_version", "HAVE_MOZJPEG"),
        3e-9,
        Watch(JpegImagePlugin.JpegImageFile, _LOADING),
        decode=jpeg.decode,
    ),
    PngImagePlugin.PngImageFile: Format(
        "zip",
        _library("zlib_version", "zlib_ng_version"),
        1e-8,
        Watch(PngImagePlugin.PngImageFile, _LOADING),
        may_pool=png.is_whole,
        read_trailer=png.read_trailer,
    ),
}


def load(image: Any, fetch: Fetch, pillow_load: Callable[[Any], object]) -> str | None:
    """Load an image that has not been loaded; or say why not, and leave that to Pillow."""
    form = FORMATS.get(type(image))
    if form is None or getattr(image, "n_frames", 1) != 1 or image.custom_mimetype:
        return "only still JPEG and PNG images are shared"
    if not _is_standard(image, form):
        return "the decoder has been patched or redirected"
    size = (image.width * _BITS[image.mode] + 7) // 8 * image.height
    if (content := _read(image.fp, 2 * size + _METADATA_ALLOWANCE)) is None:
        return "the file is unreadable, or mostly not an image"
    fetch.tidy()
    store = fetch.store
    if store is None:
        _decode(image, form, content, fetch, pillow_load)
        return None
    key = content_key(content, _recipe(image, form))
    if held := store.find_or_claim(key, size, size * form.seconds_per_byte):
        fetch.tally.reused += 1
        _adopt(image, form, content, fetch, held.data, held)
        return None
    try:
        pixels = _decode(image, form, content, fetch, pillow_load)
        if store.would_take(key, size) and form.may_pool(content):
            store.publish(key, memoryview(image.tobytes()) if pixels is None else pixels)
    finally:
        store.unclaim(key)
    return None


def _is_standard(image: Any, form: Format) -> bool:
    return (
        len(image.tile) == 1
        and image.tile[0][0] == form.codec
        and form.codec not in Image.DECODERS
        and image.mode in _BITS
        and form.methods.intact()
        and vars(image).keys().isdisjoint((*_LOADING, "tile_prefix"))
    )


def _recipe(image: Any, form: Format) -> str:
    """All besides the file's bytes that decides the pixels. `draft` shows in the tile and the config."""
    settings = (image.decoderconfig, image.decodermaxblock, bool(ImageFile.LOAD_TRUNCATED_IMAGES))
    interlaced = bool(image.info.get("interlace"))
    return repr((form.library, image.mode, image.size, tuple(image.tile[0]), settings, interlaced))


def _read(file: Any, most: int) -> bytes | None:
    try:
        length = file.seek(0, io.SEEK_END) or file.tell()  # Some files, such as `mmap`, return nothing.
        if length > most:
            return None
        file.seek(0)
        content = file.read()
    except Exception:  # Any kind of file can fail in any way. Pillow will meet the same fault and raise it.
        return None
    return content if type(content) is bytes and len(content) == length else None


def _decode(
    image: Any, form: Format, content: bytes, fetch: Fetch, pillow_load: Callable[[Any], object]
) -> memoryview | None:
    """Returns the packed pixels, unless Pillow decoded them into the image."""
    if (pixels := form.decode(image, content)) is not None:
        _adopt(image, form, content, fetch, pixels, None)
    else:
        with _reading(image, content):
            pillow_load(image)
    fetch.tally.decoded += 1
    return pixels


def _adopt(
    image: Any, form: Format, content: bytes, fetch: Fetch, pixels: memoryview, held: Held | None
) -> None:
    decoded = Decoded(image.mode, image.size, pixels, held)
    fetch.keep(decoded)
    decoded.give_to(image)
    image.map = None
    if form.read_trailer:
        with _reading(image, content):
            form.read_trailer(image)
    image.tile, image.readonly = [], 0
    _finish_with_file(image, image.fp)


def _finish_with_file(image: Any, file: Any) -> None:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        file.close()
    image.fp = None


@contextlib.contextmanager
def _reading(image: Any, content: bytes) -> Iterator[None]:
    """Have Pillow read the bytes that were hashed, since the file may have changed since."""
    file, copy = image.fp, io.BytesIO(content)
    readers = [image, *filter(None, [getattr(image, "png", None)])]
    for reader in readers:
        reader.fp = copy
    try:
        yield
    finally:
        if not copy.closed:
            file.seek(copy.tell())
        for reader in readers:
            if reader.fp is copy:
                reader.fp = file
        if image.fp is None:
            _finish_with_file(image, file)

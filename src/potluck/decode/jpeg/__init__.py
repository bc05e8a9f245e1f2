"""A decoder of ordinary baseline JPEG files that gives libjpeg-turbo's pixels in about half the time.

This file wraps the C extension, and knows only bytes and sizes. `choice.py` decides when it is used.
"""

from potluck.transforms.kernels import Box, Buffer

try:
    import potluck.decode.jpeg._native as _native
except ImportError as error:
    _import_error: str | None = str(error)
else:
    _import_error = None


def unavailable() -> str | None:
    """Return why the decoder declines every file, or None if it can run."""
    if _import_error is not None:
        return (
            f"Potluck's JPEG decoder did not load ({_import_error}). It was probably installed without a "
            "compiler; install one and Python's headers, then reinstall Potluck."
        )
    return None if _native.supported() else "Potluck's JPEG decoder needs an x86-64 CPU with AVX2 and BMI2."


def read_header(content: bytes) -> tuple[int, int, int, bytes] | None:
    """Return a file's width, height, channels and APP1 (EXIF) segments, or None if `decode` declines it."""
    return None if _import_error else _native.read_header(content)


def decode(
    content: Buffer,
    width: int,
    height: int,
    channels: int,
    out: Buffer,
    box: Box | None = None,
    layout: str | None = None,
) -> bool:
    """Write the file's packed RGB or grey pixels to `out`; or decline, leaving anything there.

    If Pillow opens an accepted file, it decodes it without error to the same pixels. (Metadata such as EXIF
    is skipped here, not judged.) Accepted files have one sequential 8-bit Huffman scan, are grey or YCbCr at
    4:4:4, 4:2:2 or 4:2:0, show no damage, and have the given size.

    A `layout` of "L", "RGB" or "BGR" converts the pixels as libjpeg does: a colour file's "L" is its luma.

    With a `box`, only that part of `out` is written. Damage that comes after it in the file goes unseen, so
    only `is_sound` tells that Pillow would not raise.

    Releases the GIL, and `content` must not change meanwhile. `out` is contiguous, writable and of exactly
    the image's size, or this raises.
    """
    part = _corners(box, width, height)
    return (
        not _import_error and _native.decode(content, width, height, channels, out, part, layout) is not None
    )


def decode_indexed(
    content: Buffer, width: int, height: int, channels: int, out: Buffer, box: Box | None, index: Buffer
) -> "Buffer | None":
    """Decode as `decode` does, and return the index of the file's scan; or None if the file is declined.

    An index that was made from the same bytes lets the decoder jump to the box and read several parts of the
    scan at once. It is returned itself. Any other bytes are ignored, and the whole scan is read to make a new
    index. That is empty if the scan is damaged, has restart markers inside its rows, or exceeds 32 MiB.

    Only a sound file has an index.
    """
    part = _corners(box, width, height)
    return None if _import_error else _native.decode(content, width, height, channels, out, part, None, index)


def _corners(box: Box | None, width: int, height: int) -> tuple[int, int, int, int]:
    top, left, down, across = box or (0, 0, height, width)
    return top, left, top + down, left + across


def is_sound(content: Buffer, width: int, height: int, channels: int) -> bool:
    """Whether Pillow, if it opens the file, decodes it without error. It takes about 1% of a decode's time.

    The file's headers, tables and markers are those that `decode` accepts. Its scan may still be damaged.
    """
    return _import_error is None and _native.is_sound(content, width, height, channels)

"""Moving pixels between Pillow's storage and the packed rows of bytes that kernels and the pool use."""

from typing import Any

from PIL import Image

Storage = Any  # What Pillow keeps in `image.im`, an `ImagingCore`.
Pixels = memoryview | Storage

# The modes in which operations are recorded, with their bytes for each pixel; and those that have kernels.
CHANNELS = {"L": 1, "P": 1, "LA": 2, "La": 2, "RGB": 3, "HSV": 3, "YCbCr": 3, "RGBA": 4, "RGBa": 4, "CMYK": 4}
PLAIN_MODES = ("L", "RGB")

core = vars(Image)["core"]
pillow_new, pillow_fill, pillow_blend = core.new, core.fill, core.blend  # As they are before the patches.
STORAGE = type(pillow_new("L", (1, 1)))

_MOST_AT_ONCE = 1 << 28  # Pixels. Pillow's encoder counts bytes in 32 bits.


def packed(pixels: Pixels) -> memoryview:
    """Return packed pixels as they are, or a read-only packed copy of Pillow's storage."""
    if type(pixels) is memoryview:
        return pixels
    mode, (width, height) = pixels.mode, pixels.size
    if mode not in CHANNELS or width * height > _MOST_AT_ONCE:
        return memoryview(Image.Image()._new(pixels).tobytes())
    encoder = core.raw_encoder(mode, mode)  # In one piece, this takes a third of the time of `tobytes`.
    encoder.setimage(pixels, (0, 0, width, height))
    return memoryview(encoder.encode(width * height * CHANNELS[mode])[2])


def unpacked(pixels: Pixels, mode: str, size: tuple[int, int], palette: Storage | None = None) -> Storage:
    """Return Pillow's storage as it is, or new storage with packed pixels and the palette of another's."""
    if type(pixels) is not memoryview:
        return pixels
    storage = pillow_new(mode, size) if palette is None else palette.crop((0, 0, *size))
    decoder = core.raw_decoder(mode, mode)
    decoder.setimage(storage, (0, 0, *size))
    decoder.decode(pixels)
    return storage


def filled(mode: str, size: tuple[int, int], colour: bytes) -> Storage:
    """Return new storage in which every pixel has these bytes."""
    return pillow_fill(mode, size, unpacked(memoryview(colour), mode, (1, 1)).getpixel((0, 0)))

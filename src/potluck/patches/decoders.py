"""The table of the decoders that return a whole array at once, which are all but Pillow's JPEG and PNG.

Each file is given its library's module once the job has imported that, and imports no library itself.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from potluck.patches import opencv, soundfile, tifffile, torchcodec, torchvision_io, webp


class PatchedDecoder(NamedTuple):
    """One library's row: how its decoder is patched, and how the tests call it."""

    module: str  # The patch goes in when this has been imported.
    install: Callable[[ModuleType], bool]  # Declines while another patch is in its place.
    suffixes: tuple[str, ...]  # Of the files whose decodes are shared.
    examples: dict[str, Callable[[Any, str], Any]]  # Calls on the module and a path, for the parity tests.


_IMAGES = ("jpg", "png", "webp")

DECODERS = (
    PatchedDecoder("cv2", opencv.install, _IMAGES, opencv.EXAMPLES),
    PatchedDecoder("torchvision.io.image", torchvision_io.install, _IMAGES, torchvision_io.EXAMPLES),
    PatchedDecoder("torchcodec.decoders._image_decoders", torchcodec.install, _IMAGES, torchcodec.EXAMPLES),
    PatchedDecoder("soundfile", soundfile.install, ("flac", "ogg", "mp3"), soundfile.EXAMPLES),
    PatchedDecoder("tifffile.tifffile", tifffile.install, ("tif",), tifffile.EXAMPLES),
    PatchedDecoder("PIL.Image", webp.install, ("webp",), webp.EXAMPLES),
)

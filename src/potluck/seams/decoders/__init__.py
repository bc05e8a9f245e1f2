"""The decoders that return a whole array at once, and so need none of Pillow's deferring.

Each file is given its library's module once the job has imported that, and imports no library itself.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from potluck.seams.decoders import codec, opencv, sound, vision, webp


class Row(NamedTuple):
    module: str  # The patch goes in when this has been imported.
    install: Callable[[ModuleType], bool]  # Declines while another patch is in its place.
    suffixes: tuple[str, ...]  # Of the files whose decodes are shared.
    examples: dict[str, Callable[[Any, str], Any]]  # Calls on the module and a path, for the parity tests.


_IMAGES = ("jpg", "png", "webp")

DECODERS = (
    Row("cv2", opencv.install, _IMAGES, opencv.EXAMPLES),
    Row("torchvision.io.image", vision.install, _IMAGES, vision.EXAMPLES),
    Row("torchcodec.decoders._image_decoders", codec.install, _IMAGES, codec.EXAMPLES),
    Row("soundfile", sound.install, ("flac", "ogg", "mp3"), sound.EXAMPLES),
    Row("PIL.Image", webp.install, ("webp",), webp.EXAMPLES),
)

"""The patch of Pillow's decoder of still WebP images, which asks libwebp for one frame on loading.

Only that frame is pooled, so all that Pillow does with it, and the image that results, is Pillow's own.
"""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import PIL

from potluck.cache import arrays
from potluck.context.fetch import Fetch, active_fetch
from potluck.decode import media
from potluck.decode.arrays import Decoder, DecoderCall, build_of
from potluck.patches import stand_ins

try:  # Now, because Pillow imports it only in the middle of a fetch.
    from PIL import _webp
except ImportError:
    _webp = None  # type: ignore[assignment]


def _load(module: Any, path: str) -> Any:
    with module.open(path) as image:
        image.load()
        return image


EXAMPLES: dict[str, Callable[[Any, str], Any]] = {"load": _load}


def install(_: object) -> bool:
    if _webp is None:
        return True
    if type(vars(_webp).get("WebPAnimDecoder")) is not BuiltinFunctionType:
        return False
    build = build_of(_webp, PIL.__version__, vars(_webp).get("webpdecoder_version"))
    decoder = Decoder("decoding WEBP", build, media.image_refusal, media.is_whole_image, _pack, _unpack)

    def create(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frames = original(*args, **kwargs)
        count = frames.get_info()[-2]  # From the end, since Pillow 11.0 gives the size as two items.
        still = len(args) == 1 and type(args[0]) is bytes and count == 1
        return Still(decoder, frames, args[0], original) if still else frames

    stand_ins.replace(_webp, "WebPAnimDecoder", create)
    return True


class Still:
    """The replacement for libwebp's decoder of a file with one frame."""

    def __init__(self, decoder: Decoder, frames: Any, content: bytes, create: Any) -> None:
        self._decoder, self._frames, self._create = decoder, frames, create
        self._content: bytes | None = content
        self.get_info, self.get_chunk, self.reset = frames.get_info, frames.get_chunk, frames.reset

    def get_next(self) -> Any:
        """Return the frame. Pillow asks again only after a failure, which libwebp's decoder has then seen."""
        content, self._content, fetch = self._content, None, active_fetch()
        if content is None or fetch is None or not self._decoder.should_inspect(fetch):
            return self._frames.get_next()
        call = DecoderCall(
            fetch, self._decoder, (), self._frames.get_next, lambda data: self._create(data).get_next()
        )
        return call.of_buffer(content)


def _pack(frame: tuple[bytes, int]) -> arrays.Parts:
    return arrays.join(frame[1], memoryview(frame[0]))


def _unpack(data: memoryview) -> tuple[bytes, int]:
    timestamp, pixels = arrays.split(data)
    return bytes(pixels), timestamp

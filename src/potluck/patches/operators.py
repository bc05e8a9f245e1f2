"""The handler for decoders that are torch operators, from a tensor of bytes to a tensor of pixels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from potluck.cache import arrays
from potluck.context.fetch import Fetch
from potluck.context.plain_tensors import is_unobserved
from potluck.decode import media
from potluck.decode.arrays import UNUSUAL, Decoder, DecoderCall

_MODES, _UNCHANGED, _GREYS, _ALPHAS = range(5), 0, (1, 2), (2, 4)  # As both libraries number them.
_PALETTE = b"\3"  # A PNG's colour type, which follows its bit depth.


class Operator:
    """The handler of one decoding operator. `quick` is as in `DecoderCall`, after the operator and flags."""

    def __init__(self, name: str, build: str, quick: Callable[..., Any] = lambda *_: None) -> None:
        self._quick = quick
        layout = (media.is_whole_image, arrays.pack_tensor, arrays.unpack_tensor)
        self.decoder = Decoder(name, build, media.image_refusal, *layout)
        self._by_mode = {mode: Decoder(name, build, partial(_refusal, mode), *layout) for mode in _MODES}

    def __call__(self, fetch: Fetch, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.decoder.should_inspect(fetch):
            return operator(*args, **kwargs)
        usual = args and not kwargs and is_unobserved() and _is_bytes(args[0])
        if usual and (call := self.call(fetch, operator, args[1:], lambda: operator(*args))):
            return call.of_buffer(arrays.bytes_of(args[0]))
        self.decoder.leave(fetch, UNUSUAL)
        return operator(*args, **kwargs)

    def call(self, fetch: Fetch, operator: Any, flags: tuple[Any, ...], own: Any) -> DecoderCall | None:
        """Describe a call, or return None unless its flags are plain numbers. The first flag is the mode."""
        if not flags or not all(type(flag) in (int, bool) for flag in flags):
            return None

        def decode(content: bytes) -> Any:
            return operator(torch.frombuffer(bytearray(content), dtype=torch.uint8), *flags)

        decoder = self._by_mode.get(flags[0], self.decoder)
        return DecoderCall(fetch, decoder, flags, own, decode, partial(self._quick, operator, flags))


def _refusal(mode: int, head: bytes, size: int) -> str | None:
    if mode in _GREYS and media.is_webp(head):
        return "the library warns that WebP has no grey"
    palette = head[1:4] == b"PNG" and head[25:26] == _PALETTE
    if palette and (mode in _ALPHAS or (mode == _UNCHANGED and head[24] < 8)):
        return "in this mode, part of a palette image may be left uninitialised"
    return media.image_refusal(head, size)


def _is_bytes(data: Any) -> bool:
    plain = type(data) is torch.Tensor and data.is_cpu and data.layout is torch.strided and not data.is_nested
    return plain and data.dtype is torch.uint8 and data.dim() == 1 and len(data) > 0 and data.is_contiguous()

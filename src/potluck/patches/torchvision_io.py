"""The patches of `torchvision.io`'s decoders.

The operators under them are patched, and not the functions. So every reference to a function shares, and
their checks, warnings and pickles stay torchvision's own.
"""

import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from potluck.ahead.opens import from_memory
from potluck.context.fetch import Fetch
from potluck.context.file_names import path_of
from potluck.context.originals import is_original
from potluck.context.plain_tensors import is_unobserved
from potluck.decode import tensor_jpeg
from potluck.decode.arrays import build_of
from potluck.patches.operators import Operator
from potluck.patches.stand_ins import Handler, StandIn

EXAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "decode_image": lambda io, path: io.decode_image(path),
    "decode_image turned": lambda io, path: io.decode_image(io.read_file(path), "RGB", True),
    "read_image": lambda io, path: io.read_image(Path(path), io.ImageReadMode.RGB),
    "by format": lambda io, path: {"png": io.decode_png, "webp": io.decode_webp}.get(
        path.rpartition(".")[2], io.decode_jpeg
    )(io.read_file(path)),
}

_BY_FORMAT = ("decode_jpeg", "decode_png", "decode_webp")
_UNREAD = "_potluck_path"
_READER_DEPTH = 4  # The frames up to torchvision's `read_file`: the handler, its stand-in, the operator.
_DIRECT_CALLS = {("read_file", "decode_image"), ("read_file", "read_image")}


def install(module: Any) -> bool:
    names = ("read_file", "decode_image", *_BY_FORMAT)
    packets = {name: getattr(torch.ops.image, name, None) for name in names}
    if not all(type(packet) is torch._ops.OpOverloadPacket for packet in packets.values()):
        return False
    build = build_of(module, sys.modules["torchvision"].__version__, torch.__version__)
    handlers = _Handlers(module, Operator("torchvision.io.decode_image", build, tensor_jpeg.decode))
    for name in _BY_FORMAT:
        _patch(packets[name], Operator(f"torchvision.io.{name}", build, tensor_jpeg.decode))
    _patch(packets["decode_image"], handlers.decode_image)
    _patch(packets["read_file"], handlers.read_file)
    return True


def _patch(packet: Any, handler: Handler) -> None:
    stand_in = StandIn(packet._op, handler, packet._op.__module__, packet.__name__)
    # TorchScript knows an operator by its `_op`.
    torch.jit._builtins._register_builtin(stand_in, packet._qualified_op_name)
    packet._op = stand_in


class _Handlers:
    """Reads a file only if the pool lacks its pixels: `read_file` returns an empty tensor with the path."""

    def __init__(self, module: Any, operator: Operator) -> None:
        self._module, self._operator = module, operator
        self._read, self._packet = torch.ops.image.read_file._op, torch.ops.image.decode_image

    def read_file(self, fetch: Fetch, read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fetch.report_open(given := args[0] if args else next(iter(kwargs.values()), None))
        path = path_of(given) if len(args) == 1 and not kwargs else None
        # While files are being left to the library, they are read as usual and judged by their bytes.
        is_sharing = fetch.store is not None and self._operator.decoder.name not in fetch.history.backoffs
        if not (path and is_sharing and self._goes_to_decoder() and _is_readable(path)):
            return from_memory(read, path)(*args, **kwargs)
        unread = torch.empty(0, dtype=torch.uint8)
        vars(unread)[_UNREAD] = path
        return unread

    def decode_image(self, fetch: Fetch, decode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or type(args[0]) is not torch.Tensor or (path := vars(args[0]).get(_UNREAD)) is None:
            return self._operator(fetch, decode, args, kwargs)

        def own() -> Any:
            return decode(from_memory(self._read, path)(path), *args[1:], **kwargs)

        should_inspect = not kwargs and self._operator.decoder.should_inspect(fetch)
        call = self._operator.call(fetch, decode, args[1:], own) if should_inspect else None
        return call.of_path(path) if call else own()

    def _goes_to_decoder(self) -> bool:
        """Whether only torchvision's own code lies between this read and the patched operator."""
        frame: Any = sys._getframe()
        for _ in range(_READER_DEPTH):
            if (frame := frame.f_back) is None:
                return False
        module, caller = self._module, frame.f_back
        return (
            caller is not None
            and frame.f_globals is caller.f_globals is vars(module)
            and (frame.f_code.co_name, caller.f_code.co_name) in _DIRECT_CALLS
            and is_original(module.decode_image, {module.__name__})
            and torch.ops.image.decode_image is self._packet
            and type(self._packet._op) is StandIn
            and is_unobserved()
        )


def _is_readable(path: str) -> bool:
    """Return whether the read would succeed. If not, it must raise now, before the mode is checked."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size > 0 and os.access(path, os.R_OK)

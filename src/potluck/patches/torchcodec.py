"""TorchCodec's JPEG, PNG and WebP decoders, patched at the private names by which it calls its operators."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from potluck.context.fetch import Fetch
from potluck.context.file_names import path_of
from potluck.decode.arrays import build_of
from potluck.patches import stand_ins
from potluck.patches.operators import Operator

EXAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "decode_image": lambda codec, path: codec.decode_image(path),
    "decode_image unchanged": lambda codec, path: codec.decode_image(
        Path(path).read_bytes(), mode="UNCHANGED", output_dtype="auto"
    ),
}

_OPERATORS = ("decode_jpeg", "decode_png", "decode_webp")


def install(module: Any) -> bool:
    if not all(type(vars(module).get(f"_{name}")) is torch._ops.OpOverload for name in _OPERATORS):
        return False
    build = build_of(module, sys.modules["torchcodec"].__version__, torch.__version__)
    for name in _OPERATORS:
        stand_ins.replace(module, f"_{name}", Operator(f"torchcodec.{name}", build))
    if "_source_to_tensor" in vars(module):
        stand_ins.replace(module, "_source_to_tensor", _read)
    return True


def _read(fetch: Fetch, read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and (path := path_of(args[0])):
        fetch.last_file = path
    return read(*args, **kwargs)

"""Arrays, tensors and images as parts of a key."""

from typing import Any

import numpy as np
import torch
import xxhash

from potluck.cache.values import Unshareable
from potluck.machine.linux import bytes_at


def array_token(array: Any) -> tuple[object, ...]:
    dtype = array.dtype
    if dtype.hasobject or dtype.metadata or dtype.kind not in "biufcmMSUV":
        raise Unshareable(f"it reaches NumPy data of type {dtype}")
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data if array.nbytes else b""
    layout, digest = (array.shape, array.strides, array.flags.writeable), xxhash.xxh3_128_digest(content)
    return "array", dtype.str, dtype.char, dtype.names and repr(dtype), layout, digest


def tensor_token(tensor: Any) -> tuple[object, ...]:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unshareable("it reaches a tensor that is not a dense one on the CPU")
    flags = (tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.is_inference())
    plain = tensor.is_contiguous() and not (flags[1] or flags[2])
    dense = tensor if plain else tensor.detach().resolve_conj().resolve_neg().contiguous()
    size, address = dense.nbytes, dense.data_ptr()
    if size and not address:
        raise Unshareable("it reaches a tensor that has no memory of its own")
    digest = xxhash.xxh3_128_digest(bytes_at(address, size) if size else b"")
    return "tensor", str(tensor.dtype), tuple(tensor.shape), tensor.stride(), flags, digest


def image_token(image: Any) -> tuple[object, ...]:
    # Loading it here would change what `draft` and `thumbnail` do, and where a damaged file raises.
    if getattr(image, "tile", None) or getattr(image, "fp", None) is not None:
        raise Unshareable("it is given an image that is still tied to its file; convert it or pass the path")
    digest = xxhash.xxh3_128_digest(image.tobytes())
    palette = image.palette and (image.palette.mode, bytes(image.palette.palette))
    inner = image.getpalette(None) if image.mode in ("P", "PA") else None
    levels = bytes(iter(image.im)) if image.mode == "1" else None  # Packing loses levels other than 255.
    return "image", image.mode, tuple(image.size), digest, palette, inner, levels

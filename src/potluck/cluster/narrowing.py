"""Taking a float tensor that came from a table of levels back to its 8-bit pixels, and forward again."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from potluck.machine.linux import bytes_at
from potluck.transforms import kernels, lookup_table

_MOST_TRIED = 4  # Of the latest tables.


def narrowed(tensor: torch.Tensor) -> tuple[NDArray[np.uint8], memoryview, bool] | None:
    """Return arguments from which `widened` restores a dense CPU tensor's every bit and stride, or None."""
    is_image = tensor.ndim == 3 and tensor.shape[0] in (1, 3) and tensor.numel() > 0
    if not is_image or tensor.dtype != torch.float32:
        return None
    channels, height, width = tensor.shape
    is_planar = tensor.stride() == (height * width, width, 1)
    if not is_planar and tensor.stride() != (1, width * channels, channels):
        return None
    for table in lookup_table.latest_lookups(channels, _MOST_TRIED):
        results = np.asarray(table)
        if tensor[0, 0, 0].item() not in results[0]:
            continue
        # Only a guess, for which the steps are taken to be linear.
        low, high = torch.tensor(results[:, 0]), torch.tensor(results[:, -1])
        scale = 255 / (high - low)
        guess = tensor * scale[:, None, None]
        pixels = guess.add_((0.5 - low * scale)[:, None, None]).to(torch.uint8)
        array = (pixels if is_planar else pixels.permute(1, 2, 0)).contiguous().numpy()
        again = widened(array, table, is_planar)
        if np.array_equal(_bits(again), _bits(tensor)) and again.stride() == tensor.stride():
            return array, table, is_planar
    return None


def widened(pixels: NDArray[np.uint8], table: memoryview | bytes, is_planar: bool) -> torch.Tensor:
    """Return the tensor for CHW (`is_planar`) or HWC pixels, and a table of 256 floats for each channel."""
    results = np.frombuffer(table, np.float32).reshape(-1, 256)
    tensor = torch.empty(pixels.shape, dtype=torch.float32, device="cpu")
    out = _bits(tensor).view(np.float32).reshape(pixels.shape)
    if is_planar:
        for channel, plane in enumerate(pixels):
            _look_up(plane[..., None], results[channel : channel + 1], out[channel][..., None])
        return tensor
    _look_up(pixels, results, out)
    height, width, channels = pixels.shape
    return tensor.as_strided_((channels, height, width), (1, width * channels, channels))


def _look_up(pixels: Any, results: Any, out: Any) -> None:
    height, width, channels = pixels.shape
    if kernels.can_resize(height, width, height, width):
        whole, size = (0, 0, height, width), (height, width)
        aligned = np.require(results, requirements="A")
        kernels.render(
            pixels, pixels.shape, whole, size, kernels.BILINEAR, whole, False, False, out, False, aligned
        )
    else:
        out[...] = results[np.arange(channels), pixels]


def _bits(tensor: torch.Tensor) -> NDArray[np.uint32]:
    """Return a view of the tensor's memory. After `numpy()` the tensor could no longer be resized."""
    return np.frombuffer(bytes_at(tensor.data_ptr(), tensor.nbytes), np.uint32)

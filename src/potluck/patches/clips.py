"""The patches of v2's resize and horizontal flip for a clip of RGB bytes, laid out as TorchCodec gives it.

A crop is a view, which the kernel reads in place. torch's own vertical flip is as quick as a copy.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from potluck.context.fetch import suspended
from potluck.context.originals import Bypassed
from potluck.context.plain_tensors import is_plain, is_unobserved, memory_of
from potluck.machine.linux import bytes_at
from potluck.patches.tensors import Function, install_kernels
from potluck.transforms import kernels

_GEOMETRY = "torchvision.transforms.v2.functional._geometry"
_FILTERS = {"bilinear": kernels.BILINEAR, "bicubic": kernels.BICUBIC}
_BYPASSED = Bypassed({(_GEOMETRY, None): ("interpolate",)})
_FEWEST_PIXELS = 48 * 48  # Of a frame. Below that, calling the kernel for each costs more than it saves.


def install(module: ModuleType) -> bool:
    return install_kernels(module, resize_image=_resize, horizontal_flip_image=_flip)


def _resize(own: Function, image: Any, size: Any, interpolation: Any, max_size: Any, antialias: Any) -> Any:
    if not (_is_clip(image) and antialias is True and _BYPASSED.intact()):
        return None
    library, old = sys.modules[_GEOMETRY], tuple(image.shape[2:])
    mode = library._check_interpolation(interpolation).value
    new = tuple(library._compute_resized_output_size(old, size=size, max_size=max_size))
    if mode not in _FILTERS or new == old or not all(type(side) is int and side > 1 for side in new):
        return None
    fits = kernels.can_resize_like_torch(old[0], old[1], new[0], new[1], _FILTERS[mode]) and _agrees(
        own, mode
    )
    return _rendered(image, new, mode).view(-1, 3, *new) if fits else None


def _flip(own: Function, image: Any) -> Any:
    fits = _is_clip(image) and kernels.can_resize(*image.shape[2:] * 2) and _agrees(own, None)
    return _rendered(image, image.shape[2:], None) if fits else None


def _is_clip(clip: Any) -> bool:
    """Whether this is several channels-last frames, or a crop of them, and torch would use one thread too."""
    if type(clip) is not torch.Tensor or clip.ndim != 4 or clip.dtype is not torch.uint8:
        return False
    if not (is_unobserved() and is_plain(clip) and torch.get_num_threads() == 1):
        return False
    (frames, channels, height, width), (frame, channel, row, pixel) = clip.shape, clip.stride()
    if (channels, channel, pixel) != (3, 1, 3) or min(frames, height, width) < 2:
        return False
    if row % 3 or row < 3 * width or frame < height * row or height * width < _FEWEST_PIXELS:
        return False
    start = clip.storage_offset() - 3 * _left_of(clip)
    return bool(start + (frames - 1) * frame + height * row <= clip.untyped_storage().nbytes())


def _left_of(clip: torch.Tensor) -> int:
    """Return how many pixels of each row the kernel may take to lie to the left of the crop."""
    return min(int(clip.storage_offset()), clip.stride(2) - 3 * clip.shape[3]) // 3


def _rendered(clip: torch.Tensor, size: Any, mode: str | None) -> torch.Tensor:
    """Resize each frame with the filter of this name, or flip it if there is none."""
    (frames, _, height, width), (frame, _, row, _), left = clip.shape, clip.stride(), _left_of(clip)
    out = torch.empty((frames, 3, *size), dtype=torch.uint8, memory_format=torch.channels_last)
    resample = _FILTERS[mode] + kernels.LIKE_TORCH if mode else kernels.BILINEAR
    geometry = (height, row // 3, 3), (0, left, height, width), (size[0], size[1]), resample
    memory, length = memory_of(out), out.stride(0)
    for number in range(frames):
        source = bytes_at(clip.data_ptr() - 3 * left + number * frame, height * row)
        target = memory[number * length : (number + 1) * length]
        kernels.render(source, *geometry, (0, 0, size[0], size[1]), not mode, False, target, False)
    return out


@functools.cache
@suspended()
def _agrees(own: Function, mode: str | None) -> bool:
    """Compare the kernel's values and strides with the library's, on whole frames and on a crop."""
    noise = torch.randint(256, (2, 37, 53, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    for clip in (whole := noise.permute(0, 3, 1, 2), whole[..., 3:32, 5:48]):
        for size in ((17, 71), (41, 23)) if mode else (clip.shape[2:],):
            filters = sys.modules[_GEOMETRY].InterpolationMode
            theirs = own(clip, list(size), filters(mode)) if mode else own(clip)
            if (ours := _rendered(clip, size, mode)).stride() != theirs.stride() or not ours.equal(theirs):
                return False
    return True

"""`GaussianBlur`, as an operation on a view. `kernels/csrc/blur.c` says why it gives the library's pixels.

The kernel relies on the order in which torch's convolution adds its terms. That order doesn't depend on the
data, but may on the shape and on torch's settings. So each new case is probed: on noise, every one of the
library's sums must equal the kernel's before it is rounded.
"""

import math
import sys
from typing import Any

import numpy as np
import torch

from potluck.context import settings
from potluck.context.originals import Bypassed
from potluck.transforms.kernels import Shape, edits
from potluck.transforms.operations.table import CONVOLVE
from potluck.transforms.shortcuts import draws
from potluck.transforms.shortcuts.geometry import ViewOp
from potluck.transforms.shortcuts.options import is_range, is_v2
from potluck.transforms.shortcuts.view import View

_V1_MODULE = "torchvision.transforms._functional_tensor"
_V2_MODULE = "torchvision.transforms.v2.functional._misc"
_FUNCTIONS = ("gaussian_blur", "gaussian_blur_image", "_get_gaussian_kernel1d", "_get_gaussian_kernel2d")
_CONVERSIONS = ("pil_to_tensor", "to_pil_image", "torch_pad")
_BYPASSED = Bypassed(
    {
        ("torchvision.transforms.functional", None): (*_FUNCTIONS, *_CONVERSIONS),
        ("torchvision.transforms.v2.functional", None): _FUNCTIONS,
        (_V1_MODULE, None): (*_FUNCTIONS, *_CONVERSIONS, "conv2d"),
        (_V2_MODULE, None): (*_FUNCTIONS, *_CONVERSIONS, "conv2d"),
    }
)
_SMALLEST_SIGMA = 1e-3
_MOST_CASES = 1024
# In multiply-adds. A probe costs about three of the library's blurs, so images of many sizes get few.
_FIRST_CREDIT, _CREDIT_SHARE = 1 << 30, 32
_LEAST_PROBE, _MOST_ROUNDS = 1 << 21, 24
_LARGEST_PROBE = 1 << 24  # Samples.


class Probes:
    """The cases in which the kernel has been compared with torch, and a budget for comparing more."""

    def __init__(self) -> None:
        self._found: dict[tuple[object, ...], bool] = {}
        self.credit = _FIRST_CREDIT  # The work that may still be spent on probes.

    def refusal(self, v2: bool, size: tuple[int, int], shape: Shape) -> str | None:
        case = (v2, size, shape, torch.get_num_threads(), settings.for_steps())
        if (alike := self._found.get(case)) is None:
            work = math.prod(shape) * math.prod(size) + _LEAST_PROBE
            if work > self.credit or math.prod(shape) > _LARGEST_PROBE or len(self._found) >= _MOST_CASES:
                self.credit += work // _CREDIT_SHARE
                return "its images have too many different sizes to check each"
            self.credit -= work
            alike = self._found[case] = _sums_match(v2, size, shape)
        return None if alike else "torch adds this convolution's terms in another order than the kernel"


probes = Probes()


def _weights(v2: bool, size: tuple[int, int], sigma: float) -> list[Any]:
    """Return the library's own weights, across and down."""
    make = sys.modules[_V2_MODULE if v2 else _V1_MODULE]._get_gaussian_kernel1d
    found = {taps: make(taps, sigma, torch.float32, "cpu").numpy() for taps in set(size)}
    return [found[taps] for taps in size]


def _sums_match(v2: bool, size: tuple[int, int], shape: Shape) -> bool:
    blur = sys.modules[_V2_MODULE].gaussian_blur_image if v2 else sys.modules[_V1_MODULE].gaussian_blur
    rng, sigma = np.random.default_rng(0), max(size) / 2.3
    across, down = _weights(v2, size, sigma)
    # A few short sums could agree by chance.
    for _ in range(min(_MOST_ROUNDS, -(-_LEAST_PROBE // (math.prod(shape) * math.prod(size))))):
        noise = rng.integers(256, size=shape, dtype=np.uint8)
        floats = torch.from_numpy(noise).permute(2, 0, 1).to(torch.float32)  # With the step's own strides.
        sums = blur(floats, list(size), [sigma, sigma]).permute(1, 2, 0).contiguous()
        if sums.dtype is not torch.float32 or not edits.sums_match(noise, shape, across, down, sums.numpy()):
            return False
    return True


def _is_odd_length(taps: object) -> bool:
    return type(taps) is int and 0 < taps <= edits.MAX_BLUR_TAPS and taps % 2 == 1


def gaussian_blur(step: Any) -> ViewOp | str:
    if not _BYPASSED.intact():
        return "torchvision's blur has been patched"
    size, v2 = step.kernel_size, is_v2(step)
    if type(size) not in (list, tuple) or len(size) != 2 or not all(map(_is_odd_length, size)):
        return f"its size is not two odd numbers up to {edits.MAX_BLUR_TAPS}"
    if not is_range(step.sigma) or step.sigma[0] < _SMALLEST_SIGMA:
        return "its sigma is not a plain range"
    size, (low, high) = tuple(size), step.sigma

    def op(view: View) -> str | None:
        if size[0] // 2 >= view.width or size[1] // 2 >= view.height:
            return "the image is too small to reflect"
        if refusal := probes.refusal(v2, size, (view.height, view.width, view.channels)):
            return refusal
        across, down = _weights(v2, size, draws.between(low, high))
        view.apply(CONVOLVE, across.tobytes(), down.tobytes())
        view.keeps_info = False
        return None

    return op

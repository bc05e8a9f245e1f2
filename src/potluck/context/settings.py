"""The settings of the process that change results without being named by any code. Keys must cover them."""

import functools
import locale
import os
import sys

import numpy as np
import PIL
import torch
from PIL import Image, ImageFile

# Read by numerical libraries as they load, to choose their kernels and thread counts.
_VARIABLES = ("OMP_NUM", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "ONEDNN_", "DNNL_")
_SMALLEST = [5e-324]  # In a list, so that the product below isn't worked out at compile time.


def for_steps() -> tuple[object, ...]:
    """The settings that a result of torch's operators may depend on.

    Thread counts are left out, so that workers and trainers share. A step that makes sums adds torch's.
    """
    return (
        _installation(with_threads=False),
        str(torch.get_default_dtype()),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_mkldnn_deterministic(),
        torch._C._get_fp32_precision_getter("mkldnn", "conv"),
        torch._C._get_fp32_precision_getter("mkldnn", "matmul"),
        _SMALLEST[0] * 2 == 0,  # `torch.set_flush_denormal` has no getter.
        keeps_subclasses(),
    )


def for_any_code() -> tuple[object, ...]:
    """Return the settings of `for_steps`, and the others that a user's function may depend on."""
    return (
        *for_steps(),
        _installation(with_threads=True),
        _python(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        tuple(np.geterr().values()),
        bool(ImageFile.LOAD_TRUNCATED_IMAGES),
        str(Image.MAX_IMAGE_PIXELS),
    )


def has_torch_mode() -> bool:
    """Whether a torch function mode, a dispatch mode or a default device is active. No key covers those."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def keeps_subclasses() -> bool:
    """The state of `tv_tensors.set_return_type`."""
    helpers = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    return bool(helpers and helpers._must_return_subclass())


@functools.cache
def _installation(with_threads: bool) -> str:
    names = [name for name in os.environ if name.startswith(_VARIABLES)]
    variables = [(name, os.environ[name]) for name in sorted(names) if with_threads or "THREADS" not in name]
    versions = (str(torch.__version__), np.__version__, PIL.__version__)
    return repr((*versions, torch._C._get_cpu_capability(), variables))


@functools.cache
def _python() -> tuple[str, str]:
    return sys.version, locale.getpreferredencoding(False)

"""The settings of the process that change results without being named by any code."""

import functools
import locale
import os
import sys

import numpy as np
import PIL
import torch
from PIL import Image, ImageFile

from potluck.steps.values import Unshareable

_FORMAT = 1  # Of keys and of encoded values.
# Read by numerical libraries as they load, to choose their kernels and thread counts.
_VARIABLES = ("OMP_NUM", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "ONEDNN_", "DNNL_")
_SMALLEST = [5e-324]  # In a list, so that the product below isn't worked out at compile time.


@functools.cache
def _fixed() -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    versions = (sys.version, str(torch.__version__), np.__version__, PIL.__version__)
    capability = torch.backends.cpu.get_cpu_capability()
    return repr((_FORMAT, versions, capability, variables, locale.getpreferredencoding(False)))


def settings() -> tuple[object, ...]:
    if torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack():
        raise Unshareable("a torch mode or a default device is active")
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise Unshareable("a global forward hook is registered")
    precision = torch._C._get_fp32_precision_getter
    return (
        _fixed(),
        str(torch.get_default_dtype()),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
        torch.are_deterministic_algorithms_enabled(),
        torch._C._get_mkldnn_enabled(),
        precision("mkldnn", "matmul"),
        precision("mkldnn", "conv"),
        _SMALLEST[0] * 2 == 0,  # `torch.set_flush_denormal` has no getter.
        tuple(np.geterr().values()),
        bool(ImageFile.LOAD_TRUNCATED_IMAGES),
        str(Image.MAX_IMAGE_PIXELS),
    )

"""The private names of torch that Potluck uses, and a check that this torch still has them.

Importing Potluck must work with any torch, so modules take the names that they need at import time from here.
Where `changed_name` finds one missing, loaders use torch's own iterators and none of the names is called.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_EVAL_FRAME, _UTILS = "torch._C._dynamo.eval_frame", "torch.utils.data._utils"

# Each name, with the arguments of a harmless trial call, or None if it is only looked up.
PRIVATE_NAMES: dict[str, tuple[Any, ...] | None] = {
    "torch.Tensor._use_count": None,
    "torch._C.DisableTorchFunctionSubclass": (),
    "torch._C.DispatchKeySet.raw_repr": None,
    "torch._C._are_functorch_transforms_active": (),
    "torch._C._autograd._profiler_enabled": (),
    "torch._C._dispatch_keys": None,
    "torch._C._get_cpu_capability": (),
    "torch._C._get_fp32_precision_getter": ("mkldnn", "conv"),
    "torch._C._get_mkldnn_deterministic": (),
    "torch._C._get_mkldnn_enabled": (),
    "torch._C._get_tracing_state": (),
    "torch._C._has_storage": None,
    "torch._C._len_torch_dispatch_stack": (),
    "torch._C._len_torch_function_stack": (),
    "torch._C._set_worker_signal_handlers": None,
    "torch._C._storage_Use_Count": None,
    "torch._ops.OpOverload": None,
    "torch._ops.OpOverloadPacket": None,
    "torch._utils.ExceptionWrapper": None,
    "torch.autograd.forward_ad._current_level": None,
    "torch.jit._builtins._register_builtin": None,
    "torch.multiprocessing._set_thread_name": None,
    "torch.nn.modules.module._global_forward_hooks": None,
    "torch.nn.modules.module._global_forward_pre_hooks": None,
    "torch.utils.data.dataloader._BaseDataLoaderIter": None,
    f"{_EVAL_FRAME}._FrameAction.SKIP": None,
    f"{_EVAL_FRAME}._FrameExecStrategy": (),
    f"{_EVAL_FRAME}.get_eval_frame_callback": (),
    f"{_EVAL_FRAME}.set_code_exec_strategy": None,
    f"{_UTILS}.collate.collate": None,
    f"{_UTILS}.collate.collate_tensor_fn": None,
    f"{_UTILS}.collate.default_collate": None,
    f"{_UTILS}.collate.default_collate_fn_map": None,
    f"{_UTILS}.pin_memory.pin_memory": None,
    f"{_UTILS}.worker.WorkerInfo": None,
    f"{_UTILS}.worker._generate_state": (0, 0),
    f"{_UTILS}.worker._worker_info": None,
}


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return otherwise


if TYPE_CHECKING:
    from torch._utils import ExceptionWrapper as ExceptionWrapper
else:
    ExceptionWrapper = _find("torch._utils.ExceptionWrapper", object)

torch_collate = _find(f"{_UTILS}.collate")
torch_pinning = _find(f"{_UTILS}.pin_memory")
torch_worker = _find(f"{_UTILS}.worker")
eval_frame = _find(_EVAL_FRAME)


@functools.cache
def changed_name() -> str | None:
    """Return the first private name that is missing or takes other arguments, or None if all is as known."""
    for name, arguments in PRIVATE_NAMES.items():
        try:
            found = pkgutil.resolve_name(name)
            if arguments is not None:
                found(*arguments)
        except (AttributeError, ImportError, RuntimeError, TypeError):
            return name
    return None


def untraced(function: F) -> F:
    """Keep `torch.compile` out of a function and of all that it calls.

    It does what `torch.compiler.disable` does, without the second that importing Dynamo takes.
    """
    if changed_name() is None:
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
        vars(function)["_torchdynamo_disable"] = True  # Or a compiled caller would inline it.
    return function

"""The patch of torch's default collation, made only in Potluck's own worker processes."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from potluck.context.fetch import active_fetch
from potluck.context.torch_internals import torch_collate as collate

# Returns None to leave the tensors to torch.
Stack = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]


def install(stack: Stack) -> None:
    """Stack tensors with `stack`, also where the user's `collate_fn` calls `default_collate`.

    Only this thread of this process does. A dataset may run a loader of its own in another thread or in a
    forked child, which would take the same batch buffers.
    """
    owner = os.getpid(), threading.get_ident()
    if collate.default_collate_fn_map.get(torch.Tensor) is not collate.collate_tensor_fn:
        return

    def collate_tensors(batch: Any, *, collate_fn_map: Any = None) -> Any:
        stacked = stack(batch) if active_fetch() and (os.getpid(), threading.get_ident()) == owner else None
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked

    collate.default_collate_fn_map[torch.Tensor] = collate_tensors

"""`pin_memory=True`: copying batches to page-locked memory, ahead of the trainer."""

import copy
import queue
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from potluck.context.torch_internals import ExceptionWrapper, torch_pinning
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.workers.group import WorkerGroup
from potluck.loader.workers.messages import TaskResult

_POLL_S = 0.05


def pins_memory(config: LoaderConfig) -> bool:
    """Return whether the loader's batches are pinned. It warns in torch's words, which scripts filter.

    It must not start the accelerator, which workers that are forked afterwards could not use.
    """
    if not config.pin_memory:
        return False
    if config.pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{config.pin_memory_device}'.",
            stacklevel=2,
        )
    if not torch.accelerator.is_available():
        reason = "no accelerator is found, then device pinned memory won't be used."
    elif getattr(torch.accelerator.current_accelerator(), "type", None) == "mps":
        reason = "not supported on MPS now, device pinned memory won't be used."
    else:
        return True
    warnings.warn(f"'pin_memory' argument is set as true but {reason}", stacklevel=2)
    return False


def pin(batch: Any) -> Any:
    """Return a pinned copy. A batch buffer is not pinned itself: it may be reused during a transfer."""
    return torch_pinning.pin_memory(batch)


class Pinner:
    """A thread that receives a worker group's results for the iterator, and pins their batches."""

    def __init__(self, group: WorkerGroup, device: int, stage: Callable[[Any], Any]) -> None:
        self._group = group
        self._device, self._stage = device, stage
        # Not a SimpleQueue, whose `get` can wait for ever if its timeout runs out at the wrong moment.
        self._pinned: queue.Queue[TaskResult | BaseException] = queue.Queue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="potluck-pinner", daemon=True)
        self._thread.start()

    def receive(self, timeout_s: float | None) -> TaskResult | None:
        try:
            result = self._pinned.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(result, BaseException):
            self._pinned.put(result)  # The thread has ended, so every later call fails alike.
            # A copy, because the traceback leads to the iterator, which the queue would then keep alive.
            raise copy.copy(result) from result
        return result

    def close(self) -> None:
        self._stopping = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            torch.set_num_threads(1)
            torch.accelerator.set_device_index(self._device)
            while not self._stopping:
                self._pin_next()
        except BaseException as error:
            self._pinned.put(error)

    def _pin_next(self) -> None:
        if (result := self._group.receive(_POLL_S)) is None:
            return
        try:
            result.batch = self._stage(result.batch)
        except Exception:
            result.batch = None
            result.error = ExceptionWrapper(where=f"in pin memory thread for device {self._device}")
        self._pinned.put(result)

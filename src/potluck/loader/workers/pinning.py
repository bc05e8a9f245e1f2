"""`pin_memory=True`: copying batches to page-locked memory, ahead of the trainer."""

import contextlib
import copy
import queue
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from potluck.context.torch_internals import ExceptionWrapper, torch_pinning
from potluck.loader.batches.structure import parts_of, size_of
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.workers.group import WorkerGroup
from potluck.loader.workers.messages import TaskResult

_POLL_S = 0.05
_LARGE = 1 << 20  # Copying so many bytes takes several times as long as waking a thread.
_MOST_COPIERS = 6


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


class _Pinning(NamedTuple):
    result: TaskResult
    done: threading.Event


class Pinner:
    """A thread that receives a worker group's results for the iterator, and pins their batches.

    One thread copies only a few GB a second, so it passes large batches to others, which pin several at once.
    The results keep their order.
    """

    def __init__(self, group: WorkerGroup, device: int, stage: Callable[[Any], Any]) -> None:
        self._group = group
        self._device, self._stage = device, stage
        # Not a SimpleQueue, whose `get` can wait for ever if its timeout runs out at the wrong moment.
        self._received: queue.Queue[_Pinning | BaseException] = queue.Queue()
        self._oldest: _Pinning | BaseException | None = None
        self._large: queue.SimpleQueue[_Pinning | None] = queue.SimpleQueue()
        self._copiers: list[threading.Thread] = []
        self._stopping = False
        self._thread = self._start(self._receive_next)

    def receive(self, timeout_s: float | None) -> TaskResult | None:
        try:
            oldest = self._oldest = self._oldest or self._received.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(oldest, BaseException):  # A thread has ended, so every later call fails alike.
            # A copy, because the traceback leads to the iterator, which this object would then keep alive.
            raise copy.copy(oldest) from oldest
        if not oldest.done.wait(timeout_s):
            return None
        self._oldest = None
        return oldest.result

    def close(self) -> None:
        self._stopping = True
        _join([self._thread])
        for _ in self._copiers:
            self._large.put(None)
        _join(self._copiers)

    def _start(self, step: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._run, args=(step,), name="potluck-pinner", daemon=True)
        thread.start()
        return thread

    def _run(self, step: Callable[[], None]) -> None:
        try:
            torch.set_num_threads(1)
            torch.accelerator.set_device_index(self._device)
            while not self._stopping:
                step()
        except BaseException as error:
            self._received.put(error)

    def _receive_next(self) -> None:
        if (result := self._group.receive(_POLL_S)) is None:
            return
        pinning = _Pinning(result, threading.Event())
        is_for_copier = size_of(result.batch) >= _LARGE and not _pins_itself(result.batch)
        if is_for_copier and len(self._copiers) < _MOST_COPIERS:
            with contextlib.suppress(RuntimeError):  # The system allows no more threads.
                self._copiers.append(self._start(self._copy_next))
        if is_for_copier and self._copiers:
            self._large.put(pinning)
        else:
            self._pin(pinning)
        self._received.put(pinning)

    def _copy_next(self) -> None:
        if pinning := self._large.get():
            self._pin(pinning)

    def _pin(self, pinning: _Pinning) -> None:
        result = pinning.result
        try:
            result.batch = self._stage(result.batch)
        except Exception:
            result.batch = None
            result.error = ExceptionWrapper(where=f"in pin memory thread for device {self._device}")
        finally:
            pinning.done.set()


def _join(threads: list[threading.Thread]) -> None:
    """Wait for the other threads. The garbage collector can close an iterator from any of them."""
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


def _pins_itself(batch: Any) -> bool:
    """Return whether a part has a `pin_memory` method of the user's, which torch calls from one thread."""
    if type(batch) is not torch.Tensor and hasattr(batch, "pin_memory"):
        return True
    return any(map(_pins_itself, parts_of(batch)))

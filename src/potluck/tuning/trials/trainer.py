"""What consumes a trial's batches: the transfer to the device, and the training step.

Both run in the caller's process, once for each batch that the trial delivers, because a forked process can't
use a GPU that its parent has used. They are given example batches that were fetched beforehand, so that no
copy between the two processes is added to what is measured.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from potluck.loader.batches.structure import in_new_containers
from potluck.loader.batches.transfer import PendingBatch, Transfer, resolved
from potluck.loader.workers.pinning import pin

Step = Callable[[Any], object] | float | None


class Trainer:
    """Pins and transfers batches as a loader does, and runs the step on them."""

    def __init__(self, step: Step, device: torch.device | str | int | None, pin_memory: bool) -> None:
        self._step = step if callable(step) else None
        self.sleep_s = 0.0 if step is None or callable(step) else _checked_time(step)
        self._transfer = None if device is None else Transfer(resolved(_checked_device(device)))
        self.has_step = self._step is not None or self.sleep_s > 0
        self.takes_batches = self._step is not None or self._transfer is not None
        self._stage: Callable[[Any], Any] | None = None
        if self._transfer and self._transfer.is_async:
            self._stage = self._transfer.stage
        elif pin_memory and self.takes_batches and torch.accelerator.is_available():
            self._stage = pin
        self._examples: Iterator[tuple[Any, Any]] = iter(())
        self._ahead: PendingBatch | None = None

    def warm_up(self, examples: list[Any]) -> float:
        """Run the step on the example batches, and return its seconds for a batch once it is warm."""
        if not self.takes_batches:
            return self.sleep_s
        self._examples = itertools.cycle([(one, self._staged(one)) for one in examples])
        for _ in examples:
            self.consume(in_background=True)
        began = time.perf_counter()
        self.consume(in_background=True)
        return time.perf_counter() - began + self.sleep_s

    def consume(self, in_background: bool) -> None:
        """Take one batch. With workers, a loader pins and sends it `in_background`, during the last step."""
        plain, staged = next(self._examples)
        if not (self._stage and in_background):
            self._train(self._delivered(self._staged(plain), ahead=False))
            return
        with ThreadPoolExecutor(1, "potluck-pinner") as pinner:  # It ends before the next trial forks.
            pinner.submit(self._stage, plain)
            self._train(self._delivered(staged, ahead=True))

    def _staged(self, batch: Any) -> Any:
        return self._stage(batch) if self._stage else batch

    def _delivered(self, staged: Any, ahead: bool) -> Any:
        """Return the batch as a loader hands it out, in new containers, which the step may take apart."""
        batch = in_new_containers(staged)
        if (transfer := self._transfer) is None:
            return batch
        if not transfer.is_async:
            return transfer.move(batch)
        if not ahead:
            return transfer.receive(transfer.send(batch))
        arrived = transfer.receive(self._ahead or transfer.send(in_new_containers(staged)))
        self._ahead = transfer.send(batch)
        return arrived

    def _train(self, batch: Any) -> None:
        if self._step is not None:
            self._step(batch)
        for gpu in _gpus_in_use():
            torch.cuda.synchronize(gpu)
        if self._transfer and self._transfer.device.type not in ("cpu", "meta", "cuda"):
            torch.accelerator.synchronize(self._transfer.device)


def _gpus_in_use() -> list[int]:
    """Return the GPUs on which this process has a context. Waiting for any other would make one there."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [gpu for gpu in range(count) if torch._C._cuda_hasPrimaryContext(gpu)]  # type: ignore[attr-defined]


def _checked_time(step: object) -> float:
    if isinstance(step, bool) or not isinstance(step, int | float) or not 0 <= step < math.inf:
        raise ValueError(f"step must be a function of a batch, or its time in seconds, but got {step!r}.")
    return float(step)


def _checked_device(device: torch.device | str | int) -> torch.device:
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"device={device!r} can't be used here: {reason}") from None
    return torch.device(device)

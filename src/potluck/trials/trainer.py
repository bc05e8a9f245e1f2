"""What consumes a trial's batches: the transfer to the device, and the training step.

Both run in the caller's process, once for each batch that the trial delivers, because a forked process can't
use a GPU that its parent has used. They are given specimens, real batches fetched beforehand, so that no copy
between the two processes is added to what is measured.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from potluck.loader.pinning import pin
from potluck.loader.seeding import generators_restored
from potluck.trials.batches import moved

Step = Callable[[Any], object] | float | None


class Trainer:
    def __init__(self, step: Step, device: torch.device | str | int | None, pin_memory: bool) -> None:
        self._step = step if callable(step) else None
        self.sleep_s = 0.0 if step is None or callable(step) else _checked_time(step)
        self.device = None if device is None else _checked_device(device)
        self._pins = pin_memory and self.device is not None and torch.accelerator.is_available()
        self._specimens: Iterator[tuple[Any, Any]] = iter(())

    @property
    def has_step(self) -> bool:
        return self._step is not None or self.sleep_s > 0

    @property
    def takes_batches(self) -> bool:
        return self._step is not None or self.device is not None

    def rehearse(self, specimens: list[Any]) -> float:
        """Returns the seconds for each batch, once the step has done what it does only the first time."""
        if not self.takes_batches:
            return self.sleep_s
        self._specimens = itertools.cycle([(one, pin(one) if self._pins else one) for one in specimens])
        for _ in specimens:
            self.consume(in_background=False)
        began = time.perf_counter()
        self.consume(in_background=True)
        return time.perf_counter() - began + self.sleep_s

    def consume(self, in_background: bool) -> None:
        """A loader with workers pins a batch `in_background`, while the trainer is busy with the last."""
        plain, pinned = next(self._specimens)
        if not (self._pins and in_background):
            self._train(pin(plain) if self._pins else plain)
            return
        with ThreadPoolExecutor(1, "potluck-pinner") as pinner:  # It ends before the next trial forks.
            pinner.submit(pin, plain)
            self._train(pinned)

    @contextlib.contextmanager
    def generators_kept(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with generators_restored(), torch.random.fork_rng(gpus, enabled=bool(gpus)):
            yield

    def _train(self, batch: Any) -> None:
        batch = moved(batch, self.device)
        if self._step is not None:
            self._step(batch)
        if self.device is not None and self.device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self.device)
        elif torch.cuda.is_initialized():
            torch.cuda.synchronize()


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

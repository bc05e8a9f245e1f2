"""Timing the steps of one run of a chain, in this thread's CPU time."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image


@dataclass
class StepTime:
    """The CPU time and output size of one step in one run."""

    name: str
    no_kernel: str | None
    size: int
    cost_s: float
    blocked_s: float = 0.0


class Meter:
    """A stopwatch for the steps of one run of a chain."""

    def __init__(self) -> None:
        self.times: list[StepTime] = []
        self._fused: list[StepTime] = []  # The steps whose kernel has yet to run.
        self._began = 0.0
        self._awake: tuple[float, int] | None = None  # The clock and sleep count at a step's start.

    def start(self) -> None:
        self._awake = time.perf_counter(), _sleeps()
        self._began = time.thread_time()

    def exclude(self, decode_s: float) -> None:
        """Leave out the time that the current step spent on reading and decoding its image."""
        self._began, self._awake = self._began + decode_s, None

    def stop(self, name: str, no_kernel: str | None, size: int) -> None:
        self.times.append(timed := StepTime(name, no_kernel, size, self._elapsed()))
        if no_kernel is None:
            self._fused.append(timed)
        elif self._awake and _sleeps() > self._awake[1]:
            timed.blocked_s = max(time.perf_counter() - self._awake[0] - timed.cost_s, 0.0)

    def stop_kernel(self) -> None:
        """Charge a kernel's time to one of the steps that it ran: the resize, which takes most of it."""
        cost_s, fused, self._fused = self._elapsed(), self._fused, []
        if fused:
            next((timed for timed in reversed(fused) if "Resize" in timed.name), fused[-1]).cost_s += cost_s

    def _elapsed(self) -> float:
        began, self._began = self._began, time.thread_time()
        return max(self._began - began, 0.0)


def _sleeps() -> int:
    import resource  # Windows has none, and runs no chains of ours.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def size_of(value: object) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * Image.getmodebands(value.mode)
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if type(value) is list or type(value) is tuple:
        return sum(size_of(item) for item in value[:100] if not isinstance(item, list | tuple))
    return value.nbytes if type(value) is np.ndarray else 0

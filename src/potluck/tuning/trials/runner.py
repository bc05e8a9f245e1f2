"""The outside of a trial: starting it, guarding its memory, serving its batches to the trainer, ending it."""

import contextlib
import functools
import math
import mmap
import shutil
import signal
import time
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, cast

from torch.utils.data import DataLoader as TorchLoader

from potluck.loader import DataLoader
from potluck.machine.memory import available_memory
from potluck.machine.notices import topics_said
from potluck.machine.timeouts import timeouts
from potluck.stored.tunings import Setting
from potluck.tuning.search.history import Trial
from potluck.tuning.trials import copies, measure
from potluck.tuning.trials.isolation import IsolatedProcess, run_isolated
from potluck.tuning.trials.measure import TrialFailure, TrialMeasurement, TrialPlan, TrialStatus
from potluck.tuning.trials.memory_guard import NEAR, MemoryGuard
from potluck.tuning.trials.trainer import Trainer

_POLL_S = 0.02
# Words of torch's and the system's errors that mean a setting is too large, not a broken dataset.
_SHORTAGES = {
    "shared memory": ("shared memory", "Bus error", "unable to write to file </torch_"),
    "memory": ("MemoryError", "Cannot allocate memory", "can't allocate memory", "by signal: Killed"),
    "open files": ("Too many open files", "received 0 items of ancdata"),
}


class TrialError(RuntimeError):
    """The loader failed. The cause holds the traceback from the trial's process."""


class TrialTraceback(Exception):
    """The traceback from a trial's process, as the cause of a `TrialError`."""


class OutOfTimeError(Exception):
    """The search's time budget ran out during a trial."""


@dataclass
class TrialRun:
    """A trial, with the details that only its conditions need."""

    trial: Trial
    measured: TrialMeasurement = field(default_factory=TrialMeasurement)
    issued: int = 0  # Batches that it began to load.
    growth: float = 0.0  # Of its memory towards the end, in bytes a second.


class TrialRunner:
    """Runs one trial at a time, each in a new process under a memory guard."""

    def __init__(self, loader: TorchLoader[Any], trainer: Trainer, cap: int | None) -> None:
        self._loader, self._trainer, self._cap = loader, trainer, cap
        self.batch_bytes = 0

    def run(self, plan: TrialPlan, deadline: float = math.inf) -> TrialRun:
        workers, prefetch = plan.setting.workers, plan.setting.prefetch_factor
        in_flight = workers * (prefetch or 0) * self.batch_bytes
        if shortage := self._foreseen_shortage(in_flight):
            return TrialRun(Trial(workers, prefetch, peak_memory=in_flight, stopped=shortage))
        status = TrialStatus.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))

        def guarded(child: IsolatedProcess) -> tuple[object, MemoryGuard]:
            with contextlib.closing(MemoryGuard(child.pid, self._cap, in_flight)) as guard:
                reply = self._serve(child, guard, status, plan.setting, deadline)
                guard.check_finally()
            return reply, guard

        reply, guard = run_isolated(functools.partial(measure.run, self._loader, plan, status), guarded)
        if guard.tripped or not isinstance(reply, TrialMeasurement):
            stopped = "memory" if guard.tripped else _shortage_behind(reply, plan.setting)
            trial = Trial(workers, prefetch, peak_memory=guard.peak, stopped=stopped)
            return TrialRun(trial, issued=status.issued)
        if not reply.batches:
            raise ValueError(f"There is nothing to tune: {_why_empty(self._loader)}.")
        topics_said().update(reply.said)  # Or each trial would give the same warnings.
        figures = (reply.rate, reply.spread, reply.startup_s, guard.peak, reply.cpu, reply.waited)
        return TrialRun(Trial(workers, prefetch, *figures), reply, status.issued, guard.growth(plan.seconds))

    def _foreseen_shortage(self, in_flight: int) -> str | None:
        """Name what a full prefetch queue would exhaust. A trial's stays empty, but a trainer may pause."""
        if in_flight >= NEAR * min(self._cap or math.inf, available_memory()):
            return "memory"
        if not isinstance(self._loader, DataLoader):
            with contextlib.suppress(OSError):
                if in_flight > NEAR * shutil.disk_usage("/dev/shm").free:
                    return "shared memory"
        return None

    def _serve(
        self, child: IsolatedProcess, guard: MemoryGuard, status: TrialStatus, setting: Setting, until: float
    ) -> object:
        began, timeout = time.monotonic(), self._loader.timeout
        while not guard.tripped:
            if (now := time.monotonic()) >= until:
                raise OutOfTimeError
            # With workers the loader applies its `timeout` itself, and may wait several times for one batch.
            is_timed = timeout and status.asked_at and not setting.workers
            patience_s = timeout if is_timed else max(timeouts.trial_batch_s, timeout * (setting.workers + 1))
            if now - max(began, status.asked_at) > patience_s:
                return TrialFailure(f"it timed out after {patience_s:g} seconds without a batch", "")
            try:
                if not child.has_message(_POLL_S):
                    continue
                if (reply := child.link.recv()) is not None:
                    return reply
            except (EOFError, ConnectionError):
                return _death_of(child)
            self._trainer.consume(in_background=setting.workers > 0)
            with contextlib.suppress(ConnectionError):
                child.link.send(None)
        return None


def _shortage_behind(reply: object, setting: Setting) -> str:
    """Name the resource whose shortage ended the trial. Raises for any other failure."""
    assert isinstance(reply, TrialFailure)
    for shortage, signs in _SHORTAGES.items():
        if setting.workers and any(sign in reply.summary for sign in signs):
            return shortage
    message = f"With num_workers={setting.workers}, the loader failed: {reply.summary}"
    if "re-initialize CUDA" in reply.summary:
        message += " Trials run in forked processes, so a dataset that uses the GPU can't be tuned."
    raise TrialError(message) from TrialTraceback("\n" + reply.traceback)


def _death_of(child: IsolatedProcess) -> TrialFailure:
    code = child.exit_code()
    how = f"is killed by signal: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
    return TrialFailure(f"the trial's process {how}", "")


def _why_empty(loader: TorchLoader[Any]) -> str:
    if copies.is_stream(loader):
        return f"the dataset is empty{', or drop_last discards all of it' if loader.drop_last else ''}"
    with contextlib.suppress(TypeError):
        if not len(cast(Sized, loader.dataset)):
            return "the dataset is empty"
        if loader.drop_last and (count := len(cast(Sized, loader.sampler))):
            return f"drop_last discards all {count:,} samples, as batch_size is {loader.batch_size:,}"
    return "the sampler gives no indices"

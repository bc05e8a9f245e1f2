"""The inside of a trial: iterating over a copy of the loader, against the clock."""

import ctypes
import math
import os
import pickle
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch.utils.data import DataLoader as TorchLoader

from potluck.client.home import Home
from potluck.loader import DataLoader
from potluck.loader.batches.structure import size_of
from potluck.loader.runtime import LoaderRuntime
from potluck.machine.cpus import queued_s
from potluck.machine.environment import pool_memory
from potluck.machine.notices import topics_said
from potluck.machine.sizes import Size
from potluck.stored.tunings import Setting
from potluck.tuning.trials import copies, processes
from potluck.tuning.trials.indices import TrialIndices
from potluck.tuning.trials.rounds import RoundTimer

_SIZED_BATCHES = 4


@dataclass(frozen=True)
class TrialPlan:
    """What a trial's process is to read, and for how long."""

    setting: Setting
    seconds: float
    skip: int = 0  # Batches of the loader's order.
    cycle: int | None = None  # How many of its first batches to repeat.
    pool: Home | None = None  # Where a Potluck loader finds its server. Without it, it shares nothing.
    pool_bytes: int | None = None  # In place of the usual size.
    most_batches: int | None = None  # For an untimed warm-up, which ends by this or by `seconds`.
    examples: int = 0  # Batches to send back.
    sleep_s: float = 0.0  # After each batch.
    waits_for_trainer: bool = False  # Whether to wait for the caller's trainer after each batch.


class TrialStatus(ctypes.Structure):
    """A trial's progress, in shared memory that can be read even if the trial hangs or is killed."""

    _fields_ = (
        ("issued", ctypes.c_int64),  # Batches that it began to load.
        ("asked_at", ctypes.c_double),  # Since when it has waited for a batch. Infinite while it does not.
    )


@dataclass
class TrialMeasurement:
    """What a trial's process measured. It has no batches if the loader is empty."""

    batches: int = 0
    samples: int = 0
    batch_bytes: int = 0
    bytes_read: int = 0
    unforeseen: int = 0  # Samples that waited for files which a later epoch would read ahead.
    examples: list[bytes] = field(default_factory=list)
    rate: float = 0.0
    spread: float = 0.0
    startup_s: float = 0.0
    waited: float = 1.0
    cpu: float = 0.0  # In cores.
    queued: float = 0.0  # The share of its time that the main thread waited for a CPU.
    said: set[str] = field(default_factory=topics_said)


class TrialFailure(NamedTuple):
    """The exception that ended a trial, as text, since an exception need not pickle."""

    summary: str
    traceback: str


def run(loader: TorchLoader[Any], plan: TrialPlan, status: TrialStatus, link: Connection) -> None:
    """Run a trial. Send None for each batch that the trainer is to consume, and then the result."""
    global _kept
    try:
        _kept = loop = _TrialLoop(loader, plan, status, link)
        link.send(loop.take())
    except (Exception, SystemExit) as error:
        # An error from a worker has the worker's traceback for its text, and the original on its last line.
        last_line = str(error).strip().rpartition("\n")[2]
        is_relayed = str(error).lstrip("'\"").startswith("Caught ")
        summary = last_line if is_relayed else f"{type(error).__name__}: {error}".removesuffix(": ")
        link.send(TrialFailure(summary, traceback.format_exc()))


_kept: object = None  # The workers stay until their memory has been counted, and are not waited for.


class _Usage(NamedTuple):
    time: float
    cpu_s: dict[int, float]
    queued_s: float

    @staticmethod
    def now() -> "_Usage":
        return _Usage(time.perf_counter(), processes.cpu_seconds(os.getpid()), queued_s() or 0.0)


class _TrialLoop:
    def __init__(
        self, loader: TorchLoader[Any], plan: TrialPlan, status: TrialStatus, link: Connection
    ) -> None:
        self._loader, self._plan, self._status, self._link = loader, plan, status, link
        self._measured = TrialMeasurement()
        self._indices: TrialIndices | None = None
        self._clone: Any = None
        if not copies.is_stream(loader):
            self._indices = TrialIndices(
                loader._index_sampler, loader._auto_collation, plan.skip, plan.cycle, status
            )
        self._batches = self._without_end()

    def take(self) -> TrialMeasurement:
        if self._indices is not None and self._indices.is_empty:
            return self._measured
        if self._plan.most_batches is None:
            self._time()
        else:
            self._warm_up(self._plan.most_batches)
        self._measured.bytes_read += processes.bytes_read(os.getpid())
        if isinstance(self._clone, DataLoader):
            self._measured.unforeseen = self._clone._runtime.metrics.counters.unforeseen
        return self._measured

    def _warm_up(self, most_batches: int) -> None:
        deadline = math.inf
        for batch in self._batches:
            self._count(batch)
            if self._measured.batches == max(1, self._plan.setting.workers):  # All workers have started.
                deadline = time.perf_counter() + self._plan.seconds
            if self._measured.batches >= most_batches or time.perf_counter() >= deadline:
                return

    def _time(self) -> None:
        plan, first = self._plan, None
        timer = RoundTimer(plan.setting.workers, plan.setting.prefetch_factor, plan.seconds)
        began = asked = time.perf_counter()
        for batch in self._batches:
            now = time.perf_counter()
            if timer.tick(now - began, self._count(batch), now - asked) and first:
                self._record_rates(timer, first, _Usage.now())
                return
            if timer.started_at == now - began:
                first = _Usage.now()
            self._train()
            asked = time.perf_counter()
        if self._measured.batches:
            raise RuntimeError("the stream ended before it could be timed, and gave nothing when read again")

    def _train(self) -> None:
        if self._plan.waits_for_trainer:
            self._link.send(None)
            self._link.recv()
        if self._plan.sleep_s:
            time.sleep(self._plan.sleep_s)

    def _count(self, batch: Any) -> int:
        if isinstance(self._clone, DataLoader) and (death := self._clone._runtime.metrics.last_death):
            raise RuntimeError(death.report("A setting under which workers die is not timed."))
        measured = self._measured
        samples = (
            self._loader.batch_size or 1 if self._indices is None else self._indices.samples_in_next_batch()
        )
        if self._plan.setting.workers and not measured.batches:  # A spawned worker has read its libraries.
            measured.bytes_read = -processes.bytes_read(os.getpid())
        if measured.batches < _SIZED_BATCHES:
            measured.batch_bytes = max(measured.batch_bytes, size_of(batch))
        if measured.batches < self._plan.examples:
            measured.examples.append(pickle.dumps(batch))
        measured.batches += 1
        measured.samples += samples
        return samples

    def _record_rates(self, timer: RoundTimer, first: _Usage, last: _Usage) -> None:
        measured, seconds = self._measured, last.time - first.time
        measured.rate, measured.spread = timer.rate()
        measured.startup_s, measured.waited = timer.startup_s, timer.waited()
        measured.cpu = sum(used - first.cpu_s.get(pid, 0) for pid, used in last.cpu_s.items()) / seconds
        measured.queued = (last.queued_s - first.queued_s) / seconds

    def _without_end(self) -> Iterator[Any]:
        """Yield batches for ever. Only a stream, or a subclass that counts batches, has to start again."""
        loader = self._clone = self._copy()
        before = -1
        while before < self._measured.batches:
            before = self._measured.batches
            self._status.asked_at = time.monotonic()
            for batch in loader:
                self._status.asked_at = math.inf
                yield batch
                self._status.asked_at = time.monotonic()

    def _copy(self) -> Any:
        loader, plan = self._loader, self._plan
        attributes: dict[str, Any] = {"pin_memory": False}  # The trainer pins, where the GPU can be used.
        if self._indices is not None:
            attributes["batch_sampler" if loader._auto_collation else "sampler"] = self._indices
        elif plan.setting.workers:
            attributes["persistent_workers"] = True  # Or a short stream's rate would be that of starting up.
        if isinstance(loader, DataLoader):
            if plan.pool:
                attributes["_runtime"] = LoaderRuntime(
                    plan.pool, Size(plan.pool_bytes) if plan.pool_bytes else pool_memory()
                )
            attributes["share"] = loader.share if plan.pool else "none"
            attributes["device"] = None  # The trainer transfers, too.
        return copies.with_setting(loader, plan.setting, **attributes)

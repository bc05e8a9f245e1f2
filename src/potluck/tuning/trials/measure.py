"""The inside of a trial: iterating over a copy of the loader, against the clock."""

import os
import pickle
import signal
import time
import traceback
from collections.abc import Iterator
from ctypes import c_int64
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from potluck.client.home import Home
from potluck.loader import DataLoader
from potluck.loader.batches.structure import size_of
from potluck.loader.runtime import LoaderRuntime
from potluck.machine.cpus import queued_s
from potluck.machine.environment import pool_memory
from potluck.stored.tunings import Setting
from potluck.tuning.trials import copies, processes
from potluck.tuning.trials.indices import TrialIndices
from potluck.tuning.trials.rounds import RoundTimer

_SIZED_BATCHES = 4


@dataclass(frozen=True)
class TrialPlan:
    setting: Setting
    seconds: float
    skip: int = 0  # Batches of the loader's order.
    window: int | None = None  # How many of its first batches to go round and round.
    pool: Home | None = None  # Where a Potluck loader finds its server. Without it, it shares nothing.
    most_batches: int | None = (
        None  # Makes it a warm-up, which ends by this or by `seconds`, and is not timed.
    )
    specimens: int = 0  # Batches to send back.
    sleep_s: float = 0.0  # After each batch.
    hands_over: bool = False  # Whether to wait for the caller's trainer after each batch.


@dataclass
class TrialReading:
    batches: int = 0
    samples: int = 0
    batch_bytes: int = 0
    bytes_read: int = 0
    specimens: list[bytes] = field(default_factory=list)
    rate: float = 0.0
    spread: float = 0.0
    startup_s: float = 0.0
    waited: float = 1.0
    cpu: float = 0.0  # In cores.
    queued: float = 0.0  # The share of its time that the main thread waited for a CPU.


class TrialFailure(NamedTuple):
    """As text, since an exception need not pickle."""

    summary: str
    traceback: str


class Empty:
    """The loader gave no batch."""


def run(loader: Any, plan: TrialPlan, issued: c_int64, link: Connection) -> None:
    """Sends None for each batch that it hands over, then a `TrialReading`, a `TrialFailure` or `Empty`."""
    global _kept
    try:
        _kept = measurement = _Measurement(loader, plan, issued, link)
        link.send(measurement.take())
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


class _Measurement:
    def __init__(self, loader: Any, plan: TrialPlan, issued: c_int64, link: Connection) -> None:
        self._loader, self._plan, self._link = loader, plan, link
        self._reading = TrialReading()
        self._feed: TrialIndices | None = None
        self._twin: Any = None
        if not copies.is_stream(loader):
            self._feed = TrialIndices(
                loader._index_sampler, loader._auto_collation, plan.skip, plan.window, issued
            )
        self._batches = self._without_end()

    def take(self) -> TrialReading | Empty:
        if self._feed is not None and self._feed.is_empty:
            return Empty()
        if self._plan.most_batches is None:
            self._time()
        else:
            self._warm_up(self._plan.most_batches)
        self._reading.bytes_read = processes.bytes_read(os.getpid())
        return self._reading if self._reading.batches else Empty()

    def _warm_up(self, most_batches: int) -> None:
        deadline = time.perf_counter() + self._plan.seconds
        for batch in self._batches:
            self._count(batch)
            if self._reading.batches >= most_batches or time.perf_counter() >= deadline:
                return

    def _time(self) -> None:
        plan, first = self._plan, None
        watch = RoundTimer(plan.setting.workers, plan.setting.prefetch_factor, plan.seconds)
        began = asked = time.perf_counter()
        for batch in self._batches:
            now = time.perf_counter()
            if watch.tick(now - began, self._count(batch), now - asked) and first:
                self._conclude(watch, first, _Usage.now())
                return
            if watch.started_at == now - began:
                first = _Usage.now()
            self._train()
            asked = time.perf_counter()
        if self._reading.batches:
            raise RuntimeError("the stream ended before it could be timed, and gave nothing when read again")

    def _train(self) -> None:
        if self._plan.hands_over:
            self._link.send(None)
            self._link.recv()
        if self._plan.sleep_s:
            time.sleep(self._plan.sleep_s)

    def _count(self, batch: Any) -> int:
        if isinstance(self._twin, DataLoader) and (death := self._twin._runtime.metrics.last_death):
            raise RuntimeError(death.report("A setting under which workers die is not timed."))
        reading = self._reading
        samples = self._loader.batch_size or 1 if self._feed is None else self._feed.samples_in_next_batch()
        if reading.batches < _SIZED_BATCHES:
            reading.batch_bytes = max(reading.batch_bytes, size_of(batch))
        if reading.batches < self._plan.specimens:
            reading.specimens.append(pickle.dumps(batch))
        reading.batches += 1
        reading.samples += samples
        return samples

    def _conclude(self, watch: RoundTimer, first: _Usage, last: _Usage) -> None:
        reading, seconds = self._reading, last.time - first.time
        reading.rate, reading.spread = watch.rate()
        reading.startup_s, reading.waited = watch.startup_s, watch.waited()
        reading.cpu = sum(used - first.cpu_s.get(pid, 0) for pid, used in last.cpu_s.items()) / seconds
        reading.queued = (last.queued_s - first.queued_s) / seconds

    def _without_end(self) -> Iterator[Any]:
        """Only a stream, or a subclass that counts its batches, ever has to be started again."""
        loader = self._twin = self._copy()
        before = -1
        while before < self._reading.batches:
            before = self._reading.batches
            yield from self._within_timeout(loader) if self._loader.timeout > loader.timeout else loader

    def _within_timeout(self, loader: Any) -> Iterator[Any]:
        """torch has no timeout without workers, but a user who set one expects not to wait for ever."""

        def give_up(*_: object) -> None:
            raise RuntimeError(f"DataLoader timed out after {self._loader.timeout} seconds")

        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, self._loader.timeout)
        for batch in loader:
            signal.setitimer(signal.ITIMER_REAL, 0)
            yield batch
            signal.setitimer(signal.ITIMER_REAL, self._loader.timeout)

    def _copy(self) -> Any:
        loader, plan = self._loader, self._plan
        attributes: dict[str, Any] = {"pin_memory": False}  # The trainer pins, where the GPU can be used.
        if self._feed is not None:
            attributes["batch_sampler" if loader._auto_collation else "sampler"] = self._feed
        elif plan.setting.workers:
            attributes["persistent_workers"] = True  # Or a short stream's rate would be that of starting up.
        if isinstance(loader, DataLoader):
            if plan.pool:
                attributes["_runtime"] = LoaderRuntime(plan.pool, pool_memory())
            attributes["share"] = loader.share if plan.pool else "none"
            attributes["device"] = None  # The trainer transfers, too.
        return copies.with_setting(loader, plan.setting, **attributes)

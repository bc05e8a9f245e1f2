"""A worker process: set up as torch sets one up, then one answer for each task, in order."""

import contextlib
import dataclasses
import errno
import gc
import math
import os
import pickle
import queue
import random
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

from potluck.context.counters import Counters
from potluck.context.torch_internals import ExceptionWrapper, torch_worker
from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.batches.packing import PackedBatch, pack
from potluck.loader.batches.stacking import Stacker
from potluck.loader.epoch.failures import NotedError
from potluck.loader.fetch.fetcher import WHOLE, Cancelled, Fetcher
from potluck.loader.state.checkpoints import CheckpointTracker, WorkerCheckpoint
from potluck.loader.workers import throttle
from potluck.loader.workers.messages import (
    FreedBuffers,
    NewEpoch,
    Reply,
    Restore,
    Retire,
    Shrink,
    Task,
    WorkerConfig,
    WorkerId,
)
from potluck.loader.workers.status import IDLE
from potluck.machine.forks import Descriptor
from potluck.machine.linux import die_with_parent, keep_freed_memory, process_descriptor, return_freed_memory
from potluck.machine.memory import anonymous_memory
from potluck.patches import collate
from potluck.protocol.wire import Wire, wait

Order = Task | NewEpoch | Restore | Retire | Shrink

GRACE_S = 5.0  # To finish the sample in hand, which may be writing a file. torch allows the same.
_WATCH_S = 0.2
_IDLE_S = 1.0  # After so long, making its buffers again costs a worker little beside the wait.
_RETRY_S = 0.01
_THRIFT_S = 0.003


def main(hire: WorkerId, briefs: list[WorkerConfig], sock: socket.socket) -> None:
    """The brief comes in a list so that the process object doesn't keep the dataset alive to the very end."""
    work(hire, lambda: Worker(hire, briefs.pop(), Wire(sock).closed_in_children()))


def work(hire: WorkerId, make_worker: Callable[[], "Worker"]) -> None:
    gc.freeze()  # Collecting would visit, and so copy, every page of objects inherited from the trainer.
    if hire.is_tied:  # Its listener can't act while a sample holds the interpreter's lock.
        die_with_parent()
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        make_worker().run()
    except (KeyboardInterrupt, Cancelled):
        pass
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        torch_worker._worker_info = None


def act_as_worker(dataset: Any, number: int, count: int, base_seed: int, seed_offset: int) -> None:
    """Give this process the threads, the seeds and the `get_worker_info` of one of torch's workers."""
    torch.set_num_threads(1)
    if set_opencv_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        set_opencv_threads(0)
    keep_freed_memory()
    seed = base_seed + seed_offset
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(base_seed, seed_offset))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


@contextlib.contextmanager
def _sending() -> Iterator[None]:
    """Linux counts an account's unreceived descriptors against `ulimit -n`. A refused frame stays queued."""
    try:
        yield
    except ConnectionError:
        raise Cancelled from None
    except OSError as error:
        if error.errno != errno.ETOOMANYREFS:
            raise
        time.sleep(_RETRY_S)


class Worker:
    _leaves_marks = True

    def __init__(self, hire: WorkerId, brief: WorkerConfig, wire: Wire) -> None:
        self._number, self._seed_offset = hire.number, hire.seed_offset
        self._brief = dataclasses.replace(brief, ticket=hire.ticket)
        self._slate = brief.statuses[hire.number]
        self._wire = wire
        self._stock = WorkerBuffers(brief.prefetch_factor)
        self._stacker = Stacker(self._stock)
        self._fetcher = Fetcher(brief.dataset, brief.fetch_options, self._stacker)
        self._fetcher.place = self._slate.place
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._where = f"in DataLoader worker process {hire.number}"
        self._start_error: ExceptionWrapper | None = None
        self._ran_dry = False
        self._idle_at = math.inf  # When it is to give back its spare memory.

    def run(self) -> None:
        threading.Thread(target=self._listen, name="potluck-listener", daemon=True).start()
        try:
            self._serve()
        finally:  # A thread of the user's may hold up the exit, and the loader would wait for ever.
            self._fetcher.cancelled = True

    def _serve(self) -> None:
        self._set_up()
        purse = throttle.PrefetchThrottle(self._stock, self._brief.statuses, self._brief.worker_count)
        while (order := self._inbox.get()) is not None and not self._fetcher.cancelled:
            if isinstance(order, NewEpoch):
                self._start_epoch(order)
            elif isinstance(order, Restore):
                self._restore(order.mark)
            elif isinstance(order, Shrink):
                self._shrink(order)
            elif isinstance(order, Task) and not self._ran_dry:
                counters = Counters()
                while purse.must_wait(order.number) and not self._fetcher.cancelled:
                    counters.warn(throttle.NOTICE)
                    time.sleep(_THRIFT_S)
                self._answer(order, counters)

    def _set_up(self) -> None:
        brief = self._brief
        self._slate.resident = anonymous_memory()
        torch._C._set_worker_signal_handlers()
        torch.multiprocessing._set_thread_name("pt_data_worker")
        act_as_worker(brief.dataset, self._number, brief.worker_count, brief.base_seed, self._seed_offset)
        collate.install(self._stacker.stack)
        self._seed_pipe(brief.pipe_seed)
        self._fetcher.use_pool(brief.ticket)
        try:
            if isinstance(brief.dataset, IterDataPipe | MapDataPipe):
                ranks, rank = brief.fetch_options.ranks
                apply_sharding(brief.dataset, brief.worker_count * ranks, self._number * ranks + rank)
            if brief.init_fn is not None:
                brief.init_fn(self._number)
            self._fetcher.resume(brief.checkpoints.get(self._number))
        except Exception:
            self._start_error = ExceptionWrapper(where=self._where)
        self._slate.place[0] = IDLE

    def _restore(self, mark: WorkerCheckpoint | None) -> None:
        if mark is None:
            return
        # Its next answer tells all, not only what changes.
        self._fetcher.tracker = CheckpointTracker(self._brief.dataset, self._brief.fetch_options.is_stream)
        try:
            self._fetcher.resume(mark)
        except Exception:
            self._start_error = ExceptionWrapper(where=self._where)

    def _start_epoch(self, order: NewEpoch) -> None:
        self._ran_dry, self._start_error = False, None
        self._fetcher.use_pool(order.ticket)
        try:
            self._seed_pipe(order.pipe_seed)
            self._fetcher.start_epoch()
        except Exception:
            self._start_error = ExceptionWrapper(where=self._where)

    def _shrink(self, order: Shrink) -> None:
        for number in order.kept:
            self._stock.drop(number)
        self._stock.drop_spares()
        return_freed_memory()

    def _seed_pipe(self, seed: int | None) -> None:
        if seed is not None:
            apply_random_seed(self._brief.dataset, torch.Generator().manual_seed(seed))

    def _answer(self, task: Task, counters: Counters) -> None:
        self._slate.note(task.number, WHOLE)
        self._idle_at = math.inf
        error = self._start_error
        parcel: PackedBatch | None = None
        files: list[Descriptor] = []
        samples, seeds, self._fetcher.skipper = 0, None, None
        self._fetcher.clock.start()
        try:
            if error is None:
                indices, seeds, spares = pickle.loads(task.indices)
                batch, samples = self._fetcher.fetch(indices, seeds, spares, counters)
                parcel, files = pack(batch, self._stock)
                del batch  # Before the loader can free its buffers.
        except Exception as raised:
            self._ran_dry = isinstance(raised, StopIteration) and self._brief.fetch_options.is_stream
            error = None if self._ran_dry else NotedError(self._where, self._fetcher.note)
        if self._fetcher.clock.is_running:
            counters.timing = self._fetcher.clock.stop(samples)
        if error is not None:
            parcel, files = self._pack_error(error)
        if skips := self._fetcher.skips:
            skips.first.make_portable()
        changes = self._fetcher.tracker.changes(draws_matter=seeds is None) if self._leaves_marks else None
        answer = Reply(task.number, parcel, error is not None, samples, counters, None, changes, skips)
        self._hand_in(answer, files)
        self._idle_at = time.monotonic() + _IDLE_S
        self._slate.place[0] = IDLE

    def _hand_in(self, answer: Reply, files: list[Descriptor]) -> None:
        self._send(answer, files)

    def _send(self, message: object, files: Sequence[Descriptor] = ()) -> bool:
        """Returns whether it had to wait for the loader to read."""
        with _sending():
            self._wire.send(pickle.dumps(message), [file.fd for file in files])
        waits = bool(self._wire.unsent)
        while self._wire.unsent and not self._fetcher.cancelled:
            with _sending():
                self._wire.drain(None)
        return waits

    def _pack_error(self, error: Any) -> tuple[PackedBatch, list[Descriptor]]:
        try:
            return pack(error, self._stock)
        except (pickle.PicklingError, AttributeError):  # Its class is local to a function.
            error.exc_type = next(cls for cls in error.exc_type.__mro__ if cls.__module__ == "builtins")
            return pack(error, self._stock)

    def _deliver(self, order: Order | None) -> None:
        self._inbox.put(order)

    def _listen(self) -> None:
        """Takes tasks off the socket while a batch is being made, and ends the process if the loader goes."""
        parent, forked_by = process_descriptor(self._brief.parent_pid), os.getppid()
        if parent is None and not psutil.pid_exists(self._brief.parent_pid):
            os._exit(0)  # It went before anything here was watching.
        watched = [] if parent is None else [parent]
        weigh_at = 0.0
        with contextlib.suppress(OSError):
            while parent not in wait([], _WATCH_S, [self._wire.socket.fileno(), *watched]):
                for frame in self._wire.receive():
                    if isinstance(order := pickle.loads(frame.payload), FreedBuffers):
                        self._stock.free(order.buffers)  # Ahead of the queued tasks, which can use them.
                        if self._slate.place[0] == IDLE:
                            self._idle_at = time.monotonic() + _IDLE_S
                    else:
                        self._deliver(order)
                if (now := time.monotonic()) >= weigh_at:
                    self._slate.resident, weigh_at = anonymous_memory(), now + _WATCH_S
                if now >= self._idle_at:
                    self._idle_at = math.inf
                    self._deliver(Shrink())
                if os.getppid() != forked_by or self._fetcher.cancelled:
                    break
                self._fetcher.sweep()
        self._fetcher.cancelled = True
        self._deliver(None)
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline and os.getppid() == forked_by and not wait([], _WATCH_S, watched):
            pass
        os._exit(0)

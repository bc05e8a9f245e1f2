"""A worker process: set up as torch sets one up, it replies to each task in order."""

import contextlib
import errno
import gc
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

from potluck.context.counters import Counters
from potluck.context.torch_internals import torch_worker
from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.batches.packing import PackedBatch, pack
from potluck.loader.batches.stacking import Stacker
from potluck.loader.epoch.failures import NotedError
from potluck.loader.fetch.fetcher import WHOLE, Cancelled, Fetcher
from potluck.loader.state.checkpoints import CheckpointTracker, WorkerCheckpoint
from potluck.loader.workers import messages as m
from potluck.loader.workers import throttle
from potluck.loader.workers.repeated_draws import DrawWatcher
from potluck.loader.workers.status import IDLE
from potluck.loader.workers.upcoming import upcoming_indices
from potluck.machine.fault_points import reach
from potluck.machine.forks import Descriptor
from potluck.machine.linux import die_with_parent, keep_freed_memory, process_descriptor, return_freed_memory
from potluck.machine.memory import anonymous_memory
from potluck.machine.timeouts import timeouts
from potluck.patches import collate
from potluck.protocol.wire import Wire, wait

_WATCH_S = 0.2
_LISTEN_S = 0.01  # Between two of the listener's reads, or it would double the cost of a quick batch.
_RETRY_S = 0.01
_THROTTLED_S = 0.003


def act_as_worker(dataset: Any, number: int, count: int, base_seed: int, seed_offset: int) -> None:
    """Give this process the threads, the seeds and the `get_worker_info` of one of torch's workers."""
    torch.set_num_threads(1)
    if set_opencv_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
        set_opencv_threads(0)
    keep_freed_memory()
    seed = base_seed + seed_offset
    random.seed(seed)
    with _without_tracebacks():  # For each kind of device it formats the stack, reading every source file.
        torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(base_seed, seed_offset))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


class Worker:
    """A worker that gets its own tasks. While it makes a batch, a listener thread reads its socket."""

    def __init__(self, worker_id: m.WorkerId, config: m.WorkerConfig, sock: socket.socket) -> None:
        self._id, self._config, self._wire = worker_id, config, Wire(sock).closed_in_children()
        self._status = config.statuses[worker_id.number]
        self._buffers = WorkerBuffers(config.prefetch_factor)
        self._stacker = Stacker(self._buffers)
        self._fetcher = Fetcher(config.dataset, config.fetch_options, self._stacker)
        self._fetcher.place = self._status.place
        self._inbox: deque[m.Command] = deque()
        self._fetcher.ahead.upcoming = partial(upcoming_indices, self._inbox, config.fetch_options.batched)
        self._reading = threading.Lock()  # Held by the thread that reads the socket, or waits to.
        self._where = f"in DataLoader worker process {worker_id.number}"
        self._start_error: NotedError | None = None  # The reply to every task of the epoch.
        self._counters = Counters()  # For the next reply.
        self._end_of_stream = False
        self._draws: DrawWatcher | None = None
        self._used_at: float | None = None  # When it last had work, unless it has freed memory since.

    @classmethod
    def main(cls, worker_id: m.WorkerId, configs: list[m.WorkerConfig], *sockets: socket.socket) -> None:
        """Prepare this process and run a worker in it, until Ctrl-C or the loader's end.

        The config comes in a list, so that the process object doesn't keep the dataset alive.
        """
        reach("worker forked")
        gc.freeze()  # Collecting would visit, and so copy, every page of objects inherited from the trainer.
        if worker_id.dies_with_parent:  # The listener can't act while a sample holds the interpreter's lock.
            die_with_parent()
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            cls(worker_id, configs.pop(), *sockets).run()
        except (KeyboardInterrupt, Cancelled):
            pass
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            torch_worker._worker_info = None

    def run(self) -> None:
        threading.Thread(target=self._listen, name="potluck-listener", daemon=True).start()
        try:
            self._set_up()
            self._serve()
        finally:  # A thread of the user's may hold up the exit, and the loader would wait for ever.
            self._fetcher.cancelled = True

    def _serve(self) -> None:
        limit = throttle.PrefetchThrottle(self._buffers, self._config.statuses, self._config.worker_count)
        while not self._fetcher.cancelled:
            if not self._inbox or self._buffers.last_batch:  # Buffers may have come back.
                self._wait()
            if isinstance(command := self._inbox.popleft() if self._inbox else None, m.NewEpoch):
                self._start_epoch(command)
            elif isinstance(command, m.Restore) and command.checkpoint is not None:
                self._restore(command.checkpoint)
            elif isinstance(command, m.Shrink):
                self._shrink(command)
            elif isinstance(command, m.Task) and not self._end_of_stream:
                while (
                    self._buffers.last_batch
                    and limit.must_wait(command.number)
                    and not self._fetcher.cancelled
                ):
                    self._counters.warn(throttle.NOTICE)
                    time.sleep(_THROTTLED_S)
                reply, files = self._make_reply(command, with_checkpoint=True)
                self._send(tuple(reply), files)
                del reply, files
                self._status.place[0] = IDLE

    def _set_up(self) -> None:
        reach("worker setting up")
        config, number = self._config, self._id.number
        self._status.resident[0] = anonymous_memory()
        torch._C._set_worker_signal_handlers()
        torch.multiprocessing._set_thread_name("pt_data_worker")
        act_as_worker(config.dataset, number, config.worker_count, config.base_seed, self._id.seed_offset)
        collate.install(self._stacker.stack)
        self._seed_pipe(config.pipe_seed)
        self._fetcher.use_pool(self._id.ticket)
        try:
            if isinstance(config.dataset, IterDataPipe | MapDataPipe):
                ranks, rank = config.fetch_options.ranks
                apply_sharding(config.dataset, config.worker_count * ranks, number * ranks + rank)
            if config.init_fn is not None:
                config.init_fn(number)
            self._fetcher.resume(config.checkpoints.get(number))
        except Exception:
            self._start_error = NotedError(self._where)
        if number < 2 <= config.worker_count:  # Two are enough to compare.
            roots = {"info.dataset": config.dataset, "collate_fn": config.fetch_options.collate_fn}
            self._draws = DrawWatcher(roots, config.fetch_options.is_stream)
        self._status.place[0] = IDLE

    def _restore(self, checkpoint: WorkerCheckpoint) -> None:
        # With a new tracker, the next reply holds the whole checkpoint and not only what has changed.
        self._fetcher.tracker = CheckpointTracker(self._config.dataset, self._config.fetch_options.is_stream)
        try:
            self._fetcher.resume(checkpoint)
        except Exception:
            self._start_error = NotedError(self._where)

    def _start_epoch(self, epoch: m.NewEpoch) -> None:
        self._end_of_stream, self._start_error = False, None
        self._fetcher.use_pool(epoch.ticket)
        try:
            self._seed_pipe(epoch.pipe_seed)
            self._fetcher.start_epoch()
        except Exception:
            self._start_error = NotedError(self._where)

    def _shrink(self, command: m.Shrink) -> None:
        for number in command.kept:
            self._buffers.drop(number)
        self._buffers.drop_unused()
        return_freed_memory()

    def _seed_pipe(self, seed: int | None) -> None:
        if seed is not None:
            apply_random_seed(self._config.dataset, torch.Generator().manual_seed(seed))

    def _make_reply(self, task: m.Task, with_checkpoint: bool) -> tuple[m.Reply, list[Descriptor]]:
        """Make and pack a task's batch or error. Return the reply, and the descriptors of any new buffers."""
        self._status.begin(task.number, WHOLE)
        error, counters = self._start_error, self._counters
        packed: PackedBatch | None = None
        files: list[Descriptor] = []
        samples, seeds, self._fetcher.skipper = 0, None, None
        self._fetcher.clock.start()
        try:
            if error is None:
                indices, seeds, replacements = pickle.loads(task.indices)
                batch, samples = self._fetcher.fetch(indices, seeds, replacements, counters)
                packed, files = pack(batch, self._buffers)
                del batch  # Before the loader can free its buffers.
        except Exception as raised:
            self._end_of_stream = isinstance(raised, StopIteration) and self._config.fetch_options.is_stream
            error = None if self._end_of_stream else NotedError(self._where, self._fetcher.note)
        counters.timing = self._fetcher.clock.stop(samples)
        if error is not None:
            error.make_portable()
            packed, files = pack(error, self._buffers)
        if skips := self._fetcher.skips:
            skips.first.make_portable()
        changes = self._fetcher.tracker.changes(draws_matter=seeds is None) if with_checkpoint else None
        if self._draws:
            counters.draws = self._draws.after_batch()
        counts = {}
        if any(vars(counters).values()):
            counts, self._counters = {name: it for name, it in vars(counters).items() if it}, Counters()
        failed = error is not None
        return m.Reply(task.number, packed and tuple(packed), failed, samples, counts, changes, skips), files

    def _send(self, message: object, files: Sequence[Descriptor] = ()) -> bool:
        """Send a message to the loader. Return whether that had to wait for the loader to read."""
        waits = False
        while not (waits and self._fetcher.cancelled):
            try:
                if waits:
                    self._wire.drain(None)
                else:
                    self._wire.send(pickle.dumps(message), [file.fd for file in files])
            except ConnectionError:
                raise Cancelled from None
            except (
                OSError
            ) as error:  # Unreceived descriptors count against `ulimit -n`. The frame stays queued.
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(_RETRY_S)
            if not self._wire.unsent:
                break
            waits = True
        self._used_at = time.monotonic()
        return waits

    def _wait(self, *also: int) -> None:
        """Read the socket. With an empty inbox, wait for it or `also`, and shrink if that is long."""
        with self._reading:
            left_s = self._used_at and self._used_at + timeouts.worker_idle_s - time.monotonic()
            if self._inbox or wait([self._wire], left_s, also):
                self._read()
            else:
                self._used_at = None
                self._inbox.append(m.Shrink())

    def _read(self) -> bool:
        """Put what has come into the inbox. Return whether that was any whole message."""
        try:
            frames = self._wire.receive()
        except OSError:
            raise Cancelled from None
        for frame in frames:
            if type(command := pickle.loads(frame.payload)) is list:
                self._buffers.free(command)  # Ahead of the queued tasks, which can use them.
                self._used_at = time.monotonic()
            else:
                self._inbox.append(m.Task._make(command) if type(command) is tuple else command)
        return bool(frames)

    def _listen(self) -> None:
        """Read commands while batches are being made, and end the process once the loader has gone."""
        torch.multiprocessing._set_thread_name("potluck-listen")  # A trial knows it by that name.
        parent, forked_by = process_descriptor(self._config.parent_pid), os.getppid()
        if parent is None and not psutil.pid_exists(self._config.parent_pid):
            os._exit(0)  # The trainer ended before anything here was watching.
        watched = [] if parent is None else [parent]
        measure_at = 0.0
        with contextlib.suppress(OSError, Cancelled):
            while parent not in wait([], _WATCH_S, [self._wire.socket.fileno(), *watched]):
                pauses = True
                if self._reading.acquire(blocking=False):
                    try:
                        pauses = self._read()  # Not within a long message, for which the loader waits.
                    finally:
                        self._reading.release()
                if (now := time.monotonic()) >= measure_at:
                    self._status.resident[0], measure_at = anonymous_memory(), now + _WATCH_S
                if os.getppid() != forked_by or self._fetcher.cancelled:
                    break
                self._fetcher.sweep()
                time.sleep(_LISTEN_S if pauses else 0)
        self._fetcher.cancelled = True
        deadline = time.monotonic() + timeouts.worker_exit_s
        while time.monotonic() < deadline and os.getppid() == forked_by and not wait([], _WATCH_S, watched):
            pass
        os._exit(0)

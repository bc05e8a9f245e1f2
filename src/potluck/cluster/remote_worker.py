"""A worker on another machine. It makes the samples that it is asked for, through that machine's pool."""

import contextlib
import gc
import importlib
import os
import pickle
import sys
import time
from collections.abc import Sequence

from potluck.client.home import Home
from potluck.client.job import Job
from potluck.cluster import bundle, serialise
from potluck.cluster.sample_maker import SampleMaker
from potluck.context.counters import Counters
from potluck.loader.epoch.failures import summary
from potluck.loader.fetch.fetcher import WHOLE
from potluck.loader.workers.worker import act_as_worker
from potluck.protocol import messages as m

_FIRST_SEED_OFFSET = 1 << 24  # Beyond those of local workers.


class RemoteWorker:
    """The body of an actor. Its methods return why they failed, as a clause that can follow "because"."""

    def __init__(self) -> None:
        self._maker: SampleMaker | None = None
        self._job: Job | None = None
        self._job_is_for = ""
        self._length = self._serial = 0
        self._epoch: int | None = None

    def load(self, packed: bytes, serial: int) -> str | None:
        self.unload()
        self._serial = serial
        given: bundle.DatasetBundle = pickle.loads(packed)
        for name in given.versions.keys() & bundle.FOUNDATIONS:
            importlib.import_module(name)
        if not gc.get_freeze_count():  # Or each collection in `unload` would take half a second.
            gc.freeze()
        sys.path[:0] = [folder for folder in given.module_path if folder not in sys.path]
        with contextlib.suppress(OSError):  # It matters only if the dataset's paths are relative.
            os.chdir(given.folder)
        if reason := bundle.other_version(given, bundle.FOUNDATIONS) or bundle.other_files(given):
            return reason
        try:
            dataset, init_fn = pickle.loads(given.code)
            number = serial % given.worker_count
            act_as_worker(dataset, number, given.worker_count, given.base_seed, _FIRST_SEED_OFFSET + serial)
            if init_fn is not None:
                init_fn(number)
        except Exception as error:
            return f"the dataset can't be set up there ({summary(error)})"
        if reason := bundle.other_version(given, bundle.LIBRARIES):
            return reason
        if not given.is_pooled or given.hint != self._job_is_for:
            self._job = Job(Home.from_environment(), given.hint, given.memory) if given.is_pooled else None
        self._job_is_for = given.hint if given.is_pooled else ""
        self._maker, self._length, self._epoch = SampleMaker(dataset, given.batched), given.length, None
        return None

    def unload(self) -> None:
        """Drop the dataset. Some libraries, such as LMDB, refuse to open a file that is still open."""
        if self._maker:
            self._maker.use_pool(None)
            self._maker = None
            act_as_worker(None, 0, 1, 0, 0)
            gc.collect()

    def probe(self, packed: bytes, task: bytes) -> tuple[str | None, str | None]:
        """Try a task. Return why it failed, and any file not found, which may be missing everywhere."""
        try:
            if reason := self.load(packed, 0):
                return reason, None
            assert self._maker is not None
            try:
                serialise.packed(self._maker.make(task, [WHOLE], Counters()))
            except FileNotFoundError as error:
                return f"it lacks a file ({summary(error)})", error.filename
            except ImportError as error:
                return f"it lacks a module ({summary(error)})", None
            except Exception:  # A bad sample is no fault of the node's.
                return None, None
            return bundle.other_version(pickle.loads(packed), bundle.LIBRARIES), None
        finally:
            self.unload()

    def make(
        self, task: bytes, positions: Sequence[int], size: int, epoch: int, serial: int
    ) -> tuple[memoryview | None, int, float, str | None]:
        """Return the serialised samples, their count, the time taken, and why any others are missing."""
        if self._maker is None or serial != self._serial:  # Ray may drop one call and deliver the next.
            raise RuntimeError("it has not loaded the dataset that the task is for")
        if self._job and epoch != self._epoch:
            self._maker.use_pool(self._job.begin_epoch(m.EpochBegan(length=self._length)))
        self._epoch, began, counters = epoch, time.monotonic(), Counters()
        samples, problem, some = {}, None, [positions]
        while some:
            try:
                samples.update(self._maker.make(task, tried := some.pop(), counters))
            except Exception as error:
                problem = f"a sample raised there ({summary(error)})"
                some += [[position] for position in tried] if len(tried) > 1 else []
        count = size if WHOLE in samples else len(samples)
        counters.chains, counters.sample_digests = [], []
        try:
            packed = serialise.packed((samples, count, counters)) if samples else None
        except Exception as error:
            packed, count, problem = None, 0, f"a sample can't be sent from there ({summary(error)})"
        if self._job:
            self._job.count(count)
        return packed, count, time.monotonic() - began, problem

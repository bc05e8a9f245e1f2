"""Iterating with `num_workers=0`: in the caller's thread, into ordinary memory."""

from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from potluck.context.counters import Counters
from potluck.context.torch_internals import untraced
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.epoch.failures import add_note
from potluck.loader.epoch.seeding import generators_restored
from potluck.loader.fetch.fetcher import Fetcher
from potluck.loader.iterator import BaseIterator
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.workers.pinning import pin


class LocalIterator(BaseIterator):
    """The iterator that fetches each batch when it is asked for."""

    _unmeasured = 0  # How many batches are to go without the clock.

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime) -> None:
        super().__init__(config, runtime)
        if config.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        self._transfer = runtime.transfer(config)
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self._dataset, *self._fetch_options.ranks)
        self._fetcher = Fetcher(self._dataset, self._fetch_options)
        self._fetcher.history, self._fetcher.clock = runtime.decode_history, runtime.clock
        self._fetcher.ahead.go_on_resting(runtime.read_ahead_rests_until)
        self._counters = Counters()
        self._fetcher.use_pool(self._begin_epoch(config))
        self._fetcher.loaded = self._history.stream_state
        self._fetcher.resume(self._checkpoints.consumed.get(0))
        self._history.stream_state = self._fetcher.loaded
        self._start_tasks(config, self._sampler_iter)
        if self._fetch_options.is_stream:
            self._progress.tracker = self._fetcher.tracker

    @untraced
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        """Start another epoch, as torch's method of this name does."""
        config = LoaderConfig.of(loader)
        self._start_sampler(config)
        self._seed_pipe(config)
        self._fetcher.use_pool(self._begin_epoch(config))
        self._fetcher.start_epoch()
        self._start_tasks(config, self._sampler_iter)

    def _next_batch(self) -> tuple[Any, int]:
        counters, samples, clock = self._counters, 0, self._fetcher.clock
        self._unmeasured -= 1
        if is_measured := self._unmeasured < 0:
            clock.start()
        try:
            batch, samples = self._fetch(counters)
        except StopIteration:
            self._fetcher.use_pool(None)
            self._runtime.read_ahead_rests_until = self._fetcher.ahead.rests_until
            self._finish_epoch()
            raise
        finally:
            if is_measured:
                counters.timing = clock.stop(samples)
                # A stream may wait just once in a pass, so all of its batches are measured.
                self._unmeasured = 0 if self._fetch_options.is_stream else clock.batches_to_skip()
            if any(vars(counters).values()):  # Otherwise they serve the next batch too.
                self._counters = Counters()
                self._metrics.add_counters(counters)
        if self._pin_memory and not (self._transfer and self._transfer.is_async):  # That one pins by itself.
            batch = pin(batch)
        return (self._transfer.move(batch) if self._transfer else batch), samples

    def _fetch(self, counters: Counters) -> tuple[Any, int]:
        """Fetch the next task's batch. One that is interrupted, as by Ctrl-C, does not count as delivered."""
        number, (indices, seeds, replacements) = self._tasks.next()
        try:
            if seeds:
                with generators_restored():
                    batch, samples = self._fetcher.fetch(indices, seeds, replacements, counters)
            else:
                batch, samples = self._fetcher.fetch(indices, None, replacements, counters)
        except Exception as error:
            self._count_delivery(number, 0)
            if not isinstance(error, StopIteration):
                add_note(error, self._fetcher.note)
            raise
        self._count_delivery(number, samples)
        return batch, samples

    def _count_delivery(self, number: int | None, samples: int) -> None:
        self._progress.deliver(number)
        if self._fetcher.skipper and (skips := self._fetcher.skips):
            self._metrics.skipped.add(skips, samples)

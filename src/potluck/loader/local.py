"""Iterating with `num_workers=0`: in the caller's thread, into ordinary memory."""

import contextlib
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from potluck.context.counters import Counters
from potluck.context.torch_internals import untraced
from potluck.loader.account import Account
from potluck.loader.epoch.failures import add_note
from potluck.loader.epoch.seeding import generators_restored
from potluck.loader.fetch.fetcher import Fetcher
from potluck.loader.iterator import BaseIterator
from potluck.loader.workers.pinning import pin


class LocalIterator(BaseIterator):
    def __init__(self, loader: Any, account: Account) -> None:
        super().__init__(loader, account)
        if loader.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        self._transfer = account.transfer(loader)
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self._dataset, *self._recipe.ranks)
        self._fetcher = Fetcher(self._dataset, self._recipe)
        self._fetcher.history = account.decode_history
        self._fetcher.use_pool(self._begin_epoch(loader))
        self._fetcher.loaded = account.loaded
        self._fetcher.resume(self._marks.consumed.get(0))
        account.loaded = self._fetcher.loaded
        self._start_tasks(loader, self._sampler_iter)
        if self._recipe.is_stream:
            self._progress.trail = self._fetcher.trail

    @untraced
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start another epoch, as torch's method of this name does."""
        self._start_sampler(loader)
        self._seed_pipe(loader)
        self._fetcher.use_pool(self._begin_epoch(loader))
        self._fetcher.start_epoch()
        self._start_tasks(loader, self._sampler_iter)

    def _next_batch(self) -> tuple[Any, int]:
        counters, samples, clock = Counters(), 0, self._fetcher.clock
        clock.start()
        try:
            batch, samples = self._fetch(counters)
        except StopIteration:
            self._fetcher.use_pool(None)
            self._finish_epoch()
            raise
        finally:
            if clock.is_running:
                counters.timing = clock.stop(samples)
            self._account.add(counters)
        if self._transfer and self._transfer.is_async:
            return self._transfer.move(batch), samples
        batch = pin(batch) if self._pin_memory else batch
        return (self._transfer.move(batch) if self._transfer else batch), samples

    def _fetch(self, counters: Counters) -> tuple[Any, int]:
        """A fetch that is interrupted, as by Ctrl-C, does not count as delivered."""
        number, (indices, seeds, spares) = self._tasks.next()
        try:
            with generators_restored() if seeds else contextlib.nullcontext():
                batch, samples = self._fetcher.fetch(indices, seeds, spares, counters)
        except Exception as error:
            self._account_for(number, 0)
            if not isinstance(error, StopIteration):
                add_note(error, self._fetcher.note)
            raise
        self._account_for(number, samples)
        return batch, samples

    def _account_for(self, number: int | None, samples: int) -> None:
        self._progress.deliver(number)
        if skips := self._fetcher.skips:
            self._account.losses.add(skips, samples)

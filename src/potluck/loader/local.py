"""Iterating with `num_workers=0`: in the caller's thread, into ordinary memory."""

import contextlib
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from potluck.loader.account import Account
from potluck.loader.fetcher import Fetcher
from potluck.loader.iterator import BaseIterator
from potluck.loader.pinning import pin
from potluck.loader.seeding import generators_restored
from potluck.steps.tally import Tally


class LocalIterator(BaseIterator):
    def __init__(self, loader: Any, account: Account) -> None:
        super().__init__(loader, account)
        if loader.timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            apply_sharding(self._dataset, *self._recipe.ranks)
        self._fetcher = Fetcher(self._dataset, self._recipe)
        self._fetcher.use_pool(self._begin_epoch(loader))
        self._fetcher.start_epoch()
        account.start(self._epoch, self._sampler_iter)

    def _next_batch(self) -> tuple[Any, int]:
        tally = Tally()
        try:
            indices, seeds = self._epoch.next_task()
            with generators_restored() if seeds else contextlib.nullcontext():
                batch, samples = self._fetcher.fetch(indices, seeds, tally)
        except StopIteration:
            self._fetcher.use_pool(None)
            self._finish_epoch()
            raise
        finally:
            self._account.add(tally)
        return (batch if self._pin_device is None else pin(batch)), samples

"""What a loader keeps from one epoch to the next."""

from typing import Any, cast

from torch.utils.data import DataLoader

from potluck.client.home import Home
from potluck.client.store import Ticket
from potluck.context.decode_history import DecodeHistory
from potluck.loader.autoscale.autoscaler import Autoscaler
from potluck.loader.batches.transfer import Transfer, resolved
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.options import checked_device, checked_share
from potluck.loader.epoch.history import EpochHistory
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.epoch.plan import Epoch
from potluck.loader.fetch.timing import BatchTimer
from potluck.loader.remote import TaskSender
from potluck.loader.session import ServerSession
from potluck.loader.stats import LoaderMetrics
from potluck.machine.sizes import Size


class LoaderRuntime:
    """The owner of a loader's long-lived parts. A copied or pickled one starts afresh, as another job."""

    def __init__(self, home: Home, memory: Size | None) -> None:
        self.metrics = LoaderMetrics()
        self.session = ServerSession(home, memory, self.metrics)
        self.history = EpochHistory()
        # For the epochs without workers.
        self.decode_history, self.clock = DecodeHistory(), BatchTimer(owns_process=False)
        self.read_ahead_rests_until = 0.0
        # These are made at their first use.
        self._autoscaler: Autoscaler | None = None
        self._transfer: Transfer | None = None
        self._numbering: SampleNumbering | None = None
        self.sender: TaskSender | None = None  # The latest iterator's, for `stats` and for the next iterator.
        self._has_shared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRuntime, (self.session.home, self.session.memory)

    def autoscaler(self, config: LoaderConfig) -> Autoscaler:
        if self._autoscaler is None:
            self._autoscaler = Autoscaler(self.session.home.folder, max(1, config.prefetch_factor))
        return self._autoscaler

    def transfer(self, config: LoaderConfig) -> Transfer | None:
        """Return what moves batches to the loader's device, if it has one. This may start CUDA."""
        if (device := checked_device(config.device)) is None:
            return None
        device = resolved(device)
        if self._transfer is None or self._transfer.device != device:
            self._transfer = Transfer(device)
        return self._transfer

    def numbering(self, dataset: Any) -> SampleNumbering:
        self._numbering = self._numbering or SampleNumbering(dataset)
        return self._numbering

    def begin_epoch(
        self, config: LoaderConfig, base_seed: int, rank: int, autoscaler: Autoscaler | None
    ) -> tuple[Epoch, Ticket | None]:
        """Plan the next epoch and announce it to the server. Return it with the ticket to the pool."""
        share = checked_share(config.share)
        # A cluster numbers the samples too, which must not change how `share="none"` counts them.
        self._has_shared |= share != "none"
        samples = self.numbering(config.dataset) if self._has_shared else SampleNumbering(())
        seed, depth = self.history.next_seed(base_seed), autoscaler.controller.depth if autoscaler else None
        epoch = Epoch(config, share, samples, seed, base_seed, rank, depth)
        ticket = self.session.begin_epoch(epoch.announcement(), samples.hint, shares=share != "none")
        # Only now, so that the start of a server does not count as the epoch's time.
        self.metrics.begin_epoch(config, epoch, ticket is not None, autoscaler)
        return epoch, ticket


def runtime_of(loader: DataLoader[Any]) -> LoaderRuntime:
    """Return the runtime of one of Potluck's loaders, for code that can't import their class."""
    return cast(LoaderRuntime, vars(loader)["_runtime"])

"""A loader's job on the server: joining it, announcing epochs and reporting progress."""

import time

from potluck.client.home import Home
from potluck.client.job import Job
from potluck.client.store import Ticket
from potluck.loader.stats import LoaderMetrics
from potluck.machine import forks
from potluck.machine.environment import keep_s
from potluck.machine.sizes import Size
from potluck.machine.timeouts import timeouts
from potluck.protocol.messages import EpochBegan

_PROFILE_S = 1.0  # Between two profiles that are sent within an epoch.


class ServerSession:
    """One loader's connection to the server. `job` is None while the loader uses no pool."""

    def __init__(self, home: Home, memory: Size | None, metrics: LoaderMetrics) -> None:
        self.home, self.memory, self._metrics = home, memory, metrics
        self.job: Job | None = None
        self._pool_uses = 0  # Before the latest epoch.
        self._reported_samples = 0
        self._profile_at = self._final_profile_at = 0.0

    def reset_after_fork(self) -> None:
        self.job = None

    def begin_epoch(self, epoch: EpochBegan, dataset_hint: str, shares: bool) -> Ticket | None:
        """Announce an epoch, joining or starting the server if need be. Return the ticket to the pool."""
        if not shares or (self.memory and not self.memory.amount):
            self.job = None
        elif self.job is None:
            self.job = Job(self.home, dataset_hint, self.memory, keep_s())
            forks.reset_in_children(self)
        counters = self._metrics.counters
        last, self._pool_uses = self._pool_uses, counters.decoded + counters.reused + counters.computed
        return self.job.begin_epoch(epoch, was_idle=last == self._pool_uses) if self.job else None

    def report(self, with_profile: bool | None = None) -> None:
        """Update the metrics and tell the server of new samples. By default, send a profile if one is due."""
        metrics, now = self._metrics, time.monotonic()
        if job := self.job:
            job.count(metrics.samples - self._reported_samples)
        self._reported_samples = metrics.samples
        metrics.update()
        is_due = now >= self._profile_at if with_profile is None else with_profile
        if job and is_due and (profile := metrics.profile()):
            job.send_profile(profile)
            self._profile_at = now + _PROFILE_S

    def finish_epoch(self) -> None:
        now = time.monotonic()
        self.report(with_profile := now >= self._final_profile_at)
        if with_profile:  # Not for each of many short epochs.
            self._final_profile_at = now + timeouts.metrics_update_s
        if job := self.job:
            job.finish_epoch()

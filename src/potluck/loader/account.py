"""A loader's totals, and its job on the server."""

from typing import Any

from potluck.client.home import Home
from potluck.client.job import Job
from potluck.client.store import Ticket
from potluck.loader.hints import dataset_hint
from potluck.machine import forks
from potluck.machine.notices import say_once
from potluck.machine.sizes import Size
from potluck.steps.tally import Tally


class Account:
    """A copy of a loader, pickled or forked, is a job of its own."""

    def __init__(self, home: Home, memory: Size | None) -> None:
        self._home, self._memory = home, memory
        self._job: Job | None = None
        self.tally = Tally()
        self.samples = 0
        self.waited_s = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Account, (self._home, self._memory)

    def disown(self) -> None:
        self._job = None

    def begin_epoch(self, dataset: Any, share: str) -> Ticket | None:
        if share == "none" or (self._memory and not self._memory.amount):
            self._job = None
            return None
        if self._job is None:
            self._job = Job(self._home, dataset_hint(dataset), self._memory)
            forks.disown_in_children(self)
        return self._job.begin_epoch()

    def add(self, tally: Tally) -> None:
        self.tally.add(tally)
        for text in tally.warnings:
            say_once(text, text)

    def count(self, samples: int) -> None:
        self.samples += samples
        if job := self._job:
            job.count(samples)

    def finish_epoch(self) -> None:
        if job := self._job:
            job.finish_epoch()

"""A loader's membership of the server. Whatever goes wrong, the job carries on alone and says so once."""

import os
import shlex
import sys
import time

from potluck.client.home import Home
from potluck.client.launch import launch
from potluck.client.link import NO_SERVER, Link
from potluck.client.store import Ticket
from potluck.machine.memory import available_memory
from potluck.machine.notices import say_once
from potluck.machine.sizes import Size, format_size
from potluck.protocol import messages as m

DEFAULT_MEMORY = Size(25, percent=True)

_JOIN_S = 2.0
_RETRY_S = 30.0  # After a failure to join, so that short epochs don't each pay for another.
_REPORT_S = 0.25
_MOST_LAUNCHES = 2
_MOST_OF_AVAILABLE = 0.9  # The pool can't be swapped out or reclaimed, so it must leave the jobs something.


class Job:
    def __init__(self, home: Home, dataset: str, memory: Size | None) -> None:
        self._home = home
        self._dataset = dataset
        self._memory = memory
        self._name = ""
        self._link: Link | None = None
        self._welcomed = False
        self._retry_at = 0.0
        self._unreported = 0
        self._report_at = 0.0

    def begin_epoch(self) -> Ticket | None:
        """What this epoch's workers need to reach the pool, or None if there is no server."""
        self._hear_server(0)
        if self._link is None and time.monotonic() >= self._retry_at:
            try:
                self._join()
            except OSError as error:
                self._retry_at = time.monotonic() + _RETRY_S
                _say_alone(str(error))
        self._send(m.EpochBegan())
        return Ticket(self._home, self._name, self._dataset, self._welcomed) if self._link else None

    def count(self, samples: int) -> None:
        self._unreported += samples
        if time.monotonic() >= self._report_at:
            self._report()

    def finish_epoch(self) -> None:
        self._report()
        self._send(m.EpochFinished())

    def _report(self) -> None:
        samples, self._unreported = self._unreported, 0
        self._report_at = time.monotonic() + _REPORT_S
        self._send(m.Report(samples=samples))

    def _send(self, request: m.Request) -> None:
        if (link := self._link) is None:
            return
        try:
            link.report(request) if isinstance(request, m.Report) else link.send(request)
        except OSError:
            self._link = None
            say_once(
                "lost", "the server has gone. This job runs alone, and starts another at its next epoch."
            )

    def _join(self) -> None:
        deadline = time.monotonic() + _JOIN_S
        memory, setting = self._pool_size(), str(self._memory or DEFAULT_MEMORY)
        command = shlex.join(sys.argv)[:1000].encode(errors="replace").decode()
        launches = 0
        while launches < _MOST_LAUNCHES or time.monotonic() < deadline:
            try:
                link = Link(self._home)
                self._name = os.urandom(8).hex()
                link.send(m.Join(self._name, self._dataset, os.getpid(), command, memory, setting))
            except (*NO_SERVER, ConnectionError):
                if launches < _MOST_LAUNCHES and launch(self._home, memory, setting):
                    launches += 1
                elif launches == _MOST_LAUNCHES or time.monotonic() >= deadline:
                    break
                else:
                    time.sleep(0.01)
                continue
            self._link, self._welcomed = link, False
            self._hear_server(_JOIN_S)
            if self._link is not None:
                if not self._welcomed:
                    _say_alone(f"it has not answered in {_JOIN_S:g} seconds")
                return
            if time.monotonic() >= deadline:
                break
        raise OSError(f"it did not start; see {self._home.path('log')}")

    def _hear_server(self, patience_s: float) -> None:
        """Take the server's welcome if it has come, and notice if the server has gone."""
        try:
            answer = self._link.receive(patience_s) if self._link else None
        except OSError:
            self._link = None
            return
        if answer and isinstance(welcome := answer[0], m.Welcome):
            self._welcomed = True
            if self._memory and str(self._memory) != welcome.memory_setting:
                say_once(
                    "memory",
                    f"other jobs are using a pool of {format_size(welcome.memory)}, which this job shares. "
                    "POTLUCK_MEMORY takes effect when a job starts with no other running.",
                )

    def _pool_size(self) -> int:
        available = available_memory()
        wanted, most = (self._memory or DEFAULT_MEMORY).of(available), int(available * _MOST_OF_AVAILABLE)
        if wanted > most:
            say_once(
                "too much",
                f"POTLUCK_MEMORY asks for {format_size(wanted)}, but {format_size(available)} is available. "
                f"A new pool gets {format_size(most)}.",
            )
        return min(wanted, most)


def _say_alone(reason: str) -> None:
    say_once("alone", f"can't reach the server ({reason}). This job runs alone, with the same batches.")

"""A loader's connection to the server. Whatever goes wrong, the job carries on alone and warns once."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator

from msgspec.structs import replace

from potluck.client.connection import NO_SERVER, DeniedError, ServerConnection
from potluck.client.home import Home
from potluck.client.launch import launch
from potluck.client.store import Ticket, warn_of_pool_failure
from potluck.machine.environment import DEFAULT_KEEP_S
from potluck.machine.linux import largest_file
from potluck.machine.memory import available_memory, rooms
from potluck.machine.notices import say_once
from potluck.machine.sizes import Size, format_size
from potluck.machine.timeouts import timeouts
from potluck.protocol import messages as m
from potluck.protocol.profile import Profile

DEFAULT_MEMORY = Size(25, percent=True)

_RETRY_S = 30.0  # After a failure to join, so that short epochs don't each pay for another.
_MOST_IDLE_EPOCHS = 4  # In a row with no use for the pool. Later ones are announced no oftener than reports.
_MOST_UNGRANTED = 8  # Demands in a row, after which the server is taken to be paused.
_MOST_LAUNCHES = 3
_PLAIN_EPOCH = m.EpochBegan()
_ORDER_PART = m.MAX_FRAME // 2
_MOST_OF_AVAILABLE = 0.9  # The pool can't be swapped out or reclaimed, so it must leave the jobs something.

_PAUSED = (
    "the server is not answering; it may be paused. This job runs alone until it does, with the same batches."
)
_STOPPED = "the server was stopped. This job starts another at its next epoch."
_LOST = "the server has gone, and its pool. Another is starting; the batches are the same."
_POOL_IS_CUT = "POTLUCK_MEMORY asks for {}, but {} is available. A new pool gets {}."
_POOL_DIFFERS = (
    "other jobs are using a pool of {}, which this job shares. "
    "POTLUCK_MEMORY takes effect when a job starts with no other running."
)
_ORDER_TOO_LARGE = (
    "this job keeps its own order, because the server has too little memory to share it. The server runs "
    "under the limit of the job that started it: run `potluck stop`, and start the largest job first."
)
_ORDER_WOULD_PAY = (
    "{} jobs read this dataset in their own orders, and have decoded each file {:.1f} times between them. "
    'With share="order" (or POTLUCK_SHARE=order) in each, that would be about once; the order of the samples '
    "would then differ from torch's."
)


class Job:
    """One loader as the server knows it. It joins, or starts, a server at its first epoch."""

    def __init__(self, home: Home, dataset: str, memory: Size | None, keep_s: float = DEFAULT_KEEP_S) -> None:
        self._home = home
        self._dataset = dataset
        self._memory, self._keep_s = memory, keep_s
        self._name = os.urandom(8).hex()  # Also on later servers, which its workers find by themselves.
        self._server: ServerConnection | None = None
        self._welcome: m.Welcome | None = None
        self._pending = 0  # Replies that the server has yet to send.
        self._overdue = False  # Whether it has been waited for in vain since it last caught up.
        self._retry_at = 0.0
        self._rejoin_at, self._rejoin_s = 0.0, timeouts.job_rejoin_s
        self._may_launch = True
        self._epoch: m.EpochBegan | None = None  # The one under way, if its workers have a ticket.
        self._idle_epochs = self._unannounced = 0
        self._announce_at = 0.0
        self._unreported = 0
        self._report_at = 0.0
        self._grant: m.Grant | None = None
        self._ungranted = 0
        self._next_round: dict[int, int] = {}  # For each seed that it has had, the first unused round.
        self.epochs = 0
        self.joins = 0
        self.round: m.Round | None = None  # The group's for this epoch, under `share="all"`.

    def begin_epoch(self, epoch: m.EpochBegan = _PLAIN_EPOCH, was_idle: bool = False) -> Ticket | None:
        """Announce an epoch, and return its workers' ticket to the pool, or None if there is no server.

        `was_idle`: the last epoch had no use for the pool. Waking the server would slow a short one.
        """
        self.epochs += 1
        self._idle_epochs = self._idle_epochs + 1 if was_idle and epoch.share == "exact" else 0
        if self._server and self._idle_epochs > _MOST_IDLE_EPOCHS and time.monotonic() < self._announce_at:
            self._unannounced += 1
            return self._ticket()
        epoch, self._unannounced = replace(epoch, unannounced=self._unannounced), 0
        self._announce_at = time.monotonic() + timeouts.job_report_s
        self.round = self._epoch = None
        if epoch.share == "all":
            self._next_round[epoch.seed] = epoch.round
        try:
            self._receive(0)
        except OSError:
            self._server = None
        self._may_launch = True
        if self._server is None and time.monotonic() >= self._retry_at:
            try:
                self._join()
            except OSError as error:
                self._run_alone(error)
        if self._server is None:
            return None
        with self._handling_loss():
            if isinstance(reply := self._announce(epoch), m.Round):
                self.round, epoch = reply, replace(epoch, seed=reply.seed, round=reply.number)
        self._epoch = epoch
        return self._ticket()

    def is_responsive(self) -> bool:
        """Return whether there is a server, and it has replied to every request."""
        if self._pending:
            with self._handling_loss():
                self._receive(0)
        return self._server is not None and not self._pending

    def send_order(self, samples: memoryview, size: int) -> None:
        """Send the 32-bit numbers of the samples that are left of this epoch."""
        with self._handling_loss():
            if server := self._server:
                for start in range(0, samples.nbytes, _ORDER_PART):
                    end = start + _ORDER_PART
                    server.send(m.OrderPart(size, bytes(samples.cast("B")[start:end]), end >= samples.nbytes))
                server.drain(timeouts.job_reply_s)

    def next_samples(self, count: int) -> bytes:
        """Return the samples that the server proposes next. Empty if it has none, or replies too late."""
        with self._handling_loss():
            if isinstance(reply := self._ask(m.AskSamples(count)), m.ProposedSamples):
                if reply.lacks_memory:
                    say_once("large order", _ORDER_TOO_LARGE)
                return reply.samples
        return b""

    def demand(self, demand: m.Demand) -> m.Grant | None:
        """Send a demand, and return the latest grant without waiting. None if the job is on its own."""
        with self._handling_loss():
            if server := self._server:
                server.report(demand)
                self._ungranted += 1
                self._receive(0)
        if self._server is None or self._ungranted > _MOST_UNGRANTED:
            self._grant = None
        return self._grant

    def count(self, samples: int) -> None:
        self._unreported += samples
        if (now := time.monotonic()) >= self._report_at:
            self._report()
            if self._server is None and self._epoch and now >= max(self._rejoin_at, self._retry_at):
                self._rejoin(self._epoch)

    def send_profile(self, profile: Profile) -> None:
        with self._handling_loss():
            if server := self._server:
                server.report(profile)

    def finish_epoch(self) -> None:
        if self._unannounced:
            return
        self._report()
        with self._handling_loss():
            if server := self._server:
                server.send(m.EpochFinished())

    def _announce(self, epoch: m.EpochBegan) -> m.Reply | None:
        """Send `EpochBegan`, and again if a slower job has taken a new server back to a used round."""
        reply = self._ask(epoch)
        if isinstance(reply, m.Round) and reply.number < (next_round := self._next_round.get(reply.seed, 0)):
            return self._ask(replace(epoch, seed=reply.seed, round=next_round))
        return reply

    def _ticket(self) -> Ticket:
        return Ticket(self._home, self._name, self._dataset, not self._pending)

    def _report(self) -> None:
        samples, self._unreported = self._unreported, 0
        self._report_at = time.monotonic() + timeouts.job_report_s
        with self._handling_loss():
            if server := self._server:
                server.report(m.Report(samples=samples))
                self._receive(0)

    @contextlib.contextmanager
    def _handling_loss(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            try:
                self._receive(0)  # It may have said why.
            except DeniedError as error:
                self._run_alone(error)
                return
            except OSError:
                pass
            self._server = None
            say_once(*(("lost", _LOST) if self._may_launch else ("stopped", _STOPPED)))

    def _run_alone(self, error: OSError) -> None:
        self._server, self._retry_at = None, time.monotonic() + _RETRY_S
        say_once("alone", f"can't use a server ({error}). This job runs alone, with the same batches.")

    def _join(self) -> None:
        deadline, request = time.monotonic() + timeouts.job_reply_s, self._join_request()
        launches = 0
        while not self._try_to_join(request):
            if launches < _MOST_LAUNCHES and launch(self._home, request.memory, request.memory_setting):
                launches += 1
            elif launches == _MOST_LAUNCHES or time.monotonic() >= deadline:
                raise OSError(f"it did not start; see {self._home.path('log')}")
            else:
                time.sleep(0.01)

    def _try_to_join(self, request: m.Join) -> bool:
        try:
            self._connect()
            self._ask(request)
        except (*NO_SERVER, ConnectionError):
            self._server = None
        return self._server is not None

    def _rejoin(self, epoch: m.EpochBegan) -> None:
        """Join a new server in mid-epoch, without waiting for replies. Any job may be the one to start it."""
        try:
            request = self._join_request()
            if self._may_launch and launch(self._home, request.memory, request.memory_setting):
                self._rejoin_s = min(2 * self._rejoin_s, _RETRY_S)
            server = self._connect()
            server.send(request)
            server.send(epoch)
            self._pending = 2
        except (*NO_SERVER, ConnectionError):
            self._server = None
        except OSError as error:
            self._run_alone(error)
        self._rejoin_at = time.monotonic() + self._rejoin_s

    def _connect(self) -> ServerConnection:
        self._server, self._pending, self._may_launch = ServerConnection(self._home), 0, True
        self._overdue = False
        self.joins += 1
        return self._server

    def _join_request(self) -> m.Join:
        command = m.text(shlex.join(map(str, getattr(sys, "argv", []))))
        setting = str(self._memory or m.DEFAULT_SETTING)
        # What is available now may still lack the pool that is being replaced.
        last = self._welcome
        memory = last.memory if last and last.memory_setting == setting else self._pool_size()
        limits = [room.name for room in rooms()][:64]
        return m.Join(self._name, self._dataset, os.getpid(), command, memory, setting, limits, self._keep_s)

    def _ask(self, request: m.Join | m.EpochBegan | m.AskSamples) -> m.Reply | None:
        """Send a request and return its reply. A server that was late is not awaited until it catches up."""
        if (server := self._server) is None:
            return None
        timeout_s = 0 if self._pending and self._overdue else timeouts.job_reply_s
        self._pending += 1
        server.send(request)
        reply = self._receive(timeout_s)
        self._overdue = self._pending > 0
        if self._overdue:
            say_once("alone", _PAUSED)
        return None if self._pending else reply

    def _receive(self, timeout_s: float) -> m.Reply | None:
        """Handle all that the server has sent, waiting only for pending replies. Return the last reply."""
        deadline, server = time.monotonic() + timeout_s, self._server
        reply: m.Reply | None = None
        while server and (received := server.receive(deadline - time.monotonic() if self._pending else 0)):
            match received[0]:
                case m.PoolFailure(reason):
                    warn_of_pool_failure(reason)
                case m.Advice(jobs, decodes_per_file):
                    say_once("order", _ORDER_WOULD_PAY.format(jobs, decodes_per_file))
                case m.Grant() as grant:
                    self._grant, self._ungranted = grant, 0
                case m.Stopping():
                    self._may_launch = False
                case _:
                    self._pending, reply = max(0, self._pending - 1), received[0]
                    if isinstance(reply, m.Welcome):
                        self._welcome, self._rejoin_s = reply, timeouts.job_rejoin_s
                        if self._memory and str(self._memory) != reply.memory_setting:
                            say_once("memory", _POOL_DIFFERS.format(format_size(reply.memory)))
        return reply

    def _pool_size(self) -> int:
        available = available_memory()
        wanted, most = (self._memory or DEFAULT_MEMORY).of(available), int(available * _MOST_OF_AVAILABLE)
        if wanted > most:
            say_once("too much", _POOL_IS_CUT.format(*map(format_size, (wanted, available, most))))
        return min(wanted, most, largest_file())

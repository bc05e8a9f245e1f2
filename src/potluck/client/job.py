"""A loader's membership of the server. Whatever goes wrong, the job carries on alone and says so once."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator

from msgspec.structs import replace

from potluck.client import notices
from potluck.client.connection import NO_SERVER, DeniedError, ServerConnection
from potluck.client.home import Home
from potluck.client.launch import launch
from potluck.client.store import Ticket
from potluck.machine.linux import largest_file
from potluck.machine.memory import available_memory, rooms
from potluck.machine.sizes import Size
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


class Job:
    def __init__(self, home: Home, dataset: str, memory: Size | None) -> None:
        self._home = home
        self._dataset = dataset
        self._memory = memory
        self._name = os.urandom(8).hex()  # Also on later servers, which its workers find by themselves.
        self._link: ServerConnection | None = None
        self._welcome: m.Welcome | None = None
        self._owed = 0  # Answers that the server has yet to give.
        self._overdue = False  # Whether it has been waited for in vain since it last owed none.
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
        self._unused: dict[int, int] = {}  # For each seed that it has had, the first round that it hasn't.
        self.epochs = 0
        self.joins = 0
        self.round: m.Round | None = None  # The group's for this epoch, under `share="all"`.

    def begin_epoch(self, epoch: m.EpochBegan = _PLAIN_EPOCH, was_idle: bool = False) -> Ticket | None:
        """What this epoch's workers need to reach the pool, or None if there is no server.

        `was_idle`: the last epoch had no use for the pool. Waking the server would slow a short one.
        """
        self.epochs += 1
        self._idle_epochs = self._idle_epochs + 1 if was_idle and epoch.share == "exact" else 0
        if self._link and self._idle_epochs > _MOST_IDLE_EPOCHS and time.monotonic() < self._announce_at:
            self._unannounced += 1
            return self._ticket()
        epoch, self._unannounced = replace(epoch, unannounced=self._unannounced), 0
        self._announce_at = time.monotonic() + timeouts.job_report_s
        self.round = self._epoch = None
        if epoch.share == "all":
            self._unused[epoch.seed] = epoch.round
        try:
            self._listen(0)
        except OSError:
            self._link = None
        self._may_launch = True
        if self._link is None and time.monotonic() >= self._retry_at:
            try:
                self._join()
            except OSError as error:
                self._go_alone(error)
        if self._link is None:
            return None
        with self._minding_loss():
            if isinstance(reply := self._announce(epoch), m.Round):
                self.round, epoch = reply, replace(epoch, seed=reply.seed, round=reply.number)
        self._epoch = epoch
        return self._ticket()

    def is_responsive(self) -> bool:
        """Whether there is a server, and it has answered everything."""
        if self._owed:
            with self._minding_loss():
                self._listen(0)
        return self._link is not None and not self._owed

    def send_order(self, samples: memoryview, size: int) -> None:
        """The 32-bit numbers of the samples that are left of this epoch."""
        with self._minding_loss():
            if link := self._link:
                for start in range(0, samples.nbytes, _ORDER_PART):
                    end = start + _ORDER_PART
                    link.send(m.OrderPart(size, bytes(samples.cast("B")[start:end]), end >= samples.nbytes))
                link.drain(timeouts.job_reply_s)

    def next_samples(self, count: int) -> bytes:
        """The server's proposal. Empty if it has none, or gives none in time."""
        with self._minding_loss():
            if isinstance(reply := self._ask(m.AskSamples(count)), m.ProposedSamples):
                if reply.lacks_memory:
                    notices.say_order_is_too_large()
                return reply.samples
        return b""

    def demand(self, demand: m.Demand) -> m.Grant | None:
        """The job's share as the server last gave it, or None if the job is on its own. Never waits."""
        with self._minding_loss():
            if link := self._link:
                link.report(demand)
                self._ungranted += 1
                self._listen(0)
        if self._link is None or self._ungranted > _MOST_UNGRANTED:
            self._grant = None
        return self._grant

    def count(self, samples: int) -> None:
        self._unreported += samples
        if time.monotonic() >= self._report_at:
            self._report()
            if (
                self._link is None
                and self._epoch
                and time.monotonic() >= max(self._rejoin_at, self._retry_at)
            ):
                self._rejoin(self._epoch)

    def send_profile(self, profile: Profile) -> None:
        with self._minding_loss():
            if link := self._link:
                link.report(profile)

    def finish_epoch(self) -> None:
        if self._unannounced:
            return
        self._report()
        with self._minding_loss():
            if link := self._link:
                link.send(m.EpochFinished())

    def _announce(self, epoch: m.EpochBegan) -> m.Reply | None:
        """On a new server, a slower job may have brought back a group that this one had left."""
        reply = self._ask(epoch)
        if isinstance(reply, m.Round) and reply.number < (unused := self._unused.get(reply.seed, 0)):
            return self._ask(replace(epoch, seed=reply.seed, round=unused))
        return reply

    def _ticket(self) -> Ticket:
        return Ticket(self._home, self._name, self._dataset, not self._owed)

    def _report(self) -> None:
        samples, self._unreported = self._unreported, 0
        self._report_at = time.monotonic() + timeouts.job_report_s
        with self._minding_loss():
            if link := self._link:
                link.report(m.Report(samples=samples))
                self._listen(0)

    @contextlib.contextmanager
    def _minding_loss(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            try:
                self._listen(0)  # It may have said why.
            except DeniedError as error:
                self._go_alone(error)
                return
            except OSError:
                pass
            self._link = None
            notices.say_lost(stopped=not self._may_launch)

    def _go_alone(self, error: OSError) -> None:
        self._link, self._retry_at = None, time.monotonic() + _RETRY_S
        notices.say_alone(str(error))

    def _join(self) -> None:
        deadline, request = time.monotonic() + timeouts.job_reply_s, self._introduction()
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
            self._link = None
        return self._link is not None

    def _rejoin(self, epoch: m.EpochBegan) -> None:
        """In mid-epoch, so it waits for no answer. Another job may be the one to start the server."""
        try:
            request = self._introduction()
            if self._may_launch and launch(self._home, request.memory, request.memory_setting):
                self._rejoin_s = min(2 * self._rejoin_s, _RETRY_S)
            link = self._connect()
            link.send(request)
            link.send(epoch)
            self._owed = 2
        except (*NO_SERVER, ConnectionError):
            self._link = None
        except OSError as error:
            self._go_alone(error)
        self._rejoin_at = time.monotonic() + self._rejoin_s

    def _connect(self) -> ServerConnection:
        self._link, self._owed, self._may_launch = ServerConnection(self._home), 0, True
        self._overdue = False
        self.joins += 1
        return self._link

    def _introduction(self) -> m.Join:
        command = m.text(shlex.join(map(str, getattr(sys, "argv", []))))
        setting = str(self._memory or m.DEFAULT_SETTING)
        # What is available now may still lack the pool that is being replaced.
        last = self._welcome
        memory = last.memory if last and last.memory_setting == setting else self._pool_size()
        limits = [room.name for room in rooms()][:64]
        return m.Join(self._name, self._dataset, os.getpid(), command, memory, setting, limits)

    def _ask(self, request: m.Join | m.EpochBegan | m.AskSamples) -> m.Reply | None:
        """A server that has been waited for in vain is not waited for again until it has caught up."""
        if (link := self._link) is None:
            return None
        patience_s = 0 if self._owed and self._overdue else timeouts.job_reply_s
        self._owed += 1
        link.send(request)
        reply = self._listen(patience_s)
        self._overdue = self._owed > 0
        if self._overdue:
            notices.say_unanswered()
        return None if self._owed else reply

    def _listen(self, patience_s: float) -> m.Reply | None:
        """Take all that the server has sent, waiting only for answers that it owes. Returns the last."""
        deadline, link, reply = time.monotonic() + patience_s, self._link, None
        while link and (heard := link.receive(deadline - time.monotonic() if self._owed else 0)):
            match heard[0]:
                case m.PoolFailure(reason):
                    notices.say_trouble(reason)
                    continue
                case m.Advice(jobs, decodes_per_file):
                    notices.say_order_would_pay(jobs, decodes_per_file)
                    continue
                case m.Grant() as grant:
                    self._grant, self._ungranted = grant, 0
                    continue
                case m.Stopping():
                    self._may_launch = False
                    continue
                case m.Welcome(memory, setting) as welcome:
                    self._welcome, self._rejoin_s = welcome, timeouts.job_rejoin_s
                    if self._memory and str(self._memory) != setting:
                        notices.say_pool_differs(memory)
            self._owed, reply = max(0, self._owed - 1), heard[0]
        return reply

    def _pool_size(self) -> int:
        available = available_memory()
        wanted, most = (self._memory or DEFAULT_MEMORY).of(available), int(available * _MOST_OF_AVAILABLE)
        if wanted > most:
            notices.say_pool_is_cut(wanted, available, most)
        return min(wanted, most, largest_file())

"""The pool as a worker uses it: the shared memory, and the connection that lends it segments.

With no server, or no answer from it, nothing is found and nothing is published. No call fails for that.
The job notices such a server by itself, and hears of a worker's own troubles through the server.
"""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from potluck.client.connection import NO_SERVER, DeniedError, ServerConnection
from potluck.client.home import Home
from potluck.client.notices import say_denied, say_trouble
from potluck.machine import forks
from potluck.machine.cgroups import memory_limiters
from potluck.machine.timeouts import timeouts
from potluck.pool.client import Pinned, PoolClient, size_of
from potluck.pool.layout import segment_size
from potluck.protocol import messages as m
from potluck.protocol.chains import Chain, Plan
from potluck.protocol.wire import MAX_DESCRIPTORS

_TROUBLE_S = 1.0
_DENIED_S = 30.0
_DYING_S = 0.05  # A dying process loses its sockets and its locks one after the other.
_SWEEP_S = 1.0
_SERVER_AWAY = (*NO_SERVER, BlockingIOError)  # A paused server's queue of connections fills up.

# A claim's holder may be waiting for a core, so allow a few time slices on top of the work itself.
_CLAIM_SLACK_S = 0.1
_CLAIM_FACTOR = 4


@dataclass(frozen=True)
class Ticket:
    home: Home
    job: str
    dataset: str
    responsive: bool  # Whether the server has answered the job. If not, no worker waits for it.


class PoolStore:
    """For one thread at a time. It connects when first used, so a dataset with no images costs nothing."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._link: ServerConnection | None = None
        self._member: PoolClient | None = None
        self._connect_at = self._sweep_at = 0.0
        self._cgroups: list[forks.Descriptor] | None = None  # Once they have been sent to this server.
        self._awaiting = False
        self._room = 0
        self._refused_until = 0.0
        self._plan = Plan()
        forks.reset_in_children(self)

    @property
    def plan(self) -> Plan:
        return self._plan

    def refresh(self) -> None:
        """Take in any new plan, or let go of the pool if its server has gone."""
        if self._link is not None:
            try:
                self._hear_server(0)
            except OSError as error:
                self._give_up(error)

    def sweep(self) -> None:
        """For another thread, so that a worker with nothing to do keeps no dead server's memory."""
        if (member := self._member) and not member.is_orphan and time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_S
            member.clear_if_orphaned()

    def send_chains(self, chains: list[Chain], wait: bool) -> None:
        """With `wait`, the plan takes these chains into account when this returns."""
        if self._link is None or self._member is None:
            return
        try:
            if wait and not self._awaiting:
                self._ask(m.ChainProfiles(chains, wants_answer=True))
            else:
                self._link.report(m.ChainProfiles(chains, wants_answer=False))
        except OSError as error:
            self._give_up(error)

    def find(self, key: bytes) -> Pinned | None:
        member = self._member or self._attach()
        return member.find(key) if member else None

    def find_or_claim(self, key: bytes, size: int, cost_s: float) -> Pinned | None:
        """The value, or None if the caller is to compute it, publish it and call `unclaim`."""
        member = self._member or self._attach()
        if member is None:
            return None
        if found := member.find(key):
            return found
        deadline = time.monotonic() + _CLAIM_SLACK_S + _CLAIM_FACTOR * cost_s
        while not member.claim(key) and time.monotonic() < deadline:
            time.sleep(max(cost_s / 4, 0.0002))
            if found := member.find(key):
                return found
        found = member.find(key)
        if found or not self.would_take(key, size):
            member.unclaim(key)  # Nobody should wait for a value that won't come.
        return found

    def would_take(self, key: bytes, size: int) -> bool:
        """Makes room if it can."""
        member = self._member
        if member is None or not (member.has_room(size) or self._make_room(member, size)):
            return False
        return member.has_slot(key)

    def publish(self, key: bytes, *parts: bytes | memoryview) -> None:
        member = self._member
        if member is not None and self.would_take(key, size_of(parts)):
            try:
                member.publish(key, *parts)
            except OSError as error:  # The machine or the cgroup is out of memory.
                self._give_up(error)

    def unclaim(self, key: bytes) -> None:
        if self._member is not None:
            self._member.unclaim(key)

    def report(self, report: m.Report) -> None:
        if self._link is not None:
            try:
                self._link.report(report)
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        self.refresh()
        self._disconnect()
        self._connect_at = math.inf

    def reset_after_fork(self) -> None:
        self._link = self._member = None
        self._connect_at = math.inf

    def _attach(self) -> PoolClient | None:
        try:
            if self._link is not None:
                self._hear_server(0)
            elif time.monotonic() >= self._connect_at:
                self._link = ServerConnection(self._ticket.home)
                self._ask(m.Attach(self._ticket.job, self._ticket.dataset))
        except OSError as error:
            self._give_up(error)
        return self._member

    def _make_room(self, member: PoolClient, size: int) -> bool:
        try:
            if self._awaiting:
                self._hear_server(0)
            elif segment_size(size) <= self._room or time.monotonic() >= self._refused_until:
                member.give_back()
                self._ask(m.AskSegment(segment_size(size)), self._unsent_cgroups())
        except OSError as error:
            self._give_up(error)
        return member.has_room(size)

    def _unsent_cgroups(self) -> list[forks.Descriptor]:
        """Not with `Attach`: those that a paused server left unread would count against `ulimit -n`."""
        if self._cgroups is not None:
            return []
        self._cgroups = []
        for folder in memory_limiters()[:MAX_DESCRIPTORS]:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._cgroups.append(forks.Descriptor(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)))
        return self._cgroups

    def _ask(
        self, request: m.Attach | m.AskSegment | m.ChainProfiles, files: Sequence[forks.Descriptor] = ()
    ) -> None:
        assert self._link is not None
        self._link.send(request, files)
        self._awaiting = True
        self._hear_server(timeouts.worker_reply_s if self._ticket.responsive or self._member else 0)

    def _hear_server(self, patience_s: float) -> None:
        assert self._link is not None
        deadline = time.monotonic() + patience_s
        while answer := self._link.receive(deadline - time.monotonic() if self._awaiting else 0):
            self._take(answer)

    def _take(self, answer: tuple[m.Reply, list[forks.Descriptor]]) -> None:
        self._awaiting &= isinstance(answer[0], Plan)
        match answer:
            case Plan() as plan, _:
                self._plan = plan
            case m.Welcome(), [pool]:
                self._member = PoolClient(pool)
            case m.SegmentLease(start, end, generation), _ if self._member:
                self._member.accept(start, end, generation)
                self._room = 0
            case m.PoolFull(room), _:
                self._room, self._refused_until = room, time.monotonic() + timeouts.pool_full_s

    def _give_up(self, error: OSError) -> None:
        member, pause_s = self._member, timeouts.worker_reconnect_s
        if isinstance(error, DeniedError):
            say_denied(str(error))
            pause_s = _DENIED_S
        elif not isinstance(error, ConnectionError) and (self._link or not isinstance(error, _SERVER_AWAY)):
            self._complain(str(error))
            pause_s = _TROUBLE_S
        self._disconnect()
        self._connect_at = time.monotonic() + pause_s
        if member and isinstance(error, ConnectionError):
            member.clear_if_orphaned(_DYING_S)

    def _complain(self, reason: str) -> None:
        """The job speaks for its workers, so that it is said once. One with no connection speaks itself."""
        if self._link is None:
            say_trouble(reason)
            return
        with contextlib.suppress(OSError):
            self._link.send(m.PoolFailure(m.text(reason)))
            self._link.receive(timeouts.worker_reply_s)

    def _disconnect(self) -> None:
        """Let go of the pool. Values that are pinned stay readable until they are released."""
        if self._member is not None:
            self._member.leave()
        if self._link is not None:
            self._link.close()
        self._link = self._member = self._cgroups = None
        self._awaiting, self._plan = False, Plan()
        self._room, self._refused_until = 0, 0.0

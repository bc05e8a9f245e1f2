"""The pool as a worker uses it: the shared memory, and the connection over which it asks for segments.

With no server, or no reply from it, nothing is found and nothing is published. No call fails for that. The
job notices such a server by itself, and learns of a worker's own failures through the server.
"""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from potluck.client.connection import NO_SERVER, DeniedError, ServerConnection
from potluck.client.home import Home
from potluck.machine import forks
from potluck.machine.cgroups import memory_limiters
from potluck.machine.notices import say_once
from potluck.machine.timeouts import timeouts
from potluck.pool.client import Pinned, PoolClient, size_of
from potluck.pool.layout import segment_size
from potluck.protocol import messages as m
from potluck.protocol.chains import Chain, Plan
from potluck.protocol.wire import MAX_DESCRIPTORS

_FAILED_S = 1.0
_DENIED_S = 30.0
_DYING_S = 0.05  # A dying process loses its sockets and its locks one after the other.
_SWEEP_S = 1.0
_SERVER_AWAY = (*NO_SERVER, BlockingIOError)  # A paused server's queue of connections fills up.

# A claim's holder may be waiting for a core, so allow a few time slices on top of the work itself.
_CLAIM_SLACK_S = 0.1
_CLAIM_FACTOR = 4

# In a first pass, a worker publishes this many bytes; more for each second that it has waited for a task,
# about half of what it could write in that time; and more for each byte that it has found.
_FIRST_ALLOWANCE, _ALLOWED_PER_IDLE_S, _ALLOWED_PER_HIT = 32 << 20, 250e6, 64
_LEAST_IDLE_S = 0.002  # Even a worker that is never idle takes a moment to send a batch.


@dataclass(frozen=True)
class Ticket:
    """What a worker needs to reach its job's pool."""

    home: Home
    job: str
    dataset: str
    responsive: bool  # Whether the server has answered the job. If not, no worker waits for it.


def warn_of_pool_failure(reason: str) -> None:
    text = f"a worker can't use the pool ({reason}), so it runs alone, with the same batches."
    say_once("pool failure", f"{text} If memory is short, lower POTLUCK_MEMORY.")


class PoolStore:
    """The `Store` of one thread. It connects when first used, so a dataset with no images costs nothing."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self.job = ticket, ticket.job
        self._server: ServerConnection | None = None
        self._pool: PoolClient | None = None
        self._connect_at = self._sweep_at = 0.0
        self._cgroups: list[forks.Descriptor] | None = None  # Once they have been sent to this server.
        self._awaiting = False
        self._refusals: dict[bool, tuple[int, float]] = {}  # For notes or not: the room left, and until when.
        self._allowance: float = _FIRST_ALLOWANCE  # The bytes that may be published in a first pass.
        self.plan = Plan()
        forks.reset_in_children(self)

    def refresh(self) -> None:
        """Take in any new plan, or let go of the pool if its server has gone."""
        if self._server is not None:
            try:
                self._receive(0)
            except OSError as error:
                self._handle_error(error)

    def sweep(self) -> None:
        """Free the pool if its server has died. Another thread calls this, in case the worker is idle."""
        if (pool := self._pool) and not pool.is_orphan and time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_S
            pool.clear_if_orphaned()

    def send_chains(self, chains: list[Chain], wait: bool) -> None:
        """Send the chain profiles. With `wait`, `plan` takes them into account when this returns."""
        if self._server is None or self._pool is None:
            return
        try:
            if wait and not self._awaiting:
                self._ask(m.ChainProfiles(chains, wants_reply=True))
            else:
                self._server.report(m.ChainProfiles(chains, wants_reply=False))
        except OSError as error:
            self._handle_error(error)

    def find(self, key: bytes) -> Pinned | None:
        pool = self._pool or self._attach()
        if found := pool and pool.find(key):
            self._allowance += _ALLOWED_PER_HIT * len(found.data)
        return found or None

    def read(self, key: bytes) -> bytes | None:
        pool = self._pool or self._attach()
        return pool.read(key) if pool else None

    def find_or_claim(self, key: bytes, size: int, cost_s: float) -> Pinned | None:
        """Return the value, or None if the caller is to compute it, publish it and call `unclaim`."""
        if (found := self.find(key)) or (pool := self._pool) is None:
            return found
        deadline = time.monotonic() + _CLAIM_SLACK_S + _CLAIM_FACTOR * cost_s
        while not pool.claim(key) and time.monotonic() < deadline:
            time.sleep(max(cost_s / 4, 0.0002))
            if found := pool.find(key):
                return found
        found = pool.find(key)
        if found or not self.would_take(key, size):
            pool.unclaim(key)  # Nobody should wait for a value that won't come.
        return found

    def expects_reuse(self) -> bool:
        """Whether a value is worth a fresh page. In a first pass that takes idle time, or signs of reuse."""
        return not self.plan.is_first_pass or self._allowance > 0

    def note_idle_time(self, seconds: float) -> None:
        self._allowance += max(0.0, min(seconds, 1.0) - _LEAST_IDLE_S) * _ALLOWED_PER_IDLE_S

    def would_take(self, key: bytes, size: int, is_note: bool = False) -> bool:
        """Return whether the value could be published now, asking for a new segment if need be."""
        pool = self._pool
        if pool is None or not (pool.has_room(size, is_note) or self._make_room(pool, size, is_note)):
            return False
        return pool.has_slot(key)

    def publish(self, key: bytes, *parts: bytes | memoryview, is_note: bool = False) -> None:
        pool, size = self._pool, size_of(parts)
        if pool is not None and self.would_take(key, size, is_note):
            self._allowance -= 0 if is_note else size
            try:
                pool.publish(key, *parts, is_note=is_note)
            except OSError as error:  # The machine or the cgroup is out of memory.
                self._handle_error(error)

    def unclaim(self, key: bytes) -> None:
        if self._pool is not None:
            self._pool.unclaim(key)

    def report(self, report: m.Report) -> None:
        if self._server is not None:
            try:
                self._server.report(report)
            except OSError as error:
                self._handle_error(error)

    def close(self) -> None:
        self.refresh()
        self._disconnect()
        self._connect_at = math.inf

    def reset_after_fork(self) -> None:
        self._server = self._pool = None
        self._connect_at = math.inf

    def _attach(self) -> PoolClient | None:
        try:
            if self._server is not None:
                self._receive(0)
            elif time.monotonic() >= self._connect_at:
                self._server = ServerConnection(self._ticket.home)
                self._ask(m.Attach(self._ticket.job, self._ticket.dataset))
        except OSError as error:
            self._handle_error(error)
        return self._pool

    def _make_room(self, pool: PoolClient, size: int, is_note: bool) -> bool:
        room, refused_until = self._refusals.get(is_note, (0, 0.0))
        try:
            if self._awaiting:
                self._receive(0)
            elif segment_size(size) <= room or time.monotonic() >= refused_until:
                pool.release_segment(is_note)
                self._ask(m.AskSegment(segment_size(size), is_note), self._unsent_cgroups())
        except OSError as error:
            self._handle_error(error)
        return pool.has_room(size, is_note)

    def _unsent_cgroups(self) -> list[forks.Descriptor]:
        """Open the cgroups to send. Sent with `Attach` to a paused server, they would exhaust `ulimit -n`."""
        if self._cgroups is not None:
            return []
        self._cgroups = []
        for folder in memory_limiters()[:MAX_DESCRIPTORS]:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._cgroups.append(forks.Descriptor(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)))
        return self._cgroups

    def _ask(self, request: m.Request, files: Sequence[forks.Descriptor] = ()) -> None:
        assert self._server is not None
        self._server.send(request, files)
        self._awaiting = True
        self._receive(timeouts.worker_reply_s if self._ticket.responsive or self._pool else 0)

    def _receive(self, timeout_s: float) -> None:
        assert self._server is not None
        deadline = time.monotonic() + timeout_s
        while reply := self._server.receive(deadline - time.monotonic() if self._awaiting else 0):
            self._handle(reply)

    def _handle(self, reply: tuple[m.Reply, list[forks.Descriptor]]) -> None:
        self._awaiting &= isinstance(reply[0], Plan)
        match reply:
            case Plan() as plan, _:
                self.plan = plan
            case m.Welcome(), [file]:
                self._pool = PoolClient(file)
            case m.SegmentLease(start, end, generation, for_notes), _ if self._pool:
                self._pool.accept(start, end, generation, for_notes)
                self._refusals[for_notes] = 0, self._refusals.get(for_notes, (0, 0.0))[1]
            case m.PoolFull(room, for_notes), _:
                self._refusals[for_notes] = room, time.monotonic() + timeouts.pool_full_s

    def _handle_error(self, error: OSError) -> None:
        pool, pause_s = self._pool, timeouts.worker_reconnect_s
        if isinstance(error, DeniedError):
            say_once("pool failure", f"a worker runs alone, with the same batches, because {error}.")
            pause_s = _DENIED_S
        elif not isinstance(error, ConnectionError) and (self._server or not isinstance(error, _SERVER_AWAY)):
            self._report_failure(str(error))
            pause_s = _FAILED_S
        self._disconnect()
        self._connect_at = time.monotonic() + pause_s
        if pool and isinstance(error, ConnectionError):
            pool.clear_if_orphaned(_DYING_S)

    def _report_failure(self, reason: str) -> None:
        """Have the job warn, so that it happens once. A worker with no connection warns by itself."""
        if self._server is None:
            warn_of_pool_failure(reason)
            return
        with contextlib.suppress(OSError):
            self._server.send(m.PoolFailure(m.text(reason)))
            self._server.receive(timeouts.worker_reply_s)

    def _disconnect(self) -> None:
        """Let go of the pool. Values that are pinned stay readable until they are released."""
        if self._pool is not None:
            self._pool.leave()
        if self._server is not None:
            self._server.close()
        self._server = self._pool = self._cgroups = None
        self._awaiting, self.plan = False, Plan()
        self._refusals.clear()

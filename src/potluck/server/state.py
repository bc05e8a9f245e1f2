"""The server's reply to each request. Knows nothing of sockets."""

import itertools
import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from potluck.machine.cgroups import MACHINE, Room
from potluck.protocol import messages as m
from potluck.protocol.chains import Plan
from potluck.protocol.profile import Profile
from potluck.protocol.wire import ProtocolError
from potluck.server.dataset import DatasetJob
from potluck.server.memory.allocator import SegmentAllocator
from potluck.server.memory.budget import Segment
from potluck.server.memory.pressure import Payers
from potluck.server.registry import Registry
from potluck.server.shares import Demands

_LONGEST_COMMAND = 200
_MOST_ENDED = 32  # Jobs whose profiles are kept.
_NEIGHBOURS_SHARE = 0.02  # Of a limit on the server, for the orders of jobs that are not under that limit.


@dataclass(eq=False)
class Peer:
    """One connection: a job's loader, one of its workers, or a command."""

    role: m.Join | m.Attach | None = None
    segments: dict[bool, Segment] = field(default_factory=dict)  # By whether they hold notes.
    payers: Payers = frozenset([MACHINE])


class Profiles:
    """The latest profile of each job, and of the last few that have ended, for `top` and `report`."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[Profile, float]] = {}  # By the job's number, with when it came.
        self._ended: deque[int] = deque()

    def record(self, number: int, profile: Profile, now: float) -> None:
        self._latest[number] = profile, now

    def end(self, number: int) -> None:
        if number in self._latest:
            self._ended.append(number)
        if len(self._ended) > _MOST_ENDED:
            del self._latest[self._ended.popleft()]

    def after(self, number: int, now: float) -> m.Profiled | m.Ack:
        """Return the profile of the next job after this number. All at once need not fit in a frame."""
        if (following := min((other for other in self._latest if other > number), default=None)) is None:
            return m.Ack()
        profile, at = self._latest[following]
        return m.Profiled(following, profile, now - at, following in self._ended)


class ServerState:
    """All that the server knows. `own_rooms` reads the limits on the server's own memory."""

    def __init__(self, memory: int, memory_setting: str, own_rooms: Callable[[], list[Room]] = list) -> None:
        self._create_pool(memory, memory_setting)
        self._own_rooms = own_rooms
        self._loaders: dict[str, Peer] = {}
        self._workers: defaultdict[str, list[Peer]] = defaultdict(list)
        self._demands = Demands()
        self._profiles = Profiles()
        self._writers = 0
        self.keep_until: float | None = None  # The latest time that a job which has ended asked to stay for.
        self._job_numbers = itertools.count(1)
        self._decoded = self._reused = 0
        self._saved_s = 0.0
        self._notifications: list[tuple[Peer, m.Reply]] = []

    @property
    def in_use(self) -> bool:
        return bool(self._loaders or self._writers)

    def handle(self, peer: Peer, request: m.Request, now: float) -> m.Reply | None:
        match request, peer.role:
            case m.AskStatus(), _:
                return self._status(now)
            case m.Stop(), _:
                self._notifications += [(loader, m.Stopping()) for loader in self._loaders.values()]
                return self._status(now)
            case m.AskProfile(number), _:
                return self._profiles.after(number, now)
            case m.Join() as join, None if join.job not in self._loaders:
                return self._join(peer, join, now)
            case m.Attach() as attach, None:
                return self._attach(peer, attach, now)
            case _, m.Join() as job:
                return self._handle_loader(peer, job, request, now)
            case _, m.Attach() as worker:
                return self._handle_worker(peer, worker, request, now)
        raise ProtocolError(f"unexpected {type(request).__name__}")

    def take_notifications(self) -> list[tuple[Peer, m.Reply]]:
        """Return the messages that peers did not ask for. They go out before the reply that caused them."""
        notifications, self._notifications = self._notifications, []
        while self._registry.replanned:
            if job := self._registry.jobs.get(self._registry.replanned.pop()):
                notifications += [(worker, job.plan) for worker in self._workers.get(job.name, [])]
        return notifications

    def payers(self) -> set[str]:
        """Return the names of the limits whose free memory `watch` needs to know."""
        workers = itertools.chain.from_iterable(self._workers.values())
        return self.allocator.payers().union(*(worker.payers for worker in workers))

    def watch(self, rooms: Sequence[Room], now: float) -> int:
        """Keep the pool within the memory that there is. Return how many bytes it has given back."""
        self.allocator.allow_for_page_tables(self._writers, now)
        return self.allocator.watch(rooms, now)

    def disconnect(self, peer: Peer, now: float = 0.0) -> None:
        while peer.segments:
            self.allocator.release(peer.segments.popitem()[1])
        if isinstance(peer.role, m.Attach):
            self._writers -= 1
            self._workers[peer.role.job].remove(peer)
            if not self._workers[peer.role.job]:
                del self._workers[peer.role.job]
        elif isinstance(peer.role, m.Join):
            del self._loaders[peer.role.job]
            self.keep_until = max(self.keep_until or 0.0, now + peer.role.keep_s)
            self._profiles.end(self._registry.jobs[peer.role.job].status.number)
            self._registry.leave(peer.role.job)
            self._demands.drop(peer.role.job)
        if not self.in_use:
            self.allocator.space.release_aside()

    def _handle_loader(self, peer: Peer, role: m.Join, request: m.Request, now: float) -> m.Reply | None:
        registry, job = self._registry, role.job
        match request:
            case m.AskSamples(count):
                return registry.choose(job, count)
            case m.Report():
                self._count(job, request, now)
                if advice := registry.advice_for(job):
                    self._notifications.append((peer, advice))
            case Profile():
                self._profiles.record(registry.jobs[job].status.number, request, now)
            case m.Demand():
                self._notifications.append((peer, self._demands.grant(job, request, now)))
            case m.OrderPart():
                registry.add_to_order(job, request, self._most_for_orders(role))
            case m.EpochBegan():
                self.allocator.record_reads(registry.dataset_name(job, role.dataset), now)
                return registry.begin_epoch(job, request, now) or m.Ack()
            case m.EpochFinished():
                self.allocator.record_reads(registry.dataset_name(job, role.dataset), now)
                registry.finish_epoch(job, now)
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__} from a loader")
        return None

    def _handle_worker(self, peer: Peer, role: m.Attach, request: m.Request, now: float) -> m.Reply | None:
        match request:
            case m.AskSegment():
                self.allocator.pressure.cautious |= self._cautious_payers(peer, role)
                return self._allocate(peer, self._registry.dataset_name(role.job, role.dataset), request, now)
            case m.Report():
                self._count(role.job, request, now)
            case m.ChainProfiles(chains, wants_reply):
                self._registry.observe(role.job, chains)
                return m.Ack() if wants_reply else None
            case m.PoolFailure():
                if loader := self._loaders.get(role.job):
                    self._notifications.append((loader, m.PoolFailure(m.text(request.reason))))
                return m.Ack()
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__} from a worker")
        return None

    def _most_for_orders(self, job: m.Join) -> float:
        """Return the bytes that orders may take. The job that pays for the server must not be killed."""
        held, most = self._registry.order_memory(), math.inf
        for room in self._own_rooms():
            most = min(most, (held + room.free) / 2)
            if room.name != MACHINE and room.name not in job.limits:
                most = min(most, _NEIGHBOURS_SHARE * room.limit)
        return most

    def _cautious_payers(self, peer: Peer, worker: m.Attach) -> Payers:
        """Return the limits that get an allowance. A user's pool size lifts it only for the machine."""
        job = self._loaders[worker.job].role if worker.job in self._loaders else None
        if not isinstance(job, m.Join) or job.memory_setting != m.DEFAULT_SETTING:
            return frozenset()
        return peer.payers if self._welcome.memory_setting == m.DEFAULT_SETTING else peer.payers - {MACHINE}

    def _create_pool(self, memory: int, memory_setting: str) -> None:
        self.allocator = SegmentAllocator(memory)
        self._registry = Registry(self.allocator.budget)
        self._welcome = m.Welcome(memory, memory_setting, os.getpid())

    def _join(self, peer: Peer, join: m.Join, now: float) -> m.Welcome:
        if len(self._loaders) >= m.MOST_JOBS:
            limit = f"it has {m.MOST_JOBS} jobs, which is its limit"
            raise ProtocolError(f"{limit}; another POTLUCK_HOME has another")
        # A server that lingers after its last job must not make the next one's POTLUCK_MEMORY void.
        if not self.in_use and join.memory_setting != self._welcome.memory_setting:
            old = self.allocator
            self._create_pool(join.memory, join.memory_setting)
            old.pool.close()
        peer.role, self._loaders[join.job] = join, peer
        status = m.JobStatus(next(self._job_numbers), join.pid, join.command[:_LONGEST_COMMAND])
        self._registry.join(DatasetJob(join.job, join.dataset, status), now)
        return self._welcome

    def _attach(self, peer: Peer, attach: m.Attach, now: float) -> m.Welcome:
        if self._writers >= m.MOST_WORKERS:
            raise ProtocolError(f"it has {m.MOST_WORKERS:,} workers, which is its limit")
        peer.role = attach
        self._writers += 1
        self._workers[attach.job].append(peer)
        self.allocator.allow_for_page_tables(self._writers, now)
        if (job := self._registry.jobs.get(attach.job)) and job.plan != Plan():
            self._notifications.append((peer, job.plan))
        return self._welcome

    def _allocate(
        self, peer: Peer, dataset: str, ask: m.AskSegment, now: float
    ) -> m.SegmentLease | m.PoolFull:
        allocator, for_notes = self.allocator, ask.for_notes
        if for_notes in peer.segments:
            allocator.release(peer.segments.pop(for_notes))
        if segment := allocator.allocate(dataset, ask.size, self._writers, now, peer.payers, for_notes):
            peer.segments[for_notes] = segment
            return m.SegmentLease(segment.start, segment.end, segment.generation, for_notes)
        allocator.budget.record_refusal(dataset, now)
        return m.PoolFull(allocator.room(peer.payers), for_notes)

    def _count(self, job: str, report: m.Report, now: float) -> None:
        self._decoded += report.decoded
        self._reused += report.reused
        self._saved_s += self._registry.count(job, report, now)

    def _status(self, now: float) -> m.Status:
        self.allocator.settle(now)
        return m.Status(
            server_pid=os.getpid(),
            jobs=[job.status for job in self._registry.jobs.values()],
            decoded=self._decoded,
            reused=self._reused,
            pool_bytes=min(self._welcome.memory, self.allocator.max_size()),
            pool_used_bytes=self.allocator.used,
            saved_s=self._saved_s,
            tree=self._registry.branches(),
        )

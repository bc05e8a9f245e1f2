"""The server's answer to each request. Knows nothing of sockets."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from potluck.machine.cgroups import MACHINE, Room
from potluck.protocol import messages as m
from potluck.protocol.chains import Plan
from potluck.protocol.profile import Profile
from potluck.protocol.wire import ProtocolError
from potluck.server.dataset import DatasetJob
from potluck.server.demands import Demands
from potluck.server.memory.allocator import SegmentAllocator
from potluck.server.memory.budget import Segment
from potluck.server.memory.pressure import Payers
from potluck.server.profiles import Profiles
from potluck.server.registry import Registry

_LONGEST_COMMAND = 200
_NEIGHBOURS_SHARE = 0.02  # Of a limit on the server, for the orders of jobs that are not under that limit.


@dataclass(eq=False)
class Peer:
    """One connection: a job's loader, one of its workers, or a command."""

    role: m.Join | m.Attach | None = None
    segment: Segment | None = None
    payers: Payers = frozenset([MACHINE])


class ServerState:
    def __init__(self, memory: int, memory_setting: str, own_rooms: Callable[[], list[Room]] = list) -> None:
        """`own_rooms` reads the limits on the server's own memory."""
        self._open_pool(memory, memory_setting)
        self._own_rooms = own_rooms
        self._loaders: dict[str, Peer] = {}
        self._workers: defaultdict[str, list[Peer]] = defaultdict(list)
        self._claims = Demands()
        self._profiles = Profiles()
        self._writers = 0
        self._job_numbers = itertools.count(1)
        self._decoded = self._reused = 0
        self._saved_s = 0.0
        self._news: list[tuple[Peer, m.Reply]] = []

    @property
    def in_use(self) -> bool:
        return bool(self._loaders or self._writers)

    def handle(self, peer: Peer, request: m.Request, now: float) -> m.Reply | None:
        match request, peer.role:
            case m.AskStatus(), _:
                return self._status(now)
            case m.Stop(), _:
                self._news += [(loader, m.Stopping()) for loader in self._loaders.values()]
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

    def take_news(self) -> list[tuple[Peer, m.Reply]]:
        """What peers are to be told without having asked. It goes out before the reply that caused it."""
        news, self._news = self._news, []
        while self._registry.replanned:
            if job := self._registry.jobs.get(self._registry.replanned.pop()):
                news += [(worker, job.plan) for worker in self._workers.get(job.name, [])]
        return news

    def payers(self) -> set[str]:
        """Those whose free memory `watch` needs to know."""
        return self.allocator.payers().union(
            *(peer.payers for peers in self._workers.values() for peer in peers)
        )

    def watch(self, rooms: Sequence[Room], now: float) -> int:
        """Keep the pool within the memory that there is. Returns how much it has given back."""
        self.allocator.allow_for_page_tables(self._writers, now)
        return self.allocator.watch(rooms, now)

    def part(self, peer: Peer) -> None:
        self._take_back(peer)
        if isinstance(peer.role, m.Attach):
            self._writers -= 1
            self._workers[peer.role.job].remove(peer)
            if not self._workers[peer.role.job]:
                del self._workers[peer.role.job]
        elif isinstance(peer.role, m.Join):
            del self._loaders[peer.role.job]
            self._profiles.end(self._registry.jobs[peer.role.job].status.number)
            self._registry.leave(peer.role.job)
            self._claims.drop(peer.role.job)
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
                    self._news.append((peer, advice))
            case Profile():
                self._profiles.note(registry.jobs[job].status.number, request, now)
            case m.Demand():
                self._news.append((peer, self._claims.grant(job, request, now)))
            case m.OrderPart():
                registry.add_to_order(job, request, self._most_for_orders(role))
            case m.EpochBegan():
                self.allocator.note_reads(registry.dataset_name(job, role.dataset), now)
                return registry.begin_epoch(job, request, now) or m.Ack()
            case m.EpochFinished():
                self.allocator.note_reads(registry.dataset_name(job, role.dataset), now)
                registry.finish_epoch(job, now)
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__} from a loader")
        return None

    def _handle_worker(self, peer: Peer, role: m.Attach, request: m.Request, now: float) -> m.Reply | None:
        match request:
            case m.AskSegment(size):
                self.allocator.pressure.cautious |= self._cautious_payers(peer, role)
                return self._lend(peer, self._registry.dataset_name(role.job, role.dataset), size, now)
            case m.Report():
                self._count(role.job, request, now)
            case m.ChainProfiles(chains, wants_answer):
                self._registry.observe(role.job, chains)
                return m.Ack() if wants_answer else None
            case m.PoolFailure():
                if loader := self._loaders.get(role.job):
                    self._news.append((loader, m.PoolFailure(m.text(request.reason))))
                return m.Ack()
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__} from a worker")
        return None

    def _most_for_orders(self, job: m.Join) -> float:
        """The server is charged to the job that started it, which must not be killed for a neighbour."""
        held, most = self._registry.order_memory(), math.inf
        for room in self._own_rooms():
            most = min(most, (held + room.free) / 2)
            if room.name != MACHINE and room.name not in job.limits:
                most = min(most, _NEIGHBOURS_SHARE * room.limit)
        return most

    def _cautious_payers(self, peer: Peer, worker: m.Attach) -> Payers:
        """A size that the user has chosen holds for the machine, but not for the cgroups of other jobs."""
        job = self._loaders[worker.job].role if worker.job in self._loaders else None
        if not isinstance(job, m.Join) or job.memory_setting != m.DEFAULT_SETTING:
            return frozenset()
        return peer.payers if self._welcome.memory_setting == m.DEFAULT_SETTING else peer.payers - {MACHINE}

    def _open_pool(self, memory: int, memory_setting: str) -> None:
        self.allocator = SegmentAllocator(memory)
        self._registry = Registry(self.allocator.budget)
        self._welcome = m.Welcome(memory, memory_setting, os.getpid())

    def _join(self, peer: Peer, join: m.Join, now: float) -> m.Welcome:
        if len(self._loaders) >= m.MOST_JOBS:
            raise ProtocolError(
                f"it has {m.MOST_JOBS} jobs, which is its limit; another POTLUCK_HOME has another"
            )
        # A server that lingers after its last job must not make the next one's POTLUCK_MEMORY void.
        if not self.in_use and join.memory_setting != self._welcome.memory_setting:
            old = self.allocator
            self._open_pool(join.memory, join.memory_setting)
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
            self._news.append((peer, job.plan))
        return self._welcome

    def _lend(self, peer: Peer, dataset: str, size: int, now: float) -> m.SegmentLease | m.PoolFull:
        self._take_back(peer)
        peer.segment = segment = self.allocator.lend(dataset, size, self._writers, now, peer.payers)
        if segment is None:
            self.allocator.budget.note_refusal(dataset, now)
            return m.PoolFull(self.allocator.room(peer.payers))
        return m.SegmentLease(segment.start, segment.end, segment.generation)

    def _take_back(self, peer: Peer) -> None:
        if peer.segment is not None:
            self.allocator.take_back(peer.segment)
            peer.segment = None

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
            pool_bytes=min(self._welcome.memory, self.allocator.most()),
            pool_used_bytes=self.allocator.used,
            saved_s=self._saved_s,
            tree=self._registry.branches(),
        )

"""The server's answer to each request. Knows nothing of sockets."""

import os
from dataclasses import dataclass

from potluck.protocol import messages as m
from potluck.protocol.wire import ProtocolError
from potluck.server.budget import Segment
from potluck.server.lender import Lender

_LONGEST_COMMAND = 200


@dataclass(eq=False)
class Peer:
    """One connection: a job's loader, one of its workers, or a command."""

    role: m.Join | m.Attach | None = None
    segment: Segment | None = None

    def is_job_of(self, worker: "Peer") -> bool:
        match self.role, worker.role:
            case m.Join(job), m.Attach(workers_job):
                return job == workers_job
        return False


class State:
    def __init__(self, memory: int, memory_setting: str) -> None:
        self.lender = Lender(memory)
        self._welcome = m.Welcome(memory, memory_setting)
        self._jobs: dict[str, m.JobStatus] = {}
        self._writers = 0
        self._decoded = self._reused = 0

    @property
    def in_use(self) -> bool:
        return bool(self._jobs or self._writers)

    def handle(self, peer: Peer, request: m.Request, now: float) -> m.Reply | None:
        match request, peer.role:
            case m.Join() as join, None if join.job not in self._jobs:
                return self._join(peer, join, now)
            case m.Attach() as attach, None:
                peer.role = attach
                self._writers += 1
                return self._welcome
            case m.Borrow(size), m.Attach(_, dataset):
                return self._lend(peer, dataset, size, now)
            case m.Report() as report, m.Join(job) | m.Attach(job):
                self._count(job, report, now)
            case m.EpochBegan(), m.Join(job, dataset):
                self._jobs[job].epoch += 1
                self.lender.note_reads(dataset, now)
                self.lender.budget.begin_epoch(job, now)
                return m.Noted()
            case m.EpochFinished(), m.Join(job, dataset):
                self.lender.note_reads(dataset, now)
                self.lender.budget.finish_epoch(job, now)
            case m.Trouble(), m.Attach():
                return m.Noted()
            case m.AskStatus() | m.Stop(), _:
                return self._status(now)
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__}")
        return None

    def part(self, peer: Peer) -> None:
        self._take_back(peer)
        if isinstance(peer.role, m.Attach):
            self._writers -= 1
        elif isinstance(peer.role, m.Join):
            del self._jobs[peer.role.job]
            self.lender.budget.leave(peer.role.job)

    def _join(self, peer: Peer, join: m.Join, now: float) -> m.Welcome:
        # A server that lingers after its last job must not make the next one's POTLUCK_MEMORY void.
        if not self.in_use and join.memory_setting != self._welcome.memory_setting:
            old, self.lender = self.lender, Lender(join.memory)
            old.pool.close()
            self._welcome = m.Welcome(join.memory, join.memory_setting)
        peer.role = join
        self._jobs[join.job] = m.JobStatus(join.pid, join.command[:_LONGEST_COMMAND])
        self.lender.budget.join(join.job, join.dataset, now)
        return self._welcome

    def _lend(self, peer: Peer, dataset: str, size: int, now: float) -> m.Lent | m.Refused:
        self._take_back(peer)
        peer.segment = segment = self.lender.lend(dataset, size, self._writers, now)
        if segment is None:
            return m.Refused(self.lender.room())
        return m.Lent(segment.start, segment.end, segment.generation)

    def _take_back(self, peer: Peer) -> None:
        if peer.segment is not None:
            self.lender.take_back(peer.segment)
            peer.segment = None

    def _count(self, job: str, report: m.Report, now: float) -> None:
        self._decoded += report.decoded
        self._reused += report.reused
        self.lender.budget.note_activity(job, now)
        if status := self._jobs.get(job):
            status.samples += report.samples
            status.decoded += report.decoded
            status.reused += report.reused

    def _status(self, now: float) -> m.Status:
        self.lender.settle(now)
        jobs = list(self._jobs.values())
        return m.Status(
            os.getpid(), jobs, self._decoded, self._reused, self._welcome.memory, self.lender.used
        )

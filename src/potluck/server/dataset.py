"""The jobs that seem to read the same samples, and what they agree on. Pure."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from potluck.protocol import messages as m
from potluck.protocol.survey import Plan
from potluck.server.matching import Witnesses
from potluck.server.tree import Tree

if TYPE_CHECKING:
    from potluck.server.order import SharedOrder

_FEWEST_FILES = 100  # For each job, before their decodes say anything.
_WASTEFUL = 1.5  # Decodes of each file, at which shared order is worth suggesting.


@dataclass(eq=False)
class Job:
    name: str
    hint: str
    status: m.JobStatus
    epoch: m.EpochBegan = field(default_factory=m.EpochBegan)
    began_at: float = 0.0
    fitted: bool = False  # The pool had room for all that its last epoch published.
    refuted: set[str] = field(default_factory=set)  # Datasets that turned out not to be its own.
    order_parts: bytearray = field(default_factory=bytearray)
    plan: Plan = field(default_factory=Plan)
    advised: bool = False
    counted_from: tuple[int, int] = (0, 0)  # Its decodes and reuses when the last job joined.


class Dataset:
    def __init__(self, name: str) -> None:
        self.name = name
        self.jobs: dict[str, Job] = {}
        self.tree = Tree()
        self.witnesses = Witnesses()
        self.order: SharedOrder | None = None
        self._round: m.Round | None = None

    def add(self, job: Job) -> None:
        self.jobs[job.name] = job
        for member in self.jobs.values():
            member.counted_from = (member.status.decoded, member.status.reused)

    def remove(self, job: Job) -> None:
        del self.jobs[job.name]
        self.tree.leave(job.name)
        self.witnesses.forget(job.name)
        self.leave_order(job)
        if not any(member.epoch.share == "all" for member in self.jobs.values()):
            self._round = None

    def begin_epoch(self, job: Job) -> m.Round | None:
        """A job under `share="all"` takes the group's round, or starts the next if it has had that one."""
        if job.epoch.share == "exact" or not job.epoch.shuffles:
            self.leave_order(job)
        if job.epoch.share != "all":
            self.tree.begin_epoch(job.name, job.epoch.luck, job.epoch.weight)
            return None
        seed, unused = job.epoch.seed, job.epoch.round
        if self._round is None or (self._round.seed == seed and self._round.number < unused):
            self._round = m.Round(seed, unused)
        self.tree.begin_epoch(job.name, f"{self._round.seed} {self._round.number}", job.epoch.weight)
        return self._round

    def begin_order(self, job: Job, size: int, samples: bytearray) -> None:
        """An order that can't be used is dropped, and the job then keeps its own."""
        import numpy as np  # Slow to import, and only shared order needs it.

        from potluck.server.order import SharedOrder

        if self.order is None:
            self.order = SharedOrder(size)
        try:
            if size != self.order.size:
                raise ValueError("the dataset has another size")
            self.order.begin(job.name, np.frombuffer(samples, np.int32))
        except ValueError:
            self.leave_order(job)

    def leave_order(self, job: Job) -> None:
        if self.order is not None:
            self.order.leave(job.name)
            self.order = self.order if len(self.order) else None

    def samples_in_flight(self) -> int:
        return sum(job.epoch.in_flight for job in self.jobs.values() if self.order and job.name in self.order)

    def length(self) -> int:
        return max((job.epoch.length for job in self.jobs.values()), default=0)

    def advice_for(self, job: Job) -> m.Advice | None:
        """Once, if the shuffling jobs that keep their own order decode the same files again and again."""
        decodes, files = [], []
        for member in self.jobs.values():
            decoded = member.status.decoded - member.counted_from[0]
            loaded = decoded + member.status.reused - member.counted_from[1]
            if member.epoch.share == "exact" and member.epoch.shuffles and loaded >= _FEWEST_FILES:
                decodes.append(decoded)
                files.append(loaded / member.epoch.weight)  # Ranks of one job read different samples.
        if job.advised or job.epoch.share != "exact" or not job.epoch.shuffles or not files:
            return None
        job.advised = (repeats := sum(decodes) / max(files)) >= _WASTEFUL
        return m.Advice(len(files), repeats) if job.advised else None

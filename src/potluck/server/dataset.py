"""The jobs that seem to read the same samples, and what they agree on. Pure."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from potluck.protocol import messages as m
from potluck.protocol.chains import Plan
from potluck.server.matching import SampleDigests, size_of
from potluck.server.tree import Tree

if TYPE_CHECKING:
    from potluck.server.order import SharedOrder

_FEWEST_FILES = 100  # For each job, before their decodes say anything.
_WASTEFUL = 1.5  # Decodes of each file, at which shared order is worth suggesting.


@dataclass(eq=False)
class DatasetJob:
    """What the server knows of one job."""

    name: str
    hint: str
    status: m.JobStatus
    epoch: m.EpochBegan = field(default_factory=m.EpochBegan)
    began_at: float = 0.0
    fitted: bool = False  # The pool had room for all that its last epoch published.
    ruled_out: set[str] = field(default_factory=set)  # Datasets that turned out not to be its own.
    order_parts: bytearray = field(default_factory=bytearray)
    order_length: int = 0  # Of the last order that it has sent, as far as that has been kept.
    order_size: int = 0  # Of the dataset, by that order.
    is_sending: bool = False  # More parts of an order are to come.
    lacks_memory: bool = False  # The server had no room for its last order.
    plan: Plan = field(default_factory=Plan)
    advised: bool = False
    counted_from: tuple[int, int] = (0, 0)  # Its decodes and reuses when the jobs last changed.


class Dataset:
    """The jobs of one dataset, with their tree, their shared order and their round."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.jobs: dict[str, DatasetJob] = {}
        self.tree = Tree()
        self.digests = SampleDigests()
        self.order: SharedOrder | None = None
        self._round: m.Round | None = None
        self._passes = 0.0  # The epochs begun on it. Those of a job's ranks add up to one.

    @property
    def is_in_first_pass(self) -> bool:
        return self._passes < 1.001

    def add(self, job: DatasetJob) -> None:
        self.jobs[job.name] = job
        self._count_afresh()

    def remove(self, job: DatasetJob) -> None:
        del self.jobs[job.name]
        self.tree.leave(job.name)
        self.digests.forget(job.name)
        self.leave_order(job)
        if not any(other.epoch.share == "all" for other in self.jobs.values()):
            self._round = None

    def begin_epoch(self, job: DatasetJob) -> m.Round | None:
        """Start a job's epoch. Under "all", return the group's round, or the next if the job has had that."""
        self._passes += job.epoch.weight * (1 + job.epoch.unannounced)
        if job.epoch.share == "exact" or not job.epoch.shuffles:
            self.leave_order(job)
        if job.epoch.share != "all":
            self.tree.begin_epoch(job.name, job.epoch.rng_id, job.epoch.weight)
            return None
        seed, unused = job.epoch.seed, job.epoch.round
        if self._round is None or (self._round.seed == seed and self._round.number < unused):
            self._round = m.Round(seed, unused)
        self.tree.begin_epoch(job.name, f"{self._round.seed} {self._round.number}", job.epoch.weight)
        return self._round

    def note_sightings(self, job: DatasetJob, report: m.Report) -> bool:
        """Take in a report's sampled keys, and return whether to plan again."""
        changed = self.tree.note_sightings(job.name, report.sightings)
        if changed and job.name in self.tree.shared_draws:
            self._count_afresh()  # Its draws may have turned out to be its own.
        return changed

    def begin_order(self, job: DatasetJob, size: int, samples: bytearray) -> None:
        """Add a job's epoch to the shared order. If it can't be used, the job keeps its own order."""
        try:
            import numpy as np  # Slow to import, and only shared order needs it.

            from potluck.server.order import SharedOrder, is_dense_enough

            if not is_dense_enough(len(samples) // 4, size) or (self.order and size != self.order.size):
                raise ValueError("the dataset has another size, or one out of proportion to the epoch")
            self.order = self.order or SharedOrder(size)
            self.order.begin(job.name, np.frombuffer(samples, np.int32), is_shard=job.epoch.weight < 1)
        except ValueError:
            self.leave_order(job)
        except (ImportError, MemoryError):  # Its tables may be half written. The jobs send theirs again.
            self.order = None

    def leave_order(self, job: DatasetJob) -> None:
        if self.order is not None:
            self.order.leave(job.name)
            self.order = self.order if len(self.order) else None

    def order_memory(self) -> int:
        """Return the most bytes that shared order takes, with the orders that are still arriving."""
        jobs = [job for job in self.jobs.values() if job.is_sending or job.name in (self.order or ())]
        width = 1 << max(0, (len(jobs) - 1).bit_length() - 3)  # Bytes that have a bit for each job.
        # Two tables, and two more and two of flags while an epoch begins.
        tables = max((job.order_size for job in jobs), default=0) * (4 * width + 2)
        return tables + sum(4 * job.order_length + len(job.order_parts) for job in jobs)

    def samples_in_flight(self) -> int:
        return sum(job.epoch.in_flight for job in self.jobs.values() if self.order and job.name in self.order)

    def length(self) -> int:
        return max((job.epoch.length for job in self.jobs.values()), default=0)

    def advice_for(self, job: DatasetJob) -> m.Advice | None:
        """Return advice, once, if shuffling jobs in their own orders decode the same files repeatedly."""
        if job.advised or job.epoch.share != "exact" or not job.epoch.shuffles:
            return None
        decodes, epochs, lengths = 0, [], []
        for other in self.jobs.values():
            decoded = other.status.decoded - other.counted_from[0]
            loaded = decoded + other.status.reused - other.counted_from[1]
            if other.epoch.share == "exact" and other.epoch.shuffles and loaded >= _FEWEST_FILES:
                decodes += decoded
                lengths.append(max(1, other.epoch.length))
                epochs.append(loaded / other.epoch.weight / lengths[-1])  # A rank reads only its share.
        if not epochs or job.name in self.tree.shared_draws:  # It may have the others' order already.
            return None
        repeats = decodes / max(epochs) / _distinct_samples(lengths, size_of(job.hint))
        job.advised = repeats >= _WASTEFUL
        return m.Advice(len(epochs), repeats) if job.advised else None

    def _count_afresh(self) -> None:
        for other in self.jobs.values():
            other.counted_from = (other.status.decoded, other.status.reused)


def _distinct_samples(lengths: list[int], size: int) -> int:
    """Guess how many samples the jobs read. Subsets of one length are equal, unless they add up to all."""
    divided = abs(sum(lengths) - size) <= len(lengths)
    return max(*lengths, size if divided else min(size, sum(set(lengths))))

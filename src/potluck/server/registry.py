"""Which job reads which dataset, and what each event of a job means for its order, tree and budget. Pure."""

import array
import math

import msgspec

from potluck.protocol import messages as m
from potluck.protocol.chains import Chain
from potluck.protocol.wire import ProtocolError
from potluck.server.dataset import Dataset, DatasetJob
from potluck.server.matching import choose_dataset
from potluck.server.memory.budget import Budget

_MOST_IDLE_DATASETS = 32  # Their trees remember what was published, for jobs that come back.
_MOST_BRANCHES = 1000
_WINDOW_IN_FLIGHTS = 2  # A value must outlast the queue of the job that made it, and of the one that follows.


class Registry:
    """The jobs, grouped by the dataset that they seem to read."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.jobs: dict[str, DatasetJob] = {}
        self._datasets: dict[str, Dataset] = {}
        self._dataset_of: dict[str, Dataset] = {}
        self.replanned: set[str] = set()  # Jobs whose workers have yet to be sent their new plan.

    def dataset_name(self, job: str, hint: str) -> str:
        """Return the name of a job's dataset, or the hint if the job or its server has gone."""
        return self._dataset_of[job].name if job in self._dataset_of else hint

    def join(self, job: DatasetJob, now: float) -> None:
        hints = {name: [j.hint for j in dataset.jobs.values()] for name, dataset in self._datasets.items()}
        name = choose_dataset(job.hint, hints, job.ruled_out)
        dataset = self._datasets[name] = self._datasets.pop(name, Dataset(name))
        self.jobs[job.name], self._dataset_of[job.name] = job, dataset
        dataset.add(job)
        self._budget.join(job.name, name, now)

    def leave(self, name: str) -> None:
        dataset = self._dataset_of.pop(name)
        dataset.remove(self.jobs.pop(name))
        self._budget.leave(name)
        self._replan(dataset)
        for idle in [name for name, other in self._datasets.items() if not other.jobs][:-_MOST_IDLE_DATASETS]:
            del self._datasets[idle]

    def begin_epoch(self, name: str, epoch: m.EpochBegan, now: float) -> m.Round | None:
        job, dataset = self.jobs[name], self._dataset_of[name]
        job.epoch, job.began_at, job.status.share = epoch, now, epoch.share
        job.status.epoch += 1 + epoch.unannounced
        self._budget.begin_epoch(name, now)
        round_ = dataset.begin_epoch(job)
        self._replan(dataset)
        return round_

    def finish_epoch(self, name: str, now: float) -> None:
        job, dataset = self.jobs[name], self._dataset_of[name]
        job.fitted = self._budget.turnover(dataset.name).short_at < job.began_at
        self._budget.finish_epoch(name, now)
        dataset.tree.stop_sharing_draws(name)
        self._replan(dataset)

    def observe(self, name: str, chains: list[Chain]) -> None:
        if (dataset := self._dataset_of.get(name)) and dataset.tree.observe(name, chains):
            self._replan(dataset)

    def count(self, name: str, report: m.Report, now: float) -> float:
        """Add a report to its job's totals, and return the CPU seconds that the reuse has saved."""
        self._budget.record_activity(name, now)
        if name not in self.jobs:
            return 0.0
        status, dataset = self.jobs[name].status, self._dataset_of[name]
        status.samples += report.samples
        status.decoded += report.decoded
        status.reused += report.reused
        if dataset.note_sightings(self.jobs[name], report):
            self._replan(dataset)
        if other := dataset.digests.contradicted(name, report.digests):
            self._reassign(dataset, max(name, other, key=list(dataset.jobs).index), now)
        return sum(dataset.tree.count_reuse(node, count) for node, count in report.hits.items())

    def advice_for(self, name: str) -> m.Advice | None:
        job, dataset = self.jobs[name], self._dataset_of[name]
        return dataset.advice_for(job) if self._budget.turnover(dataset.name).short_at > -math.inf else None

    def order_memory(self) -> int:
        return sum(dataset.order_memory() for dataset in self._datasets.values())

    def add_to_order(self, name: str, part: m.OrderPart, most_memory: float = math.inf) -> None:
        """Store a part of a job's order. Past `most_memory` for all orders, the job keeps its own order."""
        job, dataset = self.jobs[name], self._dataset_of[name]
        if len(job.order_parts) + len(part.samples) > 4 * part.size:
            raise ProtocolError("an epoch's order is longer than its dataset")
        job.lacks_memory &= job.is_sending
        if not job.lacks_memory:
            job.is_sending, job.order_size = True, part.size
            job.order_parts += part.samples
            if self.order_memory() > most_memory:
                job.lacks_memory, job.order_parts, job.order_length, job.order_size = True, bytearray(), 0, 0
                dataset.leave_order(job)
        job.is_sending = not part.last
        if part.last and not job.lacks_memory:
            samples, job.order_parts = job.order_parts, bytearray()
            job.order_length = len(samples) // 4
            dataset.begin_order(job, part.size, samples)

    def choose(self, name: str, count: int) -> m.ProposedSamples:
        job, dataset = self.jobs[name], self._dataset_of[name]
        if dataset.order is None or name not in dataset.order:
            return m.ProposedSamples(b"", job.lacks_memory)
        turnover = self._budget.turnover(dataset.name)
        # Where the pool holds everything, jobs share it all in any order, and keep their own.
        fits = job.fitted and turnover.short_at < job.began_at
        clock = dataset.order.clock
        samples = dataset.order.take(name, count, None if fits else turnover.clock - turnover.gone_until)
        turnover.clock += dataset.order.clock - clock
        turnover.lifetime = _WINDOW_IN_FLIGHTS * dataset.samples_in_flight() if len(dataset.order) > 1 else 0
        return m.ProposedSamples(array.array("i", samples).tobytes())

    def branches(self) -> list[m.Branch]:
        nodes = [pair for d in self._datasets.values() for root in d.tree.roots for pair in root.walk()]
        return [
            m.Branch(
                depth=depth,
                name=node.step.name,
                jobs=[self.jobs[name].status.number for name in node.jobs],
                cost_us=None if node.stats.cost_us is None else node.stats.cost_us + node.stats.own_us,
                size=node.stats.size,
                published=node.published,
                reused=node.stats.reused,
            )
            for depth, node in nodes[:_MOST_BRANCHES]
        ]

    def _reassign(self, dataset: Dataset, name: str, now: float) -> None:
        job = self.jobs[name]
        job.ruled_out.add(dataset.name)
        self.leave(name)
        self.join(job, now)
        self._budget.begin_epoch(name, now)
        self._dataset_of[name].begin_epoch(job)
        self._replan(self._dataset_of[name])

    def _replan(self, dataset: Dataset) -> None:
        share = self._budget.capacity / max(1, sum(bool(other.jobs) for other in self._datasets.values()))
        for name, plan in dataset.tree.rebuild(share / max(1, dataset.length())).items():
            is_rereading = 0 < dataset.length() <= self.jobs[name].status.samples
            plan = msgspec.structs.replace(
                plan, is_first_pass=dataset.is_in_first_pass, is_rereading=is_rereading
            )
            if plan != self.jobs[name].plan:
                self.jobs[name].plan = plan
                self.replanned.add(name)

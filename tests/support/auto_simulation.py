"""Jobs on a simulated machine, with the real controller and the server's real claims.

A batch first waits on storage and then needs a CPU. The CPUs are shared evenly among all who need one.
"""

import heapq
import itertools
import math
import random
from dataclasses import dataclass

from potluck.loader.autoscale.controller import Controller, Limits
from potluck.loader.autoscale.load import BatchCost
from potluck.protocol import messages as m
from potluck.server.shares import Demands

MB = 1 << 20
GB = 1 << 30


@dataclass(frozen=True)
class Work:
    """For one batch."""

    cpu_s: float
    wait_s: float = 0.0
    step_s: float = 0.001
    noise: float = 0.2
    rare: tuple[float, float] = (0.0, 0.0)  # The chance of a slow sample, and its wait.
    storage_lanes: float = math.inf  # Beyond so many readers, all slow down.
    batch_bytes: int = 20 * MB
    private: int = 30 * MB
    leak: int = 0
    most_leaked: float = math.inf
    pause: tuple[int, float] = (0, 0.0)  # Every so many batches, the trainer stops for so long.
    start_s: float = 0.02
    epoch_batches: float = math.inf
    persistent: bool = True


class Machine:
    def __init__(self, cpus, memory=512 * GB, seed=0, counts_queue=True):
        self.cpus, self.memory, self.counts_queue = cpus, memory, counts_queue
        self.chance, self.claims, self.jobs = random.Random(seed), Demands(), []
        self.now = self.peak = 0.0
        self._served = 0.0  # The CPU time that a process would have had, had it been running all along.
        self._timers, self._running, self._order = [], [], itertools.count()

    @property
    def used(self):
        return sum(job.memory for job in self.jobs)

    def after(self, seconds, then):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), then))

    def compute(self, seconds, then):
        heapq.heappush(self._running, (self._served + seconds, next(self._order), then))

    def run(self, seconds):
        """Each job's batches a second."""
        before, end = [job.delivered for job in self.jobs], self.now + seconds
        self.after(seconds, lambda: None)
        while self.now < end:
            speed = min(1, self.cpus / max(1, len(self._running)))
            done_at = self.now + (self._running[0][0] - self._served) / speed if self._running else math.inf
            at, queue = (
                (done_at, self._running)
                if done_at < self._timers[0][0]
                else (self._timers[0][0], self._timers)
            )
            self._served, self.now = self._served + (at - self.now) * speed, at
            heapq.heappop(queue)[2]()
        return [(job.delivered - count) / seconds for job, count in zip(self.jobs, before, strict=True)]


@dataclass(eq=False)
class Worker:
    serial: int
    made: int = 0
    leaked: int = 0
    cold: bool = True
    ready: bool = False
    retiring: bool = False


class Job:
    def __init__(self, machine, work, fixed=None, stored=None):
        self.machine, self.work, self.fixed = machine, work, fixed
        self.controller = Controller(*(fixed or (min(2, machine.cpus), 2)), lambda _: stored)
        self.controller.start_s, self.controller.restarts = work.start_s, not work.persistent
        self.most_workers = min(512, max(32, 16 * machine.cpus))
        self.workers, self._idle, self._done, self._serials = [], [], set(), itertools.count()
        self.delivered = self._posted = self._taken = self._reading = self._epoch_start = 0
        self.changes = self.started = 0
        self._tick_at, self._asked_at, self._step_s = 0.0, machine.now, 0.0
        machine.jobs.append(self)
        self._resize()
        self._post()
        self._watch()

    @property
    def memory(self):
        batches = (self._taken - self.delivered + 2) * self.work.batch_bytes
        return batches + sum(self.work.private + worker.leaked for worker in self.workers if worker.made)

    def _watch(self):
        if self._asked_at is not None:
            self._tick()
        self.machine.after(0.1, self._watch)

    def _tick(self):
        machine, controller = self.machine, self.controller
        if self.fixed or machine.now < self._tick_at:
            return
        self._tick_at, before = machine.now + 0.099, controller.workers
        held = controller.footprints.held
        cpus, memory = controller.wants(machine.now, self.most_workers) or (before, held)
        free = {"machine": max(0, machine.memory - machine.used)}
        demand = m.Demand(cpus, memory, held, range(machine.cpus), {}, free)
        grant = machine.claims.grant(str(id(self)), demand, machine.now)
        is_applied = len(self.workers) == before and all(worker.ready for worker in self.workers)
        limits = Limits(grant.cpus, grant.memory, self.most_workers)
        controller.decide(machine.now, limits, is_applied)
        active = {worker.serial: worker for worker in self.workers if not worker.retiring}
        for serial in controller.to_recycle(active, limits):
            active[serial].retiring = True
        self.changes += controller.workers != before
        self._resize()
        self._post()

    def _resize(self):
        for worker in [worker for worker in self.workers if not worker.retiring][self.controller.workers :]:
            worker.retiring = True
        for worker in [worker for worker in self._idle if worker.retiring]:
            self._idle.remove(worker)
            self._free(worker)
        for place in range(self.controller.workers - len(self.workers)):
            self.workers.append(worker := Worker(next(self._serials)))
            self.started += 1
            self.machine.after((place + 1) * self.work.start_s, lambda worker=worker: self._free(worker))

    def _post(self):
        end = self._epoch_start + self.work.epoch_batches
        self._posted = max(self._posted, min(self.delivered + self.controller.depth, end))
        while self._idle and self._taken < self._posted:
            self._taken += 1
            self._make(self._idle.pop(self.machine.chance.randrange(len(self._idle))), self._taken - 1)

    def _free(self, worker):
        worker.ready = True
        if worker.retiring:
            self.workers.remove(worker)
            self.controller.footprints.forget(worker.serial, self.machine.now)
        else:
            self._idle.append(worker)
            self._post()

    def _vary(self, seconds):
        return seconds * self.machine.chance.lognormvariate(-(self.work.noise**2) / 2, self.work.noise)

    def _make(self, worker, task):
        machine, work, began = self.machine, self.work, self.machine.now
        self._reading += 1
        cpu_s = self._vary(work.cpu_s) * (1.5 if worker.cold else 1)
        wait_s = self._vary(work.wait_s) * max(1, self._reading / work.storage_lanes)
        wait_s += work.rare[1] * (machine.chance.random() < work.rare[0])

        def compute():
            self._reading -= 1
            machine.compute(cpu_s, finish)

        def finish():
            wall_s = machine.now - began
            queued_s = max(0, wall_s - cpu_s - wait_s) * machine.counts_queue
            self._finish_task(
                worker, task, BatchCost(began, wall_s, cpu_s, queued_s, 32, work.batch_bytes, worker.cold)
            )

        machine.after(wait_s, compute)

    def _finish_task(self, worker, task, cost):
        machine, work = self.machine, self.work
        worker.made, worker.cold = worker.made + 1, False
        worker.leaked = min(worker.leaked + work.leak, work.most_leaked)
        if work.leak or worker.made == 1:
            machine.peak = max(machine.peak, machine.used)
        if not self.fixed:
            buffers = work.batch_bytes * (self._taken - self.delivered + 2) // len(self.workers)
            self.controller.record_batch(cost)
            self.controller.footprints.record(
                worker.serial, machine.now, work.private + worker.leaked, buffers, work.start_s
            )
        self._done.add(task)
        self._free(worker)
        self._deliver()

    def _ask(self):
        self._asked_at = self.machine.now
        if self.delivered == self._epoch_start + self.work.epoch_batches:
            self._epoch_start, self.controller.epoch_batches = self.delivered, self.work.epoch_batches
            for worker in self.workers:
                worker.cold, worker.retiring = True, worker.retiring or not self.work.persistent
            self._resize()
            self._post()
        self._tick()
        self._deliver()

    def _deliver(self):
        if self._asked_at is None or self.delivered not in self._done:
            return
        if not (first := self.delivered == self._epoch_start):
            self.controller.record_step(self._step_s)
        self.controller.record_wait(self.machine.now - self._asked_at, first)
        self._done.remove(self.delivered)
        self.delivered, self._asked_at = self.delivered + 1, None
        self._post()
        every, pause_s = self.work.pause
        self._step_s = self._vary(self.work.step_s) + (pause_s if every and not self.delivered % every else 0)
        self.machine.after(self._step_s, self._ask)


def best_fixed(cpus, work, settings, jobs=1, seconds=20):
    """The highest total rate of any of the settings."""
    rates = []
    for setting in settings:
        machine = Machine(cpus)
        for _ in range(jobs):
            Job(machine, work, fixed=setting)
        machine.run(5)
        rates.append(sum(machine.run(seconds)))
    return max(rates)

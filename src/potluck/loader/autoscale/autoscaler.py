"""The controller's inputs: this job's limits, its share from the server, and stored tunings."""

import math
import os
import threading
from collections import deque
from pathlib import Path

from potluck.client.job import Job
from potluck.loader.autoscale.controller import Controller, Limits
from potluck.loader.autoscale.host import this_machine
from potluck.machine.cpus import allowed_cpus, cpu_quotas, usable_cpus
from potluck.machine.memory import rooms
from potluck.protocol import messages as m
from potluck.server.shares import share_of
from potluck.stored.tunings import Setting, StoredResults, Traits

_FIRST_WORKERS = 2  # Until something is known of their size, and of the other ranks.
_DEMAND_S = 0.5
_CPU_LIMITS_S = 2.0
_AMPLE_S, _AMPLE = 1.0, 8  # With so many times the workers' memory free, a reading of it may get so old.
_WORKERS_PER_CPU, _LOWEST_CEILING, _HIGHEST_CEILING = 16, 32, 512
_FILES_PER_WORKER = 8  # A worker takes three. The rest are for the script.


class Autoscaler:
    """Runs a loader's controller within the current limits, and stores what it settles on."""

    def __init__(self, folder: Path, prefetch_factor: int) -> None:
        cpus = usable_cpus()
        self.most_workers = _most_workers(cpus)
        self._stored, self._is_stored = StoredResults(folder), False
        self.controller = Controller(min(_FIRST_WORKERS, math.ceil(cpus)), prefetch_factor, self._recall)
        self.workers = self.controller.workers  # At work now, which lags behind the controller's choice.
        self.last_epoch_s = math.inf
        self.exited: deque[int] = deque()  # Workers' serials. A finalizer may add some, in any thread.
        self._grant: m.Grant | None = None
        self._demand_at = self._cpu_limits_at = self._free_at = 0.0
        self._free: dict[str, int] = {}

    def update(self, now: float, job: Job | None, most_workers: int, is_applied: bool) -> Limits:
        """Let the controller decide, and return the limits that it was under."""
        while self.exited:
            self.controller.footprints.forget(self.exited.popleft(), now)
        demand = self._demand(now, most_workers)
        if now >= self._demand_at:
            self._demand_at = now + _DEMAND_S
            self._grant = job.demand(demand) if job else None
        own = share_of(demand)  # Fresher than a grant, which matters when memory is running out.
        grant = self._grant or own
        limits = Limits(min(own.cpus, grant.cpus), min(own.memory, grant.memory), most_workers)
        self.controller.decide(now, limits, is_applied)
        if limits.cpus == own.cpus and most_workers == self.most_workers:
            self._store_setting()
        return limits

    def _recall(self, traits: Traits) -> Setting | None:
        setting = self._stored.recall(this_machine(), traits)
        self._is_stored = setting is not None
        return setting

    def _store_setting(self) -> None:
        """Store a settled setting, in a thread. It replaces none, since `tune` measures better."""
        if not self._is_stored and (found := self.controller.settled_setting()):
            self._is_stored, arguments = True, (this_machine(), *found)
            threading.Thread(target=self._stored.remember, args=arguments, name="potluck-tunings").start()

    def _demand(self, now: float, most_workers: int) -> m.Demand:
        if now >= self._cpu_limits_at:
            self._cpu_limits_at = now + _CPU_LIMITS_S
            self._mask, self._quotas = allowed_cpus(), cpu_quotas()
        held = self.controller.footprints.held
        cpus, memory = self.controller.wants(now, most_workers) or (self.controller.workers, held)
        if now >= self._free_at or min(self._free.values()) < _AMPLE * max(held, memory):
            self._free_at, self._free = now + _AMPLE_S, {room.name: room.free for room in rooms()}
        quotas = {name: min(quota, m.MOST_CPUS) for name, quota in self._quotas.items()}
        return m.Demand(min(cpus, len(self._mask)), memory, held, sorted(self._mask), quotas, self._free)


def _most_workers(cpus: float) -> int:
    most = min(max(_LOWEST_CEILING, math.ceil(_WORKERS_PER_CPU * cpus)), _HIGHEST_CEILING)
    files = os.sysconf("SC_OPEN_MAX")
    return most if files < 0 else max(_FIRST_WORKERS, min(most, files // _FILES_PER_WORKER))

"""What each job with `num_workers="auto"` last asked for, and so what it may use. Pure."""

from potluck.protocol import messages as m
from potluck.server.shares import JobDemand, share_of

LAPSE_S = 3.0  # A job that is paused, validating or between epochs falls silent, and others get its CPUs.


class Demands:
    def __init__(self) -> None:
        self._claims: dict[str, tuple[float, JobDemand]] = {}

    def grant(self, job: str, demand: m.Demand, now: float) -> m.Grant:
        claim = JobDemand(
            demand.cpus, demand.memory, demand.held, frozenset(demand.mask), demand.quotas, demand.free
        )
        self.drop(job)
        # The newest first, since what they saw free is the nearest to the truth.
        others = [other for at, other in reversed(self._claims.values()) if now - at < LAPSE_S]
        self._claims[job] = now, claim
        return m.Grant(*share_of(claim, others))

    def drop(self, job: str) -> None:
        self._claims.pop(job, None)

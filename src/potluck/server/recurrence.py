"""Learning which nodes' values recur, from the keys of a sample of the files. Pure."""

from collections import defaultdict, deque
from typing import NamedTuple

from potluck.protocol.chains import Sighting

_MOST_FILES = 4096  # Pairs of a node and a file.
_MOST_VISITS = 4  # For each of those.
_FEWEST_TRIALS, _LATEST_TRIALS = 2, 8
_MOSTLY = 0.7  # A step that flips a coin repeats itself half of the time.


class Visit(NamedTuple):
    """One epoch of one job."""

    job: str
    epoch: int
    rng_id: str  # Equal for jobs that should make the same draws.


class _Trials(deque[bool]):
    def __init__(self) -> None:
        super().__init__(maxlen=_LATEST_TRIALS)

    def verdict(self) -> bool | None:
        return sum(self) >= _MOSTLY * len(self) if len(self) >= _FEWEST_TRIALS else None


class Recurrence:
    """Compares the operations that a file has had up to a node with those that it had on earlier visits."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, bytes], dict[Visit, bytes]] = {}  # By file and node.
        self._in_time: dict[bytes, _Trials] = defaultdict(_Trials)
        self._among_jobs: dict[tuple[bytes, str], _Trials] = defaultdict(_Trials)

    def is_fixed(self, node: bytes) -> bool | None:
        """Whether the node's values recur whatever the draws, or None if that isn't known yet."""
        return self._in_time[node].verdict() if node in self._in_time else None

    def draws_differ(self, node: bytes, job: str) -> bool:
        """Whether the job's values differ from those of all the jobs that should make the same draws."""
        return (node, job) in self._among_jobs and self._among_jobs[node, job].verdict() is False

    def leave(self, job: str) -> None:
        for key in [key for key in self._among_jobs if key[1] == job]:
            del self._among_jobs[key]

    def observe(self, visit: Visit, sightings: list[Sighting]) -> bool:
        """Take in a job's sightings, and return whether any verdict has changed."""
        nodes = {node for node, _, _ in sightings}
        before = [(self.is_fixed(node), self.draws_differ(node, visit.job)) for node in nodes]
        for node, file, operations in sightings:
            seen = self._seen.setdefault((file, node), {})
            if visit not in seen:
                self._compare(node, visit, operations, seen)
                seen[visit] = operations
                if len(seen) > _MOST_VISITS:
                    del seen[next(iter(seen))]
        if len(self._seen) > _MOST_FILES:
            self._forget()
        return before != [(self.is_fixed(node), self.draws_differ(node, visit.job)) for node in nodes]

    def _compare(self, node: bytes, visit: Visit, operations: bytes, seen: dict[Visit, bytes]) -> None:
        own = [theirs for other, theirs in seen.items() if other.job == visit.job]
        alike = {
            o.job: theirs for o, theirs in seen.items() if o.job != visit.job and o.rng_id == visit.rng_id
        }
        if own:
            self._in_time[node].append(operations == own[-1])
        elif any(theirs == operations and other.rng_id != visit.rng_id for other, theirs in seen.items()):
            self._in_time[node].append(True)  # A mismatch would prove nothing: its parameters may differ.
        if alike:
            matching = [job for job, theirs in alike.items() if theirs == operations]
            self._among_jobs[node, visit.job].append(bool(matching))
            for job in matching:
                self._among_jobs[node, job].append(True)

    def _forget(self) -> None:
        """Keep the files whose keys are lowest, which are the likeliest to be sampled again."""
        self._seen = {key: self._seen[key] for key in sorted(self._seen)[: _MOST_FILES // 2]}
        nodes = {node for _, node in self._seen}
        for node in self._in_time.keys() - nodes:
            del self._in_time[node]
        for key in [key for key in self._among_jobs if key[0] not in nodes]:
            del self._among_jobs[key]

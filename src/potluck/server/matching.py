"""Guessing which jobs read the same samples. Pure. A wrong guess loses sharing and can't change any data.

A job's hint is `SIZE:PATHS`, where PATHS is a hash of its file names, or empty if they aren't known.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

_MOST_DIGESTS = 1 << 13  # They take 1.5 MB of the memory of the job that started the server.
_LEAST_CONFLICTS = 3


def choose_dataset(
    hint: str, hints_by_dataset: Mapping[str, Collection[str]], ruled_out: Collection[str]
) -> str:
    """Return the dataset that a job with this hint joins: one with jobs already, if it may be the same."""
    candidates = [name for name, hints in hints_by_dataset.items() if name not in ruled_out and hints]
    for fits in (str.__eq__, _may_match):
        for name in candidates:
            hints = hints_by_dataset[name]
            if any(fits(hint, other) for other in hints) and all(_may_match(hint, other) for other in hints):
                return name
    name = hint
    while name in ruled_out or hints_by_dataset.get(name):
        name += "+"
    return name


def size_of(hint: str) -> int:
    size = hint.partition(":")[0]
    return int(size) if size.isdecimal() else 0


def _may_match(hint: str, other: str) -> bool:
    (size, _, paths), (other_size, _, other_paths) = hint.partition(":"), other.partition(":")
    return size == other_size and (paths == other_paths or not paths or not other_paths)


class SampleDigests:
    """Digests of the files that jobs found at some samples. Jobs that keep disagreeing are separated."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[str, bytes]] = {}
        self._conflicts: Counter[frozenset[str]] = Counter()  # Conflicts less agreements, for each two jobs.

    def contradicted(self, job: str, digests: Iterable[tuple[int, bytes]]) -> str | None:
        """Record a job's digests, and return another job whose samples evidently differ, if any."""
        for sample, key in digests:
            other, seen = self._seen.get(sample, (job, key))
            if other == job:
                if len(self._seen) < _MOST_DIGESTS:
                    self._seen[sample] = (job, key)
                continue
            pair = frozenset((job, other))
            self._conflicts[pair] += 1 if seen != key else -1
            if self._conflicts[pair] >= _LEAST_CONFLICTS:
                return other
        return None

    def forget(self, job: str) -> None:
        self._seen = {sample: seen for sample, seen in self._seen.items() if seen[0] != job}
        self._conflicts = Counter({pair: count for pair, count in self._conflicts.items() if job not in pair})

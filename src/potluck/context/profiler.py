"""The chain profiler: what one fetcher measures about its chains in one epoch."""

import time

from potluck.context.counters import Note
from potluck.context.places import Place
from potluck.protocol.chains import DECODE, MOST_CHAINS, Plan

_FIRST_RUNS = 8
_EARLY_INTERVAL = 37  # A prime, so that each of a sample's several files or chains has its turn.
_EARLY_RUNS, _LATE_INTERVAL = 400, 367  # Timing a run costs ten times as much as a small image's run.

Started = tuple[float, float]


def _interval(count: int) -> int:
    return _EARLY_INTERVAL if count < _EARLY_RUNS else _LATE_INTERVAL


def _is_due(count: int) -> bool:
    return count <= _FIRST_RUNS or count % _interval(count) == 0


class ChainProfiler:
    """Picks the runs that are timed or sampled, and holds the places of their chains.

    A run is the way of one file through the dataset's code, or of one other value through a `Compose`.
    """

    def __init__(self) -> None:
        self.decode = Place(DECODE, "decode")  # The root of the chains that start from a file.
        self.decode.kind = "fixed"
        self.keyless = Place(b"", "")  # The root of the others.
        self.recording_steps: set[int] = set()  # The `id` of each step whose Pillow calls were recorded.
        self.changed = False
        self._standalone: dict[bytes, Place] = {}
        self._runs = self._timed_runs = self._places_sent = 0
        self._measured_s = 0.0

    def start_run(self) -> bool:
        """Count a run, and return whether it is to be timed."""
        self._runs += 1
        self._timed_runs += (is_due := _is_due(self._runs))
        return is_due

    def times_next_run(self) -> bool:
        return _is_due(self._runs + 1)

    def samples(self, key: bytes) -> bool:
        """Return whether to report this file's keys. Every job and epoch picks much the same files."""
        share = max(_FIRST_RUNS / self._runs, 1 / _interval(self._runs))
        return key[0] * 256 + key[1] < share * 65536

    def times_decode(self) -> bool:
        """Return whether to time a decode in an untimed run. Reading a thread's clock may cost its core."""
        return self.decode.deferred.count < _FIRST_RUNS

    def times_node(self, node: bytes) -> bool:
        """Return whether to time this computation of a standalone node."""
        place = self._standalone.get(node)
        return place is None or place.deferred.count < _FIRST_RUNS or _is_due(place.runs + 1)

    def start(self) -> Started:
        return time.thread_time(), self._measured_s

    def stop(self, started: Started) -> float:
        """Return this thread's CPU time since `start`, without what was measured in between."""
        began, measured_s = started
        elapsed_s, inner_s = time.thread_time() - began, self._measured_s - measured_s
        self._measured_s, self.changed = measured_s + elapsed_s, True
        return max(elapsed_s - inner_s, 0.0)

    def size_of(self, node: bytes) -> int:
        return (place.size or 0) if (place := self._standalone.get(node)) else 0

    def note_standalone(
        self, name: str, node: bytes, cost_s: float | None, size: int, reason: str | None
    ) -> None:
        """Record a call of a shared function, or of a decoder other than Pillow's. Neither is in a chain."""
        if node in self._standalone or len(self._standalone) < MOST_CHAINS - 1:
            place = self._standalone.get(node) or self._standalone.setdefault(node, Place(node, name))
            self.changed |= _is_due(place.runs) or reason != place.not_shared
            place.kind, place.not_shared = "private" if reason else "function", reason
            place.note_size(size)
            if cost_s is not None:
                place.deferred.add(cost_s)

    def has_new_places(self) -> bool:
        """Return whether a file's chain has grown since the last call, so that the plan may be outdated."""
        sent, self._places_sent = self._places_sent, len(self.decode.tree)
        return 1 < self._places_sent != sent and self._runs <= _FIRST_RUNS

    def notes(self, plan: Plan | None) -> list[tuple[Note, ...]]:
        """Return the measurements of each chain's steps. `plan` is None where there is no pool."""
        places = [*self._standalone.values(), *self.decode.tree, *self.keyless.tree]
        ends = [place for place in places if place.runs and not any(c.runs for c in place.children.values())]
        chains = [[place for place in end.path() if place is not self.keyless] for end in ends[:MOST_CHAINS]]
        notes = {place: self._note(place, plan) for place in {place for chain in chains for place in chain}}
        return [tuple(notes[place] for place in chain) for chain in chains]

    def _note(self, place: Place, plan: Plan | None) -> Note:
        published = plan is not None and (
            not plan.withhold_decodes
            if place is self.decode
            else place.kind == "function" or place.node in plan.publish
        )
        standalone = place.node in self._standalone
        total_us = sum(times.mean_us * times.count for times in (place.own, place.deferred))
        timed_us = total_us / max(place.deferred.count if standalone else self._timed_runs, 1)
        return Note(place.step(), place.no_kernel, place.not_shared, published, standalone, timed_us)

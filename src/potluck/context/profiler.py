"""The chain profiler: what one fetcher measures about its chains in one epoch."""

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from potluck.context.counters import Note
from potluck.context.meter import Meter, StepTime
from potluck.protocol.chains import DECODE, LONGEST_CHAIN, MOST_CHAINS, Kind, Plan, Step

_FIRST_RUNS = 8
_EARLY_INTERVAL = 37  # A prime, so that each of a sample's several chains has its turn.
_EARLY_RUNS, _LATE_INTERVAL = 1200, 367  # Timing a run costs ten times as much as a small image's run.
_NO_KEY = "its input is not a file as it was decoded"
_AFTER_UNKNOWN = "it follows a step that is not shared"


def _is_due(count: int) -> bool:
    return count <= _FIRST_RUNS or count % (_EARLY_INTERVAL if count < _EARLY_RUNS else _LATE_INTERVAL) == 0


class PrefixStep(NamedTuple):
    """What the profiler needs to know about one step of a chain's cacheable prefix."""

    node: bytes
    name: str
    no_kernel: str | None  # The reason, if it has no kernel.
    draws: bool
    converts_only: bool  # Whether its kernel moves no pixel, as with `ToTensor` and `Normalize`.


@dataclass
class _Record:
    name: str
    kind: Kind
    no_kernel: str | None = None
    not_shared: str | None = None
    standalone: bool = False
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=31))
    blocked: deque[float] = field(default_factory=lambda: deque(maxlen=31))
    timings: int = 0
    sizes: int = 0
    total_size: int = 0

    def add(self, cost_s: float | None, size: int) -> None:
        self.sizes, self.total_size = self.sizes + 1, self.total_size + size
        if cost_s is not None:
            self.timings += 1
            if self.timings > 1:  # The first run also pays for checks, tables and buffers.
                self.costs.append(cost_s)

    @property
    def size(self) -> int | None:
        return self.total_size // self.sizes if self.sizes else None


class ChainProfiler:
    """Times a few runs of each chain, and records each step's cost, output size and kind."""

    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}
        self._chains: dict[bytes, list[bytes]] = {}  # By their last node.
        self._runs = 0
        self._meter: Meter | None = None  # The current run's, if it is timed.
        self.changed = False

    def start_run(self) -> Meter | None:
        """Count a run of a chain, and return a meter if this run is to be timed."""
        self._runs += 1
        self._meter = Meter() if _is_due(self._runs) else None
        return self._meter

    def may_skip_run(self) -> bool:
        """Return whether the next run is untimed. A fast path that takes it must still call `start_run`."""
        return not _is_due(self._runs + 1)

    def times_decode(self) -> bool:
        """Return whether to time this decode. Reading a thread's clock tends to cost it its core."""
        if self._meter or DECODE not in self._records:
            return True
        return _is_due(self._records[DECODE].timings + 1) or not self.may_skip_run()

    def times_node(self, node: bytes) -> bool:
        """Return whether to time this computation of a standalone node."""
        record = self._records.get(node)
        return record is None or record.timings < _FIRST_RUNS or _is_due(record.sizes + 1)

    def is_conclusive(self) -> bool:
        """Return whether the profile is worth sending. A first photo that is grey has another chain."""
        return not 0 < self._runs < _FIRST_RUNS or self._has_keyed_chain()

    def size_of(self, node: bytes) -> int:
        return (record.size or 0) if (record := self._records.get(node)) else 0

    def note_decode(self, cost_s: float | None, size: int) -> None:
        record = self._records.get(DECODE) or self._records.setdefault(DECODE, _Record("decode", "fixed"))
        record.add(cost_s, size)
        if self._meter and cost_s:
            self._meter.exclude(cost_s)
        self.changed |= _is_due(record.sizes)

    def note_standalone(
        self, name: str, node: bytes, cost_s: float | None, size: int, reason: str | None
    ) -> None:
        """Record a call of a shared function, or of a decoder other than Pillow's. Neither is in a chain."""
        if node in self._chains or len(self._chains) < MOST_CHAINS - 1:
            record = self._records.setdefault(node, _Record(name, "function", standalone=True))
            self.changed |= _is_due(record.sizes) or reason != record.not_shared
            record.kind, record.not_shared = "private" if reason else "function", reason
            record.add(cost_s, size)
            self._chains[node] = [node]

    def note_run(
        self, prefix: list[PrefixStep], obstacle: str | None, keyed: bool, skipped: int, times: list[StepTime]
    ) -> bool:
        """Record a timed run, and return whether its chain is new. `times` omits the `skipped` steps."""
        keyed, self._meter = keyed and DECODE in self._records, None
        if not keyed and self._has_keyed_chain():
            return False  # An occasional greyscale photo, which was converted on the way.
        if not keyed:
            prefix, obstacle = [], _NO_KEY
        nodes = [DECODE, *(step.node for step in prefix)] if keyed else []
        for timed in times[len(prefix) - skipped :]:
            nodes.append(xxhash.xxh3_64_digest(b"".join(nodes[-1:]) + timed.name.encode(errors="replace")))
        nodes = nodes[:LONGEST_CHAIN]
        new = bool(nodes) and nodes[-1] not in self._chains
        if not nodes or (new and len(self._chains) >= MOST_CHAINS - 1):
            return False
        if keyed and not self._has_keyed_chain():
            self._chains = {
                last: chain for last, chain in self._chains.items() if self._records[last].standalone
            }
        self._chains[nodes[-1]], self.changed = nodes, True
        self._note_steps(nodes[keyed:], prefix, obstacle, [None] * skipped + [*times])
        return new

    def notes(self, plan: Plan | None) -> list[tuple[Note, ...]]:
        """Return the measurements of each chain's steps. `plan` is None where there is no pool."""
        alone = [[DECODE]] if DECODE in self._records and not self._has_keyed_chain() else []
        return [tuple(self._note(node, plan) for node in chain) for chain in [*alone, *self._chains.values()]]

    def _note_steps(
        self, nodes: list[bytes], prefix: list[PrefixStep], obstacle: str | None, times: list[StepTime | None]
    ) -> None:
        for place, (node, timed) in enumerate(zip(nodes, times, strict=False)):
            if place < len(prefix):
                step = prefix[place]
                record = self._records.setdefault(node, _Record(step.name, "fixed", step.no_kernel))
                cheap = timed and not timed.no_kernel and step.converts_only
                record.kind = "random" if step.draws else "cheap" if cheap else "fixed"
            else:
                reason = obstacle if place == len(prefix) or not prefix else _AFTER_UNKNOWN
                name = timed.name if timed else ""
                record = self._records.setdefault(node, _Record(name, "private", None, reason))
            if timed:
                record.no_kernel = timed.no_kernel
                record.add(timed.cost_s, timed.size)
                record.blocked.append(timed.blocked_s)

    def _note(self, node: bytes, plan: Plan | None) -> Note:
        record = self._records[node]
        # Photos differ in cost, whereas a step's outliers are noise.
        average = statistics.fmean if node == DECODE else statistics.median
        cost_us = average(record.costs) * 1e6 if record.costs else None
        name = record.name[:100].encode(errors="replace").decode()
        published = plan is not None and (
            not plan.withhold_decodes if node == DECODE else record.kind == "function" or node in plan.publish
        )
        step = Step(node, name, record.kind, cost_us, record.size)
        blocked_us = statistics.median_low(record.blocked or [0.0]) * 1e6
        return Note(step, record.no_kernel, record.not_shared, published, record.standalone, blocked_us)

    def _has_keyed_chain(self) -> bool:
        return any(chain[0] == DECODE for chain in self._chains.values())

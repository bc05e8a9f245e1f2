"""What the soak has seen, held against its targets."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.soak.memory import Usage

FAULTS_A_MINUTE = 25
STALL_S, SHARING_S, WORKERS_S, POOL_S = 2, 5, 2, 5
# Rises that count as none. The total varies with the jobs that run, and the files with their workers.
_FLAT_SHARE, _FLAT_BYTES, _FLAT_FILES = 0.1, 8_000_000, 16
_PARTS = 5


@dataclass
class Record:
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)
    jobs: int = 0
    most_jobs: int = 0
    checked: int = 0
    reused: int = 0
    wrong: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    stalls: list[tuple[float, str]] = field(default_factory=list)  # Each longer than those before it.
    sharing_s: list[float] = field(default_factory=list)
    late: list[str] = field(default_factory=list)  # What the slowest of those waited for.
    pool_returned_s: list[float] = field(default_factory=list)
    workers_gone_s: list[float] = field(default_factory=list)
    interrupted_s: list[float] = field(default_factory=list)
    second_interrupts: int = 0
    usage: list[Usage] = field(default_factory=list)
    spared_server: list[int] = field(default_factory=list)  # Its private memory, while it is only stopped.
    busy: float = 0.0
    leftovers: list[str] = field(default_factory=list)


def show(record: Record, minutes: float) -> bool:
    """Returns whether nothing was missed."""
    for victim in dict.fromkeys(victim for victim, _ in sorted(record.faults)):
        counts = [f"{n} {how}" for (who, how), n in sorted(record.faults.items()) if who == victim]
        print(f"{victim}: {', '.join(counts)}")
    print(f"{record.jobs} jobs, up to {record.most_jobs} at once; the CPUs were {record.busy:.0%} busy")
    print(f"{record.checked:,} samples checked, {record.reused:,} reused from the pool")
    print(f"Exit after Ctrl-C: {_spread(record.interrupted_s)}; {record.second_interrupts} needed a second")
    verdicts = list(_verdicts(record, minutes))
    for text, met in verdicts:
        print(f"{text}: {'not measured' if met is None else 'met' if met else 'MISSED'}")
    for line in [*record.wrong[:10], *record.failures[:10], *record.leftovers[:10], *record.late[:10]]:
        print(f"  {line}")
    return all(met is not False for _, met in verdicts)


def _verdicts(record: Record, minutes: float) -> Iterator[tuple[str, bool | None]]:
    faults, wanted = record.faults.total(), math.ceil(FAULTS_A_MINUTE * minutes)
    yield f"Faults: {faults}, target {wanted}", faults >= wanted
    yield f"Wrong samples: {len(record.wrong)}, target 0", record.checked > 0 and not record.wrong
    yield f"Jobs that failed or hung: {len(record.failures)}, target 0", not record.failures
    stall_s, where = max(record.stalls, default=(math.inf, "no batch came"))
    text = f"Longest wait of a job that was not the victim: {stall_s:.2f} s ({where})"
    yield f"{text}, target {STALL_S} s", stall_s <= STALL_S
    yield _within("Sharing again after the server's death", record.sharing_s, SHARING_S)
    yield _within("The old pool's memory returned", record.pool_returned_s, POOL_S)
    yield _within("Workers gone after their trainer is killed", record.workers_gone_s, WORKERS_S)
    total, residents, files = zip(*record.usage, strict=True) if record.usage else ((),) * 3
    yield _flat("MB in all processes and pools", total, _FLAT_SHARE * statistics.median(total or [0]), 1e6)
    yield _flat("MB in the resident trainers", residents, _FLAT_BYTES, 1e6)
    yield _flat("Their descriptors and shared mappings", files, _FLAT_FILES, 1)
    yield _flat("MB in the server while it is spared", record.spared_server, _FLAT_BYTES, 1e6)
    yield f"Left at the end: {len(record.leftovers)}, target 0", not record.leftovers


def _spread(times: Sequence[float]) -> str:
    if not times:
        return "no case"
    return f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s of {len(times)}"


def _within(what: str, times: Sequence[float], target_s: float) -> tuple[str, bool | None]:
    return f"{what}: {_spread(times)}, target {target_s} s", max(times) <= target_s if times else None


def _flat(what: str, values: Sequence[int], slack: float, unit: float) -> tuple[str, bool | None]:
    """The last fifth of the time against the second. The first is for warming up."""
    if (count := len(values)) < _PARTS:
        return what, None
    parts = [
        statistics.median(values[count * n // _PARTS : count * (n + 1) // _PARTS]) for n in range(_PARTS)
    ]
    shown = ", ".join(f"{part / unit:,.0f}" for part in parts)
    return f"{what}, by fifths: {shown}, target flat within {slack / unit:.0f}", parts[-1] - parts[1] <= slack

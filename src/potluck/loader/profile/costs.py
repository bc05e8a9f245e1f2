"""Dividing a sample's time among steps and functions, by how often the sampled stacks were in each.

A kernel or a decoder works for whichever steps were recorded, which no stack shows. So their stacks are
divided by the times that the chain profiler has taken.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from potluck.context.counters import Note, Site
from potluck.protocol.chains import DECODE
from potluck.protocol.messages import text
from potluck.protocol.profile import MOST_COSTS, MOST_STEPS, Cost, Role, Stretch

FEWEST_STACKS = 20  # Fewer say too little, so only the steps' own times are used.

_NAMES: dict[Role, str] = {
    "decode": "decode",
    "kernel": "kernels",
    "storage": "waiting for storage",
    "pool": "files and the pool",
    "collation": "collation",
}
_OTHER = Cost("everything else", "other", 0.0)
_SMALLEST = 0.01  # The share that a function needs for a row of its own.

_Seconds = defaultdict[Site, float]


def costs(
    stretch: Stretch,
    sites: Counter[Site],
    chains: Iterable[tuple[Note, ...]],
    hits: Mapping[bytes, int],
    fixed: frozenset[str] | None,
) -> list[Cost]:
    """Return the parts of a sample's time. `fixed` has the names that precede all draws, if there are any."""
    timed: dict[Cost, float] = {}
    for step, timed_s in _steps(chains, hits)[:MOST_STEPS]:
        was_run = stretch.decoded / max(stretch.decoded + stretch.reused, 1) if step.role == "decode" else 1
        timed[step] = timed_s * was_run
    if sites.total() >= FEWEST_STACKS:
        rows = _by_stacks(stretch, sites, timed)
    else:
        fit = min(1.0, stretch.cpu_s / (sum(timed.values()) or 1))
        rows = [replace(step, cpu_s=timed_s * fit) for step, timed_s in timed.items()]
    least_s = _SMALLEST * (stretch.cpu_s + stretch.blocked_s)
    others = [row for row in rows if not row.node and row.role != "other" and row.seconds >= least_s]
    rows = [*rows[: len(timed)], *sorted(others, key=lambda row: -row.seconds)][: MOST_COSTS - 1]
    cpu_s = max(stretch.cpu_s - sum(row.cpu_s for row in rows), 0.0)
    blocked_s = max(stretch.blocked_s - sum(row.blocked_s for row in rows), 0.0)
    rows = [replace(row, is_fixed=fixed is None or row.name in fixed) for row in rows]
    return [*rows, replace(_OTHER, cpu_s=cpu_s, blocked_s=blocked_s)]


def _steps(chains: Iterable[tuple[Note, ...]], hits: Mapping[bytes, int]) -> list[tuple[Cost, float]]:
    """Return each step once, with no cost yet, and its seconds in a timed run."""
    steps = {}
    for chain in chains:
        for parent, note in zip([b"", *(note.step.node for note in chain)], chain, strict=False):
            step = note.step
            role: Role = "function" if note.standalone else "library" if note.no_kernel else "kernel"
            cost = Cost(
                step.name,
                "decode" if step.node.startswith(DECODE) else role,
                0.0,
                node=step.node.hex(),
                parent=parent.hex(),
                size=step.size or 0,
                shared=note.published,
                reused=hits.get(step.node, 0),
                remark=text(note.no_kernel or ""),
            )
            steps[step.node] = cost, note.timed_us / 1e6
    return list(steps.values())


def _by_stacks(stretch: Stretch, sites: Counter[Site], timed: dict[Cost, float]) -> list[Cost]:
    """Return the steps with their costs, and then a row for each other name that the stacks have."""
    waiting = sum(stacks for site, stacks in sites.items() if site.wait)
    running_s, waiting_s = (
        stretch.cpu_s / max(sites.total() - waiting, 1),
        stretch.blocked_s / max(waiting, 1),
    )
    rows: dict[Cost, _Seconds] = {step: defaultdict(float) for step in timed}
    groups: defaultdict[tuple[Role, str], dict[Site, float]] = defaultdict(dict)
    for site, stacks in sites.items():
        groups[site.role, site.name][site] = stacks * (waiting_s if site.wait else running_s)
    in_own_code = {name: sum(group.values()) for (role, name), group in groups.items() if role == "library"}
    for (role, name), group in groups.items():
        weights = {
            step: max(timed_s - (in_own_code.get(step.name, 0.0) if role == "kernel" else 0.0), 1e-9)
            for step, timed_s in timed.items()
            if step.name == name or (step.role == role and role in ("kernel", "decode"))
        } or {Cost(text(name or _NAMES.get(role, "")), "library" if name else role, 0.0): 1.0}
        total = sum(weights.values())
        for row, weight in weights.items():
            for site, seconds in group.items():
                rows.setdefault(row, defaultdict(float))[site] += seconds * weight / total
    return [_filled(row, seconds) for row, seconds in rows.items()]


def _filled(row: Cost, seconds: _Seconds) -> Cost:
    ranked = sorted(seconds, key=lambda site: -seconds[site])
    return replace(
        row,
        cpu_s=sum(seconds[site] for site in ranked if not site.wait),
        blocked_s=sum(seconds[site] for site in ranked if site.wait),
        wait=next((site.wait for site in ranked if site.wait), ""),
        where=text(ranked[0].where) if ranked else "",
    )

"""`loader.explain()`: each step, what it costs, and what Potluck does about it."""

from collections.abc import Mapping

from potluck.context.counters import Counters, Note
from potluck.machine.notices import printable
from potluck.machine.sizes import format_size
from potluck.protocol.chains import DECODE, MOST_CHAINS

Chains = dict[bytes, tuple[Note, ...]]  # By their last node.


class Explanation(str):
    """Text that also reads well as the last line of a notebook's cell."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def merge(known: Chains, reported: list[tuple[Note, ...]], replacing: bool) -> Chains:
    """Add a worker's chains, keeping known costs: one that took a node from the pool can't time it."""
    timed = {note.step.node: note for chain in known.values() for note in chain if note.step.cost_us}

    def with_cost(note: Note) -> Note:
        costed = note if note.step.cost_us else timed.get(note.step.node, note)
        return costed._replace(published=note.published, not_shared=note.not_shared)

    merged = {} if replacing else dict(known)
    for chain in reported:
        if chain[-1].step.node in merged or len(merged) < MOST_CHAINS:
            merged[chain[-1].step.node] = tuple(map(with_cost, chain))
    return merged


def explain(heading: list[str], chains: Chains, counters: Counters, pooled: bool) -> Explanation:
    """Return the heading, the decodes and chains left to the libraries, and a table of the steps."""
    listed = {note.step.name for chain in chains.values() for note in chain}
    others = [(why, n) for why, n in counters.left_alone.items() if why.partition(":")[0] not in listed]
    heading = heading + [f"Left alone {count:,} times: {why}." for why, count in others]
    rows, hits = [("step", "cost", "result", "")], counters.hits
    for chain in chains.values():
        rows += [_row(chain, position, hits, pooled) for position in range(len(chain))] + [("", "", "", "")]
    if len(rows) == 1:
        return _text([*heading, "", "No step that Potluck can see has run yet."])
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    table = [f"{a:{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}  {d}".rstrip() for a, b, c, d in rows[:-1]]
    return _text([*heading, "", *table])


def _text(lines: list[str]) -> Explanation:
    """Join the lines. Names and reasons are the user's text, so control characters are made harmless."""
    return Explanation("\n".join(map(printable, lines)))


def _row(
    chain: tuple[Note, ...], position: int, hits: Mapping[bytes, int], pooled: bool
) -> tuple[str, str, str, str]:
    note = chain[position]
    step = note.step
    cost = "-" if step.cost_us is None else f"{step.cost_us:,.0f} µs"
    parts = [_kernel(note), _sharing(chain, position, hits.get(step.node, 0)) if pooled else None]
    if note.blocked_us > (step.cost_us or 0) / 2:
        parts.append(f"also {note.blocked_us:,.0f} µs off the CPU")
    return step.name, cost, format_size(step.size) if step.size else "-", "; ".join(filter(None, parts))


def _kernel(note: Note) -> str | None:
    if note.no_kernel:
        return f"left alone ({note.no_kernel})"
    return None if note.step.node == DECODE or note.standalone else "fused"


def _sharing(chain: tuple[Note, ...], position: int, hits: int) -> str:
    note, reused = chain[position], f", reused {hits:,} times" if hits else ""
    if note.published:
        return f"shared{reused}"
    if note.not_shared:
        return f"not shared ({note.not_shared})"
    if later := next((other for other in chain[position + 1 :] if other.published), None):
        return f"shared through {later.step.name}{reused}"
    if note.step.kind != "cheap" and any(
        earlier.step.kind in ("random", "unknown") for earlier in chain[: position + 1]
    ):
        return f"not shared (no other job makes the same draws, or copying costs more){reused}"
    return f"not shared (copying it costs more than it saves){reused}"

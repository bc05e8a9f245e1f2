"""`loader.explain()`: where a sample's time goes, and what Potluck does about each step."""

from potluck.context.counters import Counters, Note
from potluck.machine.notices import printable
from potluck.machine.sizes import format_size
from potluck.protocol.chains import DECODE, MOST_CHAINS
from potluck.protocol.profile import WAITS, Cost, Profile

Chains = dict[bytes, tuple[Note, ...]]  # By their last node.


class Explanation(str):
    """Text that also reads well as the last line of a notebook's cell."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def merge(known: Chains, reported: list[tuple[Note, ...]], replacing: bool) -> Chains:
    """Add a worker's chains to those that are known, or put them in their place."""
    merged = {} if replacing else dict(known)
    for chain in reported:
        if chain[-1].step.node in merged or len(merged) < MOST_CHAINS:
            merged[chain[-1].step.node] = chain
    return merged


def explain(heading: list[str], chains: Chains, counters: Counters, profile: Profile | None) -> Explanation:
    """Return the heading, the decodes and chains left to the libraries, and a table of a sample's time."""
    listed = {note.step.name.partition("(")[0] for chain in chains.values() for note in chain}
    others = [(why, n) for why, n in counters.left_alone.items() if why.partition(":")[0] not in listed]
    heading = heading + [f"Left alone {count:,} times: {why}." for why, count in others]
    if profile is None or not (total_s := sum(cost.seconds for cost in profile.costs)):
        return _text([*heading, "", "No step that Potluck can see has run yet."])
    places = {note.step.node.hex(): (chain, n) for chain in chains.values() for n, note in enumerate(chain)}
    rows, last = [("step", "cost", "share", "result", "")], ""
    for cost in profile.costs:
        remarks = [_waiting(cost), cost.where and f"at {cost.where}"]
        if cost.node:
            chain, position = places[cost.node]
            after = f"after {chain[position - 1].step.name}" if position and cost.parent != last else ""
            sharing = _sharing(chain, position, cost.reused) if profile.is_pooled else ""
            remarks = [after, _kernel(chain[position]), sharing, *remarks]
        figures = _microseconds(cost.seconds), f"{cost.seconds / total_s:.0%}"
        size, last = format_size(cost.size) if cost.size else "-", cost.node
        rows.append((cost.name, *figures, size, "; ".join(filter(None, remarks))))
    rows.append(("total", _microseconds(total_s), "100%", "", _meaning(profile, total_s)))
    v, w, x, y = (max(len(row[column]) for row in rows) for column in range(4))
    table = [f"{a:{v}}  {b:>{w}}  {c:>{x}}  {d:>{y}}  {e}".rstrip() for a, b, c, d, e in rows]
    return _text([*heading, "", *table])


def _text(lines: list[str]) -> Explanation:
    """Join the lines. Names and reasons are the user's text, so control characters are made harmless."""
    return Explanation("\n".join(map(printable, lines)))


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs"


def _meaning(profile: Profile, total_s: float) -> str:
    s = profile.stretch
    each = "an item" if profile.is_stream else "a sample"
    queue = f", and {_microseconds(s.queued_s)} more waiting for a CPU" if s.queued_s > total_s / 20 else ""
    return f"the mean for {each} from epoch {s.first_epoch} on{queue}"


def _waiting(cost: Cost) -> str:
    return (
        f"{_microseconds(cost.blocked_s)} of it {WAITS[cost.wait]}" if cost.blocked_s > cost.cpu_s / 4 else ""
    )


def _kernel(note: Note) -> str:
    if note.no_kernel:
        return f"left alone ({note.no_kernel})"
    return "" if note.step.node == DECODE or note.standalone else "fused"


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

"""What each step costs a sample, from the chain profiles that the workers have sent."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from potluck.context.counters import Note
from potluck.protocol.chains import DECODE
from potluck.protocol.messages import text
from potluck.protocol.profile import MOST_STEPS, Cost


def costs(chains: Iterable[tuple[Note, ...]], counts: Mapping[str | bytes, float]) -> list[Cost]:
    """Return the steps' costs. `counts` has totals by name, hits by node and `left_alone` by label."""
    notes: dict[bytes, tuple[Note, bytes, set[bytes]]] = {}  # Each with its parent, and the nodes from it on.
    for chain in chains:
        nodes = [note.step.node for note in chain]
        for position, note in enumerate(chain):
            parent = nodes[position - 1] if position else b""
            notes.setdefault(nodes[position], (note, parent, set()))[2].update(nodes[position:])
    same_label = Counter(_label(note) for note, _, _ in notes.values())
    samples = max(counts["samples"], 1)
    found = []
    for node, (note, parent, onward) in list(notes.items())[:MOST_STEPS]:
        if node == DECODE:
            runs = counts["decoded"]
        elif note.no_kernel and counts[_label(note)]:
            runs = counts[_label(note)] / same_label[_label(note)]
        else:
            runs = samples - sum(counts[later] for later in onward)
        found.append(_cost(note, parent, max(runs, 0) / samples, int(counts[node])))
    return found


def _label(note: Note) -> str:
    return f"{note.step.name}: {note.no_kernel}"


def _cost(note: Note, parent: bytes, runs: float, reused: int) -> Cost:
    step = note.step
    runner: Literal["library", "kernel"] = "library" if note.no_kernel else "kernel"
    return Cost(
        node=step.node.hex(),
        parent=parent.hex(),
        name=step.name,
        role="decode" if step.node.startswith(DECODE) else "function" if note.standalone else runner,
        cpu_s=(step.cost_us or 0.0) / 1e6,
        blocked_s=note.blocked_us / 1e6,
        runs=runs,
        size=step.size or 0,
        shared=note.published,
        reused=reused,
        remark=text(note.no_kernel or ""),
    )

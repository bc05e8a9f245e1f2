"""From the chains that workers have surveyed, to what each step costs a sample."""

from collections import Counter
from collections.abc import Iterable, Mapping

from potluck.context.counters import Note
from potluck.protocol.chains import DECODE
from potluck.protocol.messages import text
from potluck.protocol.profile import MOST_STEPS, Cost


def costs(chains: Iterable[tuple[Note, ...]], counts: Mapping[str | bytes, float]) -> list[Cost]:
    """`counts` has the tally's totals by name, its hits by node and what it left alone by label."""
    notes: dict[bytes, tuple[Note, bytes, set[bytes]]] = {}  # Each with its parent, and the nodes from it on.
    for chain in chains:
        nodes = [note.step.node for note in chain]
        for place, note in enumerate(chain):
            parent = nodes[place - 1] if place else b""
            notes.setdefault(nodes[place], (note, parent, set()))[2].update(nodes[place:])
    namesakes = Counter(_label(note) for note, _, _ in notes.values())
    samples = max(counts["samples"], 1)
    found = []
    for node, (note, parent, onward) in list(notes.items())[:MOST_STEPS]:
        if node == DECODE:
            runs = counts["decoded"]
        elif note.no_kernel and counts[_label(note)]:
            runs = counts[_label(note)] / namesakes[_label(note)]
        else:
            runs = samples - sum(counts[later] for later in onward)
        found.append(_cost(note, parent, max(runs, 0) / samples, int(counts[node])))
    return found


def _label(note: Note) -> str:
    return f"{note.step.name}: {note.no_kernel}"


def _cost(note: Note, parent: bytes, runs: float, reused: int) -> Cost:
    step = note.step
    return Cost(
        node=step.node.hex(),
        parent=parent.hex(),
        name=step.name,
        role=(
            "decode"
            if step.node.startswith(DECODE)
            else "marked"
            if note.standalone
            else "library"
            if note.no_kernel
            else "kernel"
        ),
        cpu_s=(step.cost_us or 0.0) / 1e6,
        blocked_s=note.blocked_us / 1e6,
        runs=runs,
        size=step.size or 0,
        shared=note.published,
        reused=reused,
        remark=text(note.no_kernel or ""),
    )

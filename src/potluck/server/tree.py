"""The branch tree of one dataset: the jobs' chains merged by common prefix, and what to publish. Pure.

The choice minimises the CPU time of all jobs over a few epochs. A published node is computed once for all the
jobs that pass through it and, if it isn't random and as far as the pool holds it, once for all epochs.
Against that stand the copies in and out, and a rent for the space. So nodes are published where branches part
and at the small end of a deterministic run. Workers guess which nodes are random; `recurrence.py` finds out.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from potluck.protocol.chains import DECODE, MOST_CHAINS, Chain, Kind, Plan, Sighting, Step
from potluck.server.recurrence import Recurrence, Visit

_EPOCHS = 4
_WRITE_US, _WRITE_US_PER_BYTE = 50.0, 0.001  # A quarter of that is the copy, and the rest the rent.
_READ_US, _READ_US_PER_BYTE = 20.0, 0.0001
_INCUMBENT = 0.7  # Discounts a published node's price, so that noise in the costs doesn't change the plan.
_MOST_REMEMBERED = 4096
_SURENESS: list[Kind] = ["cheap", "unknown", "fixed", "random"]
_DRIFT, _DRIFT_US = 0.2, 20.0  # A cost or size that has moved by less is no reason to plan again.


@dataclass
class NodeStats:
    """A node's measurements. They outlast the jobs, as the node's values do."""

    cost_us: float | None = None  # Of what a pooled result spares.
    own_us: float = 0.0  # Of the rest.
    guess: Kind = "cheap"  # The surest that any worker has made.
    size: int = 0
    reused: int = 0
    planned_with: tuple[float | None, int] = (None, 0)  # The cost and size at the last rebuild.
    published_for: deque[str] = field(default_factory=lambda: deque(maxlen=8))  # Whose draws, if any.

    def has_drifted(self) -> bool:
        cost_us, size = self.planned_with
        if abs(self.size - size) > _DRIFT * size:
            return True
        if self.cost_us is None or cost_us is None:
            return self.cost_us is not None
        return abs(self.cost_us - cost_us) > _DRIFT * cost_us + _DRIFT_US


@dataclass(eq=False)
class Node:
    """A step, with the jobs whose chains pass through it."""

    step: Step
    stats: NodeStats
    cost_us: float
    children: dict[tuple[bytes, str], "Node"] = field(default_factory=dict)
    jobs: dict[str, float] = field(default_factory=dict)  # With their weights.
    ending: dict[str, float] = field(default_factory=dict)  # Those whose chain ends here.
    passes: Counter[str] = field(default_factory=Counter)  # How many of each job's chains pass through it.
    kind: Kind = "fixed"  # Random or private also if an earlier step is.
    is_cheap: bool = False  # Whether it is no different from its parent, as far as the pool goes.
    rng_id: str = ""  # Of its jobs, if it is random.
    published: bool = False

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Node"]]:
        yield depth, self
        for child in self.children.values():
            yield from child.walk(depth + 1)


@dataclass
class _Job:
    rng_id: str = ""  # Equal for jobs that make the same draws.
    weight: float = 1.0  # The share of the samples that it reads. Ranks of one job add up to 1.
    chains: dict[bytes, Chain] = field(default_factory=dict)  # By their last node.
    epochs: int = 0
    visit: Visit | None = None
    outdated: bool = False  # Its chains are last epoch's.

    def shape(self) -> set[tuple[tuple[bytes, Kind], ...]]:
        return {tuple((step.node, step.kind) for step in chain) for chain in self.chains.values()}


class Tree:
    """The merged chains of one dataset's jobs, from which their plans are made."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._stats: dict[bytes, NodeStats] = {}
        self._published: set[bytes] = set()
        self._recurrence = Recurrence()
        self.roots: list[Node] = []
        self.shared_draws: dict[str, set[bytes]] = {}  # The random nodes that each job publishes, if any.

    def begin_epoch(self, name: str, rng_id: str, weight: float) -> None:
        job = self._jobs.setdefault(name, _Job())
        job.rng_id, job.weight, job.epochs, job.outdated = rng_id, weight, job.epochs + 1, True
        job.visit = Visit(name, job.epochs, rng_id)

    def stop_sharing_draws(self, name: str) -> None:
        if job := self._jobs.get(name):
            job.rng_id = name

    def leave(self, name: str) -> None:
        self._jobs.pop(name, None)
        self._recurrence.leave(name)

    def note_sightings(self, name: str, sightings: list[Sighting]) -> bool:
        """Take in a job's sampled keys, and return whether to rebuild."""
        job = self._jobs.get(name)
        return bool(sightings and job and job.visit and self._recurrence.observe(job.visit, sightings))

    def observe(self, name: str, chains: list[Chain]) -> bool:
        """Record a job's chains, and return whether to rebuild. Most reports have nothing new."""
        if (job := self._jobs.get(name)) is None:
            return False
        shape = job.shape()
        if job.outdated and chains:
            job.chains, job.outdated = {}, False
        for chain in chains:
            if chain[-1].node in job.chains or len(job.chains) < MOST_CHAINS:
                job.chains[chain[-1].node] = chain
                for step in chain:
                    self._learn(step)
        for inner in [step.node for chain in job.chains.values() for step in chain[:-1]]:
            job.chains.pop(inner, None)  # It was reported before its later steps had run.
        steps = (step for chain in chains for step in chain if chain[-1].node in job.chains)
        return job.shape() != shape or any(self._known(step.node).has_drifted() for step in steps)

    def count_reuse(self, node: bytes, count: int) -> float:
        """Count hits, and return the CPU seconds saved. A spared decode is counted under the decode."""
        if node not in self._stats:
            return 0.0
        self._stats[node].reused += count
        for job in self._jobs.values():
            for chain in job.chains.values():
                nodes = [step.node for step in chain]
                if node in nodes:
                    spared = [n for n in nodes[: nodes.index(node) + 1] if n != DECODE or n == node]
                    return count * sum(self._known(n).cost_us or 0 for n in spared) / 1e6
        return 0.0

    def rebuild(self, bytes_per_sample: float) -> dict[str, Plan]:
        """Return each job's plan, when the pool has this much room for each sample of the dataset."""
        self.roots = self._merge()
        for root in self.roots:
            choice = _Choice(bytes_per_sample, self._published, windowed=len(self._jobs) > 1)
            for node in choice.best(root, 0.0)[1]:
                node.published = True
            choice.prune(root)
        nodes = [node for root in self.roots for _, node in root.walk()]
        self._published = {node.step.node for node in nodes if node.published}
        self.shared_draws = {}
        for node in nodes:
            node.stats.planned_with = (node.stats.cost_us, node.stats.size)
            for name in node.jobs if node.published and node.kind == "random" else ():
                self.shared_draws.setdefault(name, set()).add(node.step.node)
            if node.published and node.rng_id not in node.stats.published_for:
                node.stats.published_for.append(node.rng_id)
        return {name: _plan([node for node in nodes if name in node.jobs]) for name in self._jobs}

    def _known(self, node: bytes) -> NodeStats:
        return self._stats.get(node) or NodeStats()

    def _learn(self, step: Step) -> None:
        stats = self._stats[step.node] = self._stats.pop(step.node, NodeStats())  # The newest last.
        if step.cost_us is not None:
            stats.cost_us = _blend(stats.cost_us, max(step.cost_us - step.own_us, 0.0))
            stats.own_us = step.own_us
        if step.kind in _SURENESS:
            stats.guess = max(stats.guess, step.kind, key=_SURENESS.index)
        if step.size is not None:
            stats.size = round(_blend(stats.size or None, step.size))
        if len(self._stats) > _MOST_REMEMBERED:
            del self._stats[next(iter(self._stats))]

    def _merge(self) -> list[Node]:
        top = Node(Step(b"", "", "fixed", None, None), NodeStats(), 0)
        for name, job in self._jobs.items():
            for chain in job.chains.values():
                node = top
                for step in chain:
                    node = self._child(node, step, name, job)
                    node.jobs[name] = job.weight
                    node.passes[name] += 1
                node.ending[name] = job.weight
        return list(top.children.values())

    def _child(self, parent: Node, step: Step, name: str, job: _Job) -> Node:
        stats, kind = self._known(step.node), self._kind(parent, step)
        rng_id = (
            name if self._recurrence.draws_differ(step.node, name) or parent.rng_id == name else job.rng_id
        )
        rng_id = rng_id if kind == "random" else ""
        if (key := (step.node, name if kind == "private" else rng_id)) not in parent.children:
            cost = _guess_cost(step, stats, parent) if stats.cost_us is None else stats.cost_us
            is_cheap = step.kind == stats.guess == "cheap"
            parent.children[key] = Node(step, stats, cost, kind=kind, is_cheap=is_cheap, rng_id=rng_id)
        return parent.children[key]

    def _kind(self, parent: Node, step: Step) -> Kind:
        """Return whether a step's result is fixed, random, private or a function's."""
        if "private" in (step.kind, parent.kind) or step.kind == "function":
            return "private" if parent.kind == "private" else step.kind
        if (is_fixed := self._recurrence.is_fixed(step.node)) is None:
            is_fixed = parent.kind != "random" and self._known(step.node).guess in ("cheap", "fixed")
        return "fixed" if is_fixed else "random"


def _blend(old: float | None, new: float) -> float:
    return new if old is None else old + (new - old) / 4


def _guess_cost(step: Step, stats: NodeStats, parent: Node) -> float:
    """Guess an untimed step's cost. A first run is too slow to go by, and the first plan can't wait."""
    if step.node == DECODE:
        return 100 + 0.002 * stats.size
    return 30 + 0.0004 * parent.stats.size if "resize" in step.name.lower() else 0


class _Choice:
    def __init__(self, bytes_per_sample: float, incumbents: set[bytes], windowed: bool) -> None:
        self._windowed = windowed
        self._room = bytes_per_sample
        self._incumbents = incumbents
        self._results: dict[tuple[Node, float], tuple[float, list[Node]]] = {}

    def best(self, node: Node, input_us: float) -> tuple[float, list[Node]]:
        """Return this subtree's least time, and the nodes to publish, if each input costs `input_us`."""
        if (node, input_us) not in self._results:
            options = [self._below(node, input_us + node.cost_us)]
            if node.kind != "private" and not node.is_cheap:
                options.append(self._publishing(node, input_us + node.cost_us))
            self._results[node, input_us] = min(options, key=lambda option: option[0])
        return self._results[node, input_us]

    def prune(self, node: Node) -> bool:
        """Correct the choice for redundant and required nodes. Return whether every chain meets one."""
        covered = all([self.prune(child) for child in node.children.values()]) and not node.ending  # noqa: C419
        successors = list(_nearest_published(node))
        has_one_successor = covered and len(successors) == 1
        # The two would only compete for space, unless this one saves work in later epochs.
        if has_one_successor and (successors[0].kind == node.kind or self._kept_share(node) < 1):
            node.published = False
        elif node.kind == "function" or (node.step.node == DECODE and not covered):
            node.published = True
        return covered or node.published

    def _below(self, node: Node, value_us: float) -> tuple[float, list[Node]]:
        children = [self.best(child, value_us) for child in node.children.values()]
        time = _EPOCHS * sum(node.ending.values()) * value_us + sum(time for time, _ in children)
        return time, [chosen for _, nodes in children for chosen in nodes]

    def _publishing(self, node: Node, value_us: float) -> tuple[float, list[Node]]:
        size, readers, kept = node.stats.size, sum(node.jobs.values()), self._kept_share(node)
        views = max(node.passes.values()) if node.kind == "random" else 1  # Each makes draws of its own.
        computed = views * min(readers, 1) * (1 + (_EPOCHS - 1) * (1 - kept))
        # A job on its own has no window: it writes what the pool keeps, and no more.
        written = computed if self._windowed or not kept else min(readers, 1) * kept
        discount = _INCUMBENT if node.step.node in self._incumbents else 1
        write_us = (_WRITE_US + _WRITE_US_PER_BYTE * size) * discount
        read_us = (_READ_US + _READ_US_PER_BYTE * size) * (1 - computed / (_EPOCHS * readers * views))
        time, nodes = self._below(node, read_us)
        return time + computed * value_us + written * write_us, [node, *nodes]

    def _kept_share(self, node: Node) -> float:
        return 0.0 if node.kind == "random" else min(1.0, self._room / max(node.stats.size, 1))


def _nearest_published(node: Node) -> Iterator[Node]:
    for child in node.children.values():
        yield from [child] if child.published else _nearest_published(child)


def _plan(nodes: list[Node]) -> Plan:
    later = [node for node in nodes if node.step.node != DECODE and node.kind not in ("function", "private")]
    earlier = (node for node in later if node.rng_id in node.stats.published_for)
    publish = frozenset(node.step.node for node in later if node.published)
    withhold = any(node.step.node == DECODE and not node.published for node in nodes)
    return Plan(publish, publish | {node.step.node for node in earlier}, withhold)

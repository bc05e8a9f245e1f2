"""What workers report about their chains, and what they are told to publish."""

from typing import Annotated, Literal

import msgspec

LONGEST_CHAIN = 64
MOST_CHAINS = 16  # For each job. A dataset that changes a parameter for every sample has no end of them.

NodeId = Annotated[bytes, msgspec.Meta(max_length=8)]
DECODE = b"decode"

# What a step's result seems to depend on besides its input: nothing (`fixed`), the job's draws (`random`), or
# either of those (`unknown`). A `cheap` step records no operation, and a `private` one has a result with no
# key. A `function` is one that the user has decorated with `potluck.shared`, and is always published.
Kind = Literal["fixed", "random", "unknown", "cheap", "private", "function"]

# A node, the start of a sampled file's key, and the start of the hash of that file's operations up to there.
Sighting = tuple[NodeId, NodeId, NodeId]


class Step(msgspec.Struct, frozen=True):
    """One step of a chain, with its measured cost and the size of its result."""

    node: NodeId  # Stands for the step, its parameters and all the steps before it.
    name: Annotated[str, msgspec.Meta(max_length=100)]
    kind: Kind
    cost_us: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None  # None until it has been timed.
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] | None
    own_us: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0  # The part of the cost that no pool spares.


Chain = Annotated[tuple[Step, ...], msgspec.Meta(min_length=1, max_length=LONGEST_CHAIN)]


class Plan(msgspec.Struct, tag=True, frozen=True):
    """Which nodes one job's workers publish and look up. Decodes are published unless it says otherwise."""

    publish: frozenset[NodeId] = frozenset()
    look_up: frozenset[NodeId] = frozenset()  # Those, and the nodes that were published earlier.
    withhold_decodes: bool = False  # Every job that needs them takes a later node instead.
    is_first_pass: bool = False  # Nobody has read the dataset before, so perhaps nobody will again.
    is_rereading: bool = False  # The job itself has had as many samples as the dataset holds.

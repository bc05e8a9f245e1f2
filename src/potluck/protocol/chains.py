"""What workers report about their chains, and what they are told to publish."""

from typing import Annotated, Literal

import msgspec

LONGEST_CHAIN = 64
MOST_CHAINS = 16  # For each job. A dataset that changes a parameter for every sample has no end of them.

NodeId = Annotated[bytes, msgspec.Meta(max_length=8)]
DECODE = b"decode"

# What a step's result depends on besides its input: nothing; the job's random draws; or something unknown.
# A `cheap` one depends on nothing, but a kernel makes it again as fast as it could be copied. A `function`
# is one that the user has decorated with `potluck.shared`, and is always published.
Kind = Literal["fixed", "cheap", "random", "private", "function"]


class Step(msgspec.Struct, frozen=True):
    """One step of a chain, with its measured cost and the size of its result."""

    node: NodeId  # Stands for the step, its parameters and all the steps before it.
    name: Annotated[str, msgspec.Meta(max_length=100)]
    kind: Kind
    cost_us: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None  # None until it has been timed.
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] | None


Chain = Annotated[tuple[Step, ...], msgspec.Meta(min_length=1, max_length=LONGEST_CHAIN)]


class Plan(msgspec.Struct, tag=True, frozen=True):
    """Which nodes one job's workers publish and look up. Decodes are published unless it says otherwise."""

    publish: frozenset[NodeId] = frozenset()
    look_up: frozenset[NodeId] = frozenset()  # Those, and the nodes that were published earlier.
    withhold_decodes: bool = False  # Every job that needs them takes a later node instead.

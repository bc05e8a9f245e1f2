"""What a loader saves, and its format.

The dictionary has a `version`, a compressed `body` with a checksum, and under `own` the states of the user's
dataset and sampler, as they gave them. Nothing here unpickles what it is given.
"""

import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import msgspec
from msgspec.structs import replace

from potluck.loader.state.checkpoints import WorkerCheckpoint
from potluck.loader.state.generators import Generators

VERSION = 1
_FORMAT = "potluck.DataLoader"


class Occurrences(NamedTuple):
    """How often each sample has occurred in an epoch: a table of counts by id, and those of larger ids."""

    table: bytes
    others: dict[int, int]


class LoaderShape(msgspec.Struct, frozen=True):
    """The properties of the loader that a state is from, which decide whether it fits another."""

    length: int | None
    batch_size: int | None
    drop_last: bool
    is_stream: bool
    sampler: str
    ranks: int
    rank: int
    workers: int | None  # None for "auto".


class SamplerStart(msgspec.Struct):
    """The generators and the epoch number with which a sampler gives an epoch's order again."""

    at_iter: Generators | None = None
    at_first: Generators | None = None
    epoch: int | None = None  # What the sampler's `set_epoch` was given.


class EpochPosition(msgspec.Struct, frozen=True):
    """A position within an epoch, whose tasks are numbered from 0 in the order in which they were read."""

    opening: SamplerStart
    pipe_seed: int | None
    seeded: bool  # Whether each sample has a seed of its own.
    delivered: int
    turn: int  # The worker that makes the next batch.
    anchor: int  # The first task that the sampler gives, once it has its own state back.
    prefix: int  # The tasks before this have been delivered,
    done: list[int]  # and so have these.
    issued: int
    exhausted: bool  # Whether the sampler had been read to its end.
    waiting: dict[int, int | list[int]]  # Prefetched tasks of a sampler that may not give them again.
    taken: bytes | None  # Under shared order: a bit for each index that has been delivered.
    occurrences: Occurrences | None  # Before the anchor.
    first: list[int] | None = None  # Some indices of task 0, which tell whether the sampler repeats itself.
    may_restart: bool = False  # Whether the epoch starts again if it doesn't.


class LoaderState(msgspec.Struct, frozen=True):
    """A loader's saved state. The names of its fields, and of its parts' fields, are the stored format."""

    shape: LoaderShape
    generators: Generators | None
    job_seed: int | None = None
    epoch: int = -1
    round: tuple[int, int] | None = None
    base_seed: int | None = None  # Of the workers, if they go on.
    place: EpochPosition | None = None  # None between epochs.
    marks: dict[int, WorkerCheckpoint] = {}  # The workers' checkpoints.
    sampler: bytes | None = None  # Own states, pickled in this process. They are saved outside the body.
    dataset: bytes | None = None
    peeks: int = 0  # The iterators that were made while this epoch ran. Each has used an epoch's number.


def to_dict(state: LoaderState) -> dict[str, Any]:
    parts = {"sampler": state.sampler, "dataset": state.dataset}
    parts.update({f"worker {number}": worker.own for number, worker in state.marks.items()})
    own = {name: pickle.loads(content) for name, content in parts.items() if content}
    body = msgspec.msgpack.encode((sorted(own), _with_own(state, {})))
    return {"format": _FORMAT, "version": VERSION, "body": zlib.compress(body, 1), "own": own}


def is_state(saved: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(saved, Mapping) and saved.get("format") == _FORMAT


def from_dict(saved: object) -> LoaderState:
    if not is_state(saved):
        raise ValueError("This is not a state from potluck.DataLoader.state_dict(), so it can't be loaded.")
    if (version := saved.get("version")) != VERSION:
        raise ValueError(
            f"This state has format version {version!r}, and this Potluck reads version {VERSION}. "
            "If a newer Potluck saved it, upgrade."
        )
    try:
        body = zlib.decompress(saved["body"])
        names, state = msgspec.msgpack.decode(body, type=tuple[list[str], LoaderState])
        return _with_own(state, {name: pickle.dumps(saved["own"][name]) for name in names})
    except (KeyError, TypeError, zlib.error, msgspec.DecodeError) as error:
        raise ValueError(f"This state is damaged ({type(error).__name__}: {error}).") from None


def _with_own(state: LoaderState, own: dict[str, bytes]) -> LoaderState:
    marks = {n: replace(worker, own=own.get(f"worker {n}")) for n, worker in state.marks.items()}
    return replace(state, marks=marks, sampler=own.get("sampler"), dataset=own.get("dataset"))

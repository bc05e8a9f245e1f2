"""Taking a loader's state, and deciding how much of a saved one applies to this loader."""

import contextlib
import math
import pickle
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace
from torch.utils.data import DataLoader

from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.requirements import process_group
from potluck.loader.epoch.numbering import length_of
from potluck.loader.epoch.progress import Progress
from potluck.loader.epoch.sampler_reader import generators_of, stateful_samplers
from potluck.loader.epoch.shared_order import sampler_of
from potluck.loader.runtime import runtime_of
from potluck.loader.state.checkpoints import WorkerCheckpoint
from potluck.loader.state.generators import capture, restore
from potluck.loader.state.own_states import SMALL, is_stateful, snapshot
from potluck.loader.state.saved import LoaderState, Opening, Shape, to_dict
from potluck.machine.notices import say_once

_ALWAYS = {"is_stream": "IterableDataset", "length": "dataset length", "batch_size": "batch size"}
_IN_AN_EPOCH = {"drop_last": "drop_last", "sampler": "sampler", "ranks": "number of ranks"}

_withholds: ContextVar[Callable[[Any], bool] | None] = ContextVar("withholds", default=None)


class MismatchError(ValueError):
    """A state is from a loader with other batches."""

    def __init__(self, difference: str) -> None:
        super().__init__(difference)
        self.difference = difference

    def __str__(self) -> str:
        return (
            f"This state is from another loader ({self.difference}), so its batches can't be continued. "
            "Build the loader as it was, or start without the state."
        )


@contextlib.contextmanager
def withheld(applies: Callable[[Any], bool]) -> Iterator[None]:
    """While a framework's own code runs, have some loaders give an empty state and load none."""
    token = _withholds.set(applies)
    try:
        yield
    finally:
        _withholds.reset(token)


def is_withheld(loader: DataLoader[Any]) -> bool:
    applies = _withholds.get()
    return applies is not None and applies(loader)


def save(loader: DataLoader[Any]) -> dict[str, Any]:
    state = take(loader, unfinished_epoch(loader))
    if any(mark.is_too_large for mark in state.marks.values()) and not state.shape.is_stream:
        say_once(
            "resume-size",
            f"the dataset's state is over {SMALL >> 10} kB, so that of the training process is saved, and "
            "not that of each worker's copy.",
        )
    return to_dict(state)


def take(
    loader: DataLoader[Any],
    progress: Progress | None,
    is_routine: bool = False,
    most_dataset_bytes: float = math.inf,
) -> LoaderState:
    """The state within this epoch, or between epochs for None.

    Args:
        is_routine: It is taken for every batch, so a stream's large state may be an older one.
        most_dataset_bytes: A larger state of a map-style dataset is left out.
    """
    history, config = runtime_of(loader).history, LoaderConfig.of(loader)
    if history.pending is not None:
        return history.pending
    state = LoaderState(_shape_of(config), capture(generators_of(config)))
    if seed := history.seed:
        round_ = (seed.round.seed, seed.round.number) if seed.round else None
        epoch = progress.epoch if progress else seed.epoch
        state = replace(state, job_seed=seed.job, epoch=epoch, round=round_, peeks=max(seed.epoch - epoch, 0))
    if not state.shape.is_stream and is_stateful(config.dataset):
        own = snapshot({"dataset": config.dataset}, most_dataset_bytes)
        state = replace(state, dataset=_checked(own.content, own.trouble))
    if settle := getattr(loader._iterator, "settle", None):
        settle()
    state = _within(state, progress, is_routine) if progress else _between_epochs(state, loader)
    for mark in state.marks.values():
        _checked(mark.own, mark.trouble)
    return state


def unfinished_epoch(loader: DataLoader[Any]) -> Progress | None:
    progress = runtime_of(loader).history.progress
    return progress if progress and not progress.finished else None


def load(loader: DataLoader[Any], state: LoaderState) -> None:
    """Have the next iterator go on from a fitted state.

    Between epochs the generators are set at once, so that a script's seeding for the next one holds.
    """
    history, config = runtime_of(loader).history, LoaderConfig.of(loader)
    if state.dataset and is_stateful(config.dataset):
        config.dataset.load_state_dict(pickle.loads(state.dataset)["dataset"])
    # Within an epoch the iterator loads it, which would be too late to do without a state that it refuses.
    if state.place is None or state.place.may_restart:
        history.samplers.load(config.index_sampler, state)
    if state.place is None and state.generators:
        restore(state.generators, generators_of(config))
    history.load(state)
    loader._iterator = None


def _within(state: LoaderState, progress: Progress, is_routine: bool) -> LoaderState:
    place, own = progress.position()
    marks, sampler = progress.current_checkpoints(is_routine), _checked(own.content, own.trouble)
    return replace(state, base_seed=progress.base_seed, place=place, marks=marks, sampler=sampler)


def _between_epochs(state: LoaderState, loader: DataLoader[Any]) -> LoaderState:
    if samplers := stateful_samplers(loader._index_sampler):
        own = snapshot(samplers)
        state = replace(state, sampler=_checked(own.content, own.trouble))
    progress = runtime_of(loader).history.progress
    if progress and progress.tracker:
        return replace(state, marks={0: progress.current_checkpoints()[0].between_epochs()})
    if progress and loader._iterator is not None:  # Persistent workers.
        return replace(state, base_seed=progress.base_seed, marks=progress.checkpoints.between_epochs())
    return state


def _checked(content: bytes | None, trouble: str | None) -> bytes | None:
    if trouble:
        raise RuntimeError(f"The dataset's or the sampler's state_dict() failed or won't pickle: {trouble}")
    return content


def _shape_of(config: LoaderConfig) -> Shape:
    ranks, rank = process_group() or (1, 0)
    return Shape(
        length=length_of(config.dataset),
        batch_size=config.samples_per_batch,
        drop_last=bool(getattr(config.batch_sampler, "drop_last", False)),
        is_stream=config.is_stream,
        sampler=type(sampler_of(config.index_sampler)).__name__,
        ranks=ranks,
        rank=rank,
        workers=None if config.is_tuned else config.num_workers,
    )


def fitted(loader: DataLoader[Any], state: LoaderState) -> LoaderState:
    """As much of a state as applies to this loader. Raises `MismatchError` if none does."""
    shape = _shape_of(LoaderConfig.of(loader))
    names = _ALWAYS | (_IN_AN_EPOCH if state.place else {})
    if state.place and shape.is_stream:
        names["workers"] = "number of workers"
    for name, words in names.items():
        if (then := getattr(state.shape, name)) != (now := getattr(shape, name)):
            raise MismatchError(f"{words}: {then} in the state, {now} here")
    if state.shape.rank != shape.rank:
        state = _for_another_rank(state)
    if state.shape.workers != shape.workers and state.base_seed is not None:
        state = _for_other_workers(state)
    elif state.shape.workers != shape.workers:
        state = replace(state, marks={})
    return replace(state, shape=shape)


def _for_other_workers(state: LoaderState) -> LoaderState:
    seeded = state.place is not None and state.place.seeded
    if not seeded or any(mark.own for mark in state.marks.values()):
        say_once(
            "resume-workers",
            "this state was saved with another num_workers. The loader goes on with the same samples, but "
            "its workers start with fresh generators and without the dataset's saved states.",
        )
    # With the epoch's own base seed, they would repeat its first draws.
    base_seed = ((state.base_seed or 0) + (state.place.delivered << 16)) % (1 << 63) if state.place else None
    return replace(state, marks={}, base_seed=base_seed)


def _for_another_rank(state: LoaderState) -> LoaderState:
    """A script may give rank 0's state to all. They keep its position, but must not all make its draws."""
    say_once(
        "resume-rank",
        f"this state is rank {state.shape.rank}'s. Other ranks skip as many batches, with draws of their "
        "own. For an exact resume, save one state for each rank.",
    )
    place = state.place and replace(
        state.place,
        opening=Opening(epoch=state.place.opening.epoch),
        prefix=state.place.delivered,
        done=[],
        issued=state.place.delivered,
        exhausted=False,
        waiting={},
        taken=None,
        occurrences=None,
        first=None,
    )
    marks = {
        number: WorkerCheckpoint(fetches=mark.fetches, width=mark.width)
        for number, mark in state.marks.items()
    }
    return replace(state, generators=None, base_seed=None, place=place, marks=marks, dataset=None)

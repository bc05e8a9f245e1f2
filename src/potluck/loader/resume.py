"""Taking and loading a loader's state, and deciding how much of a saved one applies to this loader."""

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
from potluck.loader.state.own_states import SMALL, Snapshot, is_stateful, snapshot
from potluck.loader.state.saved import LoaderShape, LoaderState, SamplerStart, to_dict
from potluck.machine.notices import say_once

_ALWAYS = {"is_stream": "IterableDataset", "length": "dataset length", "batch_size": "batch size"}
_IN_AN_EPOCH = {"drop_last": "drop_last", "sampler": "sampler", "ranks": "number of ranks"}

_withholds: ContextVar[Callable[[Any], bool]] = ContextVar("withholds", default=lambda _: False)


class MismatchError(ValueError):
    """The error for a state that is from a loader with other batches."""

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
    """Have some loaders give an empty state and load none, while a framework's own code runs."""
    token = _withholds.set(applies)
    try:
        yield
    finally:
        _withholds.reset(token)


def is_withheld(loader: DataLoader[Any]) -> bool:
    return _withholds.get()(loader)


def save(loader: DataLoader[Any]) -> dict[str, Any]:
    state = take(loader, unfinished_epoch(loader))
    if any(worker.is_too_large for worker in state.marks.values()) and not state.shape.is_stream:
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
    """Return the state within the epoch of `progress`, or between epochs if that is None.

    Args:
        is_routine: The state is taken for every batch, so a stream's large state may be an older one.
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
        state = replace(state, dataset=_checked(snapshot({"dataset": config.dataset}, most_dataset_bytes)))
    if settle := getattr(loader._iterator, "settle", None):
        settle()
    state = _within(state, progress, is_routine) if progress else _between_epochs(state, loader)
    for checkpoint in state.marks.values():
        _checked(Snapshot(checkpoint.own, checkpoint.trouble))
    return state


def unfinished_epoch(loader: DataLoader[Any]) -> Progress | None:
    progress = runtime_of(loader).history.progress
    return progress if progress and not progress.finished else None


def load(loader: DataLoader[Any], state: LoaderState) -> None:
    """Have the next iterator go on from a state that `fitted` has returned.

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
    position, own = progress.position()
    workers, sampler = progress.current_checkpoints(is_routine), _checked(own)
    return replace(state, base_seed=progress.base_seed, place=position, marks=workers, sampler=sampler)


def _between_epochs(state: LoaderState, loader: DataLoader[Any]) -> LoaderState:
    if samplers := stateful_samplers(loader._index_sampler):
        state = replace(state, sampler=_checked(snapshot(samplers)))
    progress = runtime_of(loader).history.progress
    if progress and progress.tracker:
        return replace(state, marks={0: progress.current_checkpoints()[0].between_epochs()})
    if progress and loader._iterator is not None:  # Persistent workers.
        return replace(state, base_seed=progress.base_seed, marks=progress.checkpoints.between_epochs())
    return state


def _checked(own: Snapshot) -> bytes | None:
    if trouble := own.trouble:
        raise RuntimeError(f"The dataset's or the sampler's state_dict() failed or won't pickle: {trouble}")
    return own.content


def _shape_of(config: LoaderConfig) -> LoaderShape:
    ranks, rank = process_group() or (1, 0)
    return LoaderShape(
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
    """Return as much of a state as applies to this loader. Raise `MismatchError` if nothing does."""
    shape = _shape_of(LoaderConfig.of(loader))
    names = _ALWAYS | (_IN_AN_EPOCH if state.place else {})
    if state.place and shape.is_stream:
        names["workers"] = "number of workers"
    for name, words in names.items():
        if (then := getattr(state.shape, name)) != (now := getattr(shape, name)):
            raise MismatchError(f"{words}: {then} in the state, {now} here")
    if state.shape.rank != shape.rank:
        state = _for_another_rank(state)
    if state.shape.workers != shape.workers:
        state = replace(state, marks={}) if state.base_seed is None else _for_other_workers(state)
    return replace(state, shape=shape)


def _for_other_workers(state: LoaderState) -> LoaderState:
    """Drop the workers' checkpoints, which another number of workers can't use."""
    seeded = state.place is not None and state.place.seeded
    if not seeded or any(worker.own for worker in state.marks.values()):
        say_once(
            "resume-workers",
            "this state was saved with another num_workers. The loader goes on with the same samples, but "
            "its workers start with fresh generators and without the dataset's saved states.",
        )
    # With the epoch's own base seed, they would repeat its first draws.
    base_seed = ((state.base_seed or 0) + (state.place.delivered << 16)) % (1 << 63) if state.place else None
    return replace(state, marks={}, base_seed=base_seed)


def _for_another_rank(state: LoaderState) -> LoaderState:
    """Keep a state's position and drop its draws, since a script may give rank 0's state to all ranks."""
    say_once(
        "resume-rank",
        f"this state is rank {state.shape.rank}'s. Other ranks skip as many batches, with draws of their "
        "own. For an exact resume, save one state for each rank.",
    )
    place = state.place and replace(
        state.place,
        opening=SamplerStart(epoch=state.place.opening.epoch),
        prefix=state.place.delivered,
        done=[],
        issued=state.place.delivered,
        exhausted=False,
        waiting={},
        taken=None,
        occurrences=None,
        first=None,
    )
    marks = {n: WorkerCheckpoint(fetches=old.fetches, width=old.width) for n, old in state.marks.items()}
    return replace(state, generators=None, base_seed=None, place=place, marks=marks, dataset=None)

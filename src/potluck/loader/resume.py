"""Taking a loader's state, and deciding how much of a saved one applies to this loader."""

import pickle
from typing import Any

import torch.distributed as dist
from msgspec.structs import replace
from torch.utils.data import IterableDataset

from potluck.loader.account import Account
from potluck.loader.epoch import Seed
from potluck.loader.generators import capture, restore
from potluck.loader.marks import Mark, is_stateful, own_states
from potluck.loader.options import is_tuned
from potluck.loader.progress import Progress
from potluck.loader.reader import generators_of, load_sampler
from potluck.loader.reorder import sampler_of
from potluck.loader.samples import length_of
from potluck.loader.state import Opening, Shape, State, from_dict, to_dict
from potluck.machine.notices import say_once
from potluck.protocol.messages import Round

_ALWAYS = {"is_stream": "IterableDataset", "length": "dataset length", "batch_size": "batch size"}
_IN_AN_EPOCH = {"drop_last": "drop_last", "sampler": "sampler", "ranks": "number of ranks"}


def save(loader: Any, account: Account) -> dict[str, Any]:
    if account.resumption is not None:
        return to_dict(account.resumption)
    state = State(_shape_of(loader), capture(generators_of(loader)))
    if seed := account.seed:
        round_ = (seed.round.seed, seed.round.number) if seed.round else None
        state = replace(state, job_seed=seed.job, epoch=seed.epoch, round=round_)
    if not state.shape.is_stream and is_stateful(loader.dataset):
        state = replace(state, dataset=_checked(*own_states(dataset=loader.dataset)))
    if settle := getattr(loader._iterator, "settle", None):
        settle()
    progress = account.progress
    if progress and not progress.finished:
        state = _within(state, progress)
    else:
        state = _between_epochs(state, loader, progress)
    for mark in state.marks.values():
        _checked(mark.own, mark.trouble)
    return to_dict(state)


def load(loader: Any, account: Account, saved: object) -> None:
    """Between epochs the generators are set at once, so that a script's seeding for the next one holds."""
    state = _fitted(from_dict(saved), _shape_of(loader))
    if state.place is None:
        load_sampler(loader._index_sampler, state.sampler)
    if state.dataset and is_stateful(loader.dataset):
        loader.dataset.load_state_dict(pickle.loads(state.dataset)["dataset"])
    if state.place is None and state.generators:
        restore(state.generators, generators_of(loader))
    account.seed = None
    if state.job_seed is not None:
        again = state.place is not None
        account.seed = Seed(state.job_seed, state.epoch - again, Round(*state.round) if state.round else None)
        account.seed.resumes_round = again and state.round is not None
    account.resumption, account.progress, loader._iterator = state, None, None


def _within(state: State, progress: Progress) -> State:
    place, sampler = progress.place()
    marks = {0: Mark(**progress.trail.place())} if progress.trail else dict(progress.marks.consumed)
    return replace(state, base_seed=progress.base_seed, place=place, marks=marks, sampler=_checked(*sampler))


def _between_epochs(state: State, loader: Any, progress: Progress | None) -> State:
    if is_stateful(sampler := sampler_of(loader._index_sampler)):
        state = replace(state, sampler=_checked(*own_states(sampler=sampler)))
    if progress and progress.trail:
        return replace(state, marks={0: Mark(**progress.trail.place()).between_epochs()})
    if progress and loader._iterator is not None:  # Persistent workers.
        return replace(state, base_seed=progress.base_seed, marks=progress.marks.between_epochs())
    return state


def _checked(content: bytes | None, trouble: str | None) -> bytes | None:
    if trouble:
        raise RuntimeError(f"The dataset's or the sampler's state_dict() failed or won't pickle: {trouble}")
    return content


def _shape_of(loader: Any) -> Shape:
    distributed = dist.is_available() and dist.is_initialized()
    size = getattr(loader.batch_sampler, "batch_size", None)
    return Shape(
        length=length_of(loader.dataset),
        batch_size=size if type(size) is int else None,
        drop_last=bool(getattr(loader.batch_sampler, "drop_last", False)),
        is_stream=isinstance(loader.dataset, IterableDataset),
        sampler=type(sampler_of(loader._index_sampler)).__name__,
        ranks=dist.get_world_size() if distributed else 1,
        rank=dist.get_rank() if distributed else 0,
        workers=None if is_tuned(loader) else int(loader.num_workers),
    )


def _fitted(state: State, shape: Shape) -> State:
    names = _ALWAYS | (_IN_AN_EPOCH if state.place else {})
    if state.place and shape.is_stream:
        names["workers"] = "number of workers"
    for name, words in names.items():
        if (then := getattr(state.shape, name)) != (now := getattr(shape, name)):
            raise ValueError(
                f"This state is from another loader ({words}: {then} in the state, {now} here), so its "
                "batches can't be continued. Build the loader as it was, or start without the state."
            )
    if state.shape.rank != shape.rank:
        state = _for_another_rank(state)
    if state.shape.workers != shape.workers and state.base_seed is not None:
        state = _for_other_workers(state)
    elif state.shape.workers != shape.workers:
        state = replace(state, marks={})
    return replace(state, shape=shape)


def _for_other_workers(state: State) -> State:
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


def _for_another_rank(state: State) -> State:
    """Lightning gives rank 0's state to all. They keep its position, but must not all make its draws."""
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
    )
    marks = {number: Mark(fetches=mark.fetches, width=mark.width) for number, mark in state.marks.items()}
    return replace(state, generators=None, base_seed=None, place=place, marks=marks, dataset=None)

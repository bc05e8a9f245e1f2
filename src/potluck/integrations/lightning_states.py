"""Loader states in the checkpoints of Lightning's `Trainer`.

Lightning would save rank 0's state of any loader that has one, load it whether or not it fits, and refuse the
checkpoint for a loader that has none. So Potluck's loaders are hidden from that code. Those that the script
built as `potluck.DataLoader` get an entry of their own, which Lightning alone passes over. It is used only
where the resumed run goes on exactly; otherwise the loader starts an epoch, as torch's does.
"""

import enum
import functools
import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import IterableDataset

from potluck.integrations import adoption
from potluck.integrations.ranks import gather_on_first
from potluck.loader import DataLoader, resume
from potluck.loader.epoch.numbering import length_of
from potluck.loader.state.generators import Generators, capture, restore
from potluck.loader.state.loaded_states import has_shuffle_buffer, has_usable_state
from potluck.loader.state.own_states import SMALL
from potluck.loader.state.saved import LoaderState, from_dict, is_state, to_dict
from potluck.machine.notices import say_once

_KEY = "potluck"  # In the fit loop's part of a checkpoint: for each rank, its loaders' entries as bytes.
_READS_AHEAD = "Lightning had read a batch ahead, which would be lost"
_CUT_SHORT = "the epoch is over, but the sampler's or the stream's state is from within it"
_COMBINED = "it is combined with a loader that has no state, in an epoch of unknown length"
_MID_STEP = "the checkpoint was written during a step"


class _FirstPass(enum.Enum):
    """What a resumed `Trainer` does with the first iterator that it makes."""

    REST = "goes on with the interrupted epoch"
    NEXT = "runs the next epoch"
    NONE = "only ends the interrupted epoch, and then makes another iterator"


class _Resumption(NamedTuple):
    """How one loader is to resume."""

    number: int
    first: _FirstPass
    state: LoaderState
    entry: dict[str, Any]


class _InexactError(Exception):
    """Raised, with the reason, when a loader can't resume exactly."""


def patch(package: ModuleType) -> None:
    """Patch `lightning.pytorch` or `pytorch_lightning`. A missing name raises, with nothing patched."""
    combining: Any = sys.modules[f"{package.__name__}.utilities.combined_loader"]
    epochs: Any = sys.modules[f"{package.__name__}.loops.training_epoch_loop"]
    loop, stateful = sys.modules[f"{package.__name__}.loops.fit_loop"]._FitLoop, combining._Stateful
    patches = [
        (cls, name, functools.wraps(original := getattr(cls, name))(_calling(hook, original)))
        for cls, name, hook in (
            (loop, "on_save_checkpoint", _on_save),
            (loop, "on_load_checkpoint", _on_load),
            (loop, "_load_combined_loader_states", _before_first_iterator),
            (loop, "reset", _after_first_iterator),
            (combining.CombinedLoader, "__next__", _next_batch),
        )
    ]
    for cls, name, patched in patches:
        setattr(cls, name, patched)
    combining._Stateful = _protocol_without(stateful, adoption.has_potlucks_state)
    # This one decides whether Lightning warns that a loader can't be resumed.
    epochs._Stateful = _protocol_without(
        stateful, lambda it: adoption.has_potlucks_state(it) and not _wants_state(it)
    )


def _calling(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **named: hook(
        self, lambda: original(self, *arguments, **named), *arguments
    )


def _protocol_without(protocol: type, is_hidden: Callable[[Any], bool]) -> type:
    """Return a stand-in for a protocol in `isinstance`, which leaves the hidden objects out."""

    class _Check(type):
        def __instancecheck__(cls, thing: object) -> bool:
            return isinstance(thing, protocol) and not is_hidden(thing)

    return _Check(protocol.__name__, (), {})


def _falls_back_to_torch(hook: Callable[..., None]) -> Callable[..., None]:
    """Turn a hook's errors into a notice: it reads Lightning's private names, which may change."""

    @functools.wraps(hook)
    def guarded(*arguments: Any) -> None:
        try:
            hook(*arguments)
        except Exception as error:
            _say_fallback(_reason(error))

    return guarded


def _reason(error: Exception) -> str:
    if isinstance(error, _InexactError):
        return str(error)
    if isinstance(error, resume.MismatchError):
        return f"its state is from another loader ({error.difference})"
    return f"its state can't be used ({type(error).__name__}: {' '.join(str(error).split())[:200]})"


def _say_fallback(why: str) -> None:
    say_once(
        f"lightning {why}",
        f"under Lightning a loader resumes as torch's does, from the start of an epoch, because {why}.",
    )


def _loaders(loop: Any) -> list[Any]:
    return list(getattr(getattr(loop, "_combined_loader", None), "flattened", ()))


def _is_active(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader) and not (loader._disabled or loader._unmet())


def _wants_state(loader: Any) -> bool:
    return _is_active(loader) and not adoption.is_adopted(loader)


def _among(loader: object, loaders: list[Any]) -> bool:
    return any(loader is other for other in loaders)


def _next_batch(combined: Any, original: Callable[[], Any]) -> Any:
    if (before := vars(combined).get("_potluck_before")) is not None:
        _note_streams(combined, before)
    # It stays set after an exception in the dataset, and a signal's handler may find it set.
    vars(combined)["_potluck_is_loading"] = True
    try:
        batch = original()
    except StopIteration:
        del vars(combined)["_potluck_is_loading"]
        raise
    del vars(combined)["_potluck_is_loading"]
    return batch


@_falls_back_to_torch
def _note_streams(combined: Any, before: dict[int, LoaderState | str]) -> None:
    """Keep each stream's state from before this batch, or why it has none, if Lightning reads ahead."""
    if length_of(combined) is not None:
        vars(combined)["_potluck_before"] = None
        return
    for number, loader in enumerate(combined.flattened):
        if not (_wants_state(loader) and isinstance(loader.dataset, IterableDataset)):
            continue
        if not isinstance(before.get(number), str) or has_usable_state(loader.dataset):
            try:
                before[number] = _mid_epoch_state(combined, number, is_routine=True)
            except Exception as error:
                before[number] = _reason(error)


def _mid_epoch_state(combined: Any, number: int, is_routine: bool = False) -> LoaderState:
    loader = combined.flattened[number]
    iterators = getattr(combined._iterator, "iterators", None)
    progress = getattr(iterators[number], "_progress", None) if iterators else None
    if (progress := progress or resume.unfinished_epoch(loader)) is None:
        raise _InexactError("the loader had been read to its end outside the training loop")
    state = resume.take(loader, progress, is_routine, most_dataset_bytes=SMALL)
    _check_stream(loader, state)
    return state


def _check_stream(loader: DataLoader[Any], state: LoaderState) -> None:
    if not state.shape.is_stream:
        return
    if has_shuffle_buffer(loader.dataset):
        raise _InexactError("the samples in the stream's shuffle buffer would be lost")
    if any(mark.fetches and not mark.own for mark in state.marks.values()):
        raise _InexactError("the stream has no state_dict() to go on from, and would have to be read again")


def _on_save(loop: Any, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    loaders = _loaders(loop)
    asking = []  # Subclasses whose own `state_dict()` calls Potluck's.

    def is_withheld(loader: object) -> bool:
        asking.append(loader)
        return _among(loader, loaders)

    with resume.withheld(is_withheld):
        saved = original()
    wanting = filter(_wants_state, loaders)
    if ours := [it for it in wanting if adoption.has_potlucks_state(it) or _among(it, asking)]:
        _add_entries(loop, ours, saved)
    return saved


@_falls_back_to_torch
def _add_entries(loop: Any, ours: list[Any], saved: dict[str, Any]) -> None:
    entries: list[bytes | str | None] = []
    for number, loader in enumerate(_loaders(loop)):
        try:
            entries.append(_entry(loop, number) if _among(loader, ours) else None)
        except Exception as error:
            entries.append(_reason(error))
    trainer, moment = loop.trainer, f"{loop.epoch_progress.total} {loop.epoch_loop.batch_progress.total}"
    content = msgspec.msgpack.encode(entries)
    saved[_KEY] = gather_on_first(content, moment, trainer.global_rank, trainer.world_size)


def _entry(loop: Any, number: int) -> bytes:
    """Return a loader's state as bytes, so that no object in it can keep the checkpoint from loading."""
    combined, fetcher, batches = loop._combined_loader, loop._data_fetcher, loop.epoch_loop.batch_progress
    loader, generators = combined.flattened[number], None
    if sum(loader is other for other in combined.flattened) > 1:
        raise _InexactError("the same loader is given twice")
    if "_potluck_is_loading" in vars(combined):
        raise _InexactError("the checkpoint was written while a batch was being loaded")
    # A stream that ends before its length or its limit has no batch that Lightning knew to be the last.
    if batches.is_last_batch or (fetcher and fetcher.done and not _read_ahead(fetcher)):
        state = _epoch_end_state(loader)
    elif (
        fetcher and batches.current.ready and fetcher.fetched - _read_ahead(fetcher) != batches.current.ready
    ):
        raise _InexactError(_MID_STEP)
    elif _read_ahead(fetcher) if fetcher else loop.max_batches == float("inf"):
        state = (vars(combined).get("_potluck_before") or {}).get(number, _READS_AHEAD)
        if isinstance(state, str):
            raise _InexactError(state)
        generators = msgspec.msgpack.encode(capture())
    else:
        state = _mid_epoch_state(combined, number)
    entry = {"state": to_dict(state), "batches": length_of(loader), "generators": generators}
    if consumed := getattr(combined._iterator, "_consumed", None):
        entry["has_cycled"] = consumed[number]
    torch.save(entry, file := io.BytesIO())
    return file.getvalue()


def _read_ahead(fetcher: Any) -> int:
    return len(getattr(fetcher, "batches", ()))


def _epoch_end_state(loader: DataLoader[Any]) -> LoaderState:
    state, progress = resume.take(loader, None, most_dataset_bytes=SMALL), resume.unfinished_epoch(loader)
    if progress and progress.delivered != length_of(loader):
        _check_no_own_position(state)
    return state


def _check_no_own_position(state: LoaderState, why: str = _CUT_SHORT) -> None:
    if state.sampler or (state.shape.is_stream and any(mark.own for mark in state.marks.values())):
        raise _InexactError(why)


def _on_load(loop: Any, original: Callable[[], None], saved: Any = None) -> None:
    original()
    vars(loop)["_potluck_saved"] = dict(saved or {})


def _before_first_iterator(loop: Any, original: Callable[[], None]) -> None:
    loaders = _loaders(loop)
    _prepare(loop)
    with resume.withheld(lambda loader: _among(loader, loaders)):
        original()


def _after_first_iterator(loop: Any, original: Callable[[], None]) -> None:
    if "_potluck_saved" in vars(loop):  # `estimated_stepping_batches` made the iterator before the restore.
        _prepare(loop, True)
    original()
    for action in vars(loop).pop("_potluck_later", ()):
        action()


@_falls_back_to_torch
def _prepare(loop: Any, has_iterator: bool = False) -> None:
    """Load the states that a checkpoint has for these loaders, or leave that until the iterator is made."""
    loaders = _loaders(loop)
    if any(map(_wants_state, loaders)):
        vars(loop._combined_loader).setdefault("_potluck_before", {})
    if (saved := vars(loop).pop("_potluck_saved", None)) is None:
        return
    resumptions: list[_Resumption] = []
    reason = None
    try:
        resumptions = _resumptions(loop, loaders, saved)
    except Exception as error:
        reason = _reason(error)
    # Ranks that went on from different positions would have epochs of different lengths, and hang.
    is_explicit = any(issubclass(type(it), DataLoader) and not adoption.is_adopted(it) for it in loaders)
    if _KEY in saved and is_explicit:
        is_agreed = loop.trainer.strategy.reduce_boolean_decision(reason is None, all=True)
        reason = reason or (None if is_agreed else "another rank can't go on exactly")
    if reason:
        raise _InexactError(reason)
    for resumption in resumptions:
        _resume(loop, loaders[resumption.number], resumption)
    if has_iterator and any(_is_active(it) and it._runtime.history.pending for it in loaders):
        iter(loop._data_fetcher)


def _resumptions(loop: Any, loaders: list[Any], saved: dict[str, Any]) -> list[_Resumption]:
    """Return a resumption for each loader that has a state. Raises if one can't resume exactly."""
    entries = _entries_of_0_1(loop, loaders) | _saved_entries(loop, loaders, saved)
    resumptions = [_resumption(loop, loaders[number], number, entry) for number, entry in entries.items()]
    if loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch:
        others = [loader for number, loader in enumerate(loaders) if number not in entries]
        if any(map(_wants_state, others)):
            raise _InexactError("the checkpoint has no state for it")
        # Without lengths, the loaders' ends decide the epoch's.
        if resumptions and others and None in map(length_of, loaders):
            raise _InexactError(_COMBINED)
    return resumptions


def _saved_entries(loop: Any, loaders: list[Any], saved: dict[str, Any]) -> dict[int, Any]:
    numbers = [number for number, loader in enumerate(loaders) if _wants_state(loader)]
    if not numbers or _KEY not in saved:
        return {}
    ranks, trainer = saved[_KEY], loop.trainer
    if len(ranks) != trainer.world_size or not ranks[trainer.global_rank]:
        have = sum(map(bool, ranks))
        raise _InexactError(f"the checkpoint has {have} ranks' states for {trainer.world_size} ranks")
    entries = msgspec.msgpack.decode(ranks[trainer.global_rank])
    if len(entries) != len(loaders):
        raise _InexactError(f"the checkpoint is of {len(entries)} loaders, not {len(loaders)}")
    return {number: entries[number] for number in numbers if entries[number]}


def _entries_of_0_1(loop: Any, loaders: list[Any]) -> dict[int, Any]:
    """Take Potluck's states out of Lightning's own list, where release 0.1.0 left them."""
    states = loop._combined_loader_states_to_load
    numbers = [number for number, loader in enumerate(loaders) if hasattr(loader, "load_state_dict")]
    ours = [adoption.has_potlucks_state(loaders[number]) for number in numbers]
    if not numbers and all(map(is_state, states)):  # The script is back on torch's loader.
        loop._combined_loader_states_to_load = []
    if not any(ours) or len(states) != len(numbers):
        return {}
    pairs = list(zip(numbers, states, ours, strict=True))
    loop._combined_loader_states_to_load = [state for _, state, is_ours in pairs if not is_ours]
    reason = None
    if loop.trainer.world_size > 1:
        reason = "the checkpoint has only rank 0's state"
    elif length_of(loaders[numbers[0]]) is None and not loop.epoch_loop.batch_progress.is_last_batch:
        reason = _READS_AHEAD
    return {
        number: reason or {"state": state}
        for number, state, is_ours in pairs
        if is_ours and is_state(state) and _is_active(loaders[number])
    }


def _resumption(loop: Any, loader: DataLoader[Any], number: int, entry: Any) -> _Resumption:
    if isinstance(entry, str):
        raise _InexactError(entry)
    if isinstance(entry, bytes):
        entry = torch.load(io.BytesIO(entry), weights_only=True)
    if (then := entry.get("batches", now := length_of(loader))) != now:
        raise _InexactError(f"its state is from another loader (batches: {then} in the state, {now} here)")
    first = _first_pass(loop, loader)
    state = _for_pass(resume.fitted(loader, from_dict(entry["state"])), first, loader)
    if first is not _FirstPass.REST and loop.trainer.reload_dataloaders_every_n_epochs:
        _check_no_own_position(state, "Lightning reloads the loader, which would miss its own state")
    return _Resumption(number, first, state, entry)


@_falls_back_to_torch
def _resume(loop: Any, loader: DataLoader[Any], resumption: _Resumption) -> None:
    number, first, state, entry = resumption
    later: list[Callable[[], None]] = vars(loop).setdefault("_potluck_later", [])
    if first is _FirstPass.NONE:
        later.append(functools.partial(_end_first_pass, loop, loader, state))
    else:
        resume.load(loader, state)
    _count_epoch_once(loop)
    if first is not _FirstPass.NONE:
        _set_epoch(loop, loader)
    if first is _FirstPass.REST and (generators := entry.get("generators")):
        later.append(functools.partial(restore, msgspec.msgpack.decode(generators, type=Generators)))
    if first is _FirstPass.REST and entry.get("has_cycled"):
        later.append(functools.partial(_mark_cycled, loop._combined_loader, number))


@_falls_back_to_torch
def _mark_cycled(combined: Any, number: int) -> None:
    """Tell Lightning that a loader has reached its end once, which its `max_size_cycle` mode counts."""
    combined._iterator._consumed[number] = True


def _first_pass(loop: Any, loader: DataLoader[Any]) -> _FirstPass:
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.total
    if not loop.restarting:
        return _FirstPass.NEXT
    if batches.current.ready != batches.current.processed:  # It will make that step again.
        raise _InexactError(_MID_STEP)
    if not batches.is_last_batch:
        return _FirstPass.REST
    if _was_at_batch_end(loop):
        return _FirstPass.NEXT
    if epochs.started > epochs.completed:
        return _FirstPass.NONE
    if length_of(loader) is None:
        return _FirstPass.NEXT
    raise _InexactError("Lightning counts the last epoch's batches for the next one")


def _was_at_batch_end(loop: Any) -> bool:
    batches = loop.epoch_loop.batch_progress.total
    return bool(loop.restarting and batches.completed < batches.processed)


def _for_pass(state: LoaderState, first: _FirstPass, loader: DataLoader[Any]) -> LoaderState:
    """Return the state as the first pass needs it, and such that no sampler or dataset can make it raise."""
    marks = {number: replace(mark, is_optional=True) for number, mark in state.marks.items()}
    if first is _FirstPass.REST:
        if state.place is None:
            raise _InexactError("its state is from between two epochs")
        _check_stream(loader, state)
        return replace(state, marks=marks, place=replace(state.place, may_restart=True))
    if state.place is None:
        return replace(state, marks=marks)
    _check_no_own_position(state)
    marks = {number: mark.between_epochs() for number, mark in marks.items() if loader.persistent_workers}
    return replace(state, marks=marks, place=None, epoch=state.epoch + state.peeks, peeks=0)


@_falls_back_to_torch
def _end_first_pass(loop: Any, loader: DataLoader[Any], state: LoaderState) -> None:
    """Load the state and end the old epoch, in which Lightning would otherwise train on one more batch."""
    resume.load(loader, state)
    loop._data_fetcher.done, loop._data_fetcher.batches = True, []


def _count_epoch_once(loop: Any) -> None:
    """Undo Lightning's second count of a checkpoint's epoch under `max_steps`, which skips an order."""
    epochs = loop.epoch_progress
    is_over = 0 <= (loop.max_epochs or -1) <= epochs.current.processed
    if loop.restarting and epochs.total.completed < epochs.total.processed and not is_over:
        epochs.total.processed -= 1
        epochs.current.processed -= 1


def _set_epoch(loop: Any, loader: DataLoader[Any]) -> None:
    """Call the samplers' `set_epoch`. Lightning does so only after the first iterator may have read them."""
    is_next = _was_at_batch_end(loop) and loop.epoch_loop.batch_progress.is_last_batch
    samplers = {id(it): it for it in (loader.sampler, getattr(loader.batch_sampler, "sampler", None))}
    for sampler in samplers.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(loop.epoch_progress.current.processed + is_next)

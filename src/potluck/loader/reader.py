"""Reading a sampler just when torch would, while noting what it takes to read the same epoch again."""

import copy
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from potluck.loader.generators import capture, restore
from potluck.loader.lookahead import is_torchs
from potluck.loader.marks import is_stateful, own_states
from potluck.loader.reorder import sampler_of
from potluck.loader.state import Opening, State

_DEEPEST = 8


@dataclass
class Notes:
    """These outlive the iterator, so they hold none of the user's objects."""

    opening: Opening = field(default_factory=Opening)
    # A sampler's own state or the trouble with it, by the number of tasks that it had given.
    states: dict[int, tuple[bytes | None, str | None]] = field(default_factory=dict)


def samplers_in(index_sampler: Any) -> list[Any]:
    """A batch sampler and those that it wraps."""
    found = [index_sampler]
    while len(found) < _DEEPEST and (inner := getattr(found[-1], "__dict__", {}).get("sampler")) is not None:
        found.append(inner)
    return found


def generators_of(loader: Any) -> list[torch.Generator]:
    owners = [loader, *samplers_in(loader._index_sampler)]
    found = (getattr(owner, "__dict__", {}).get("generator") for owner in owners)
    return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())


def load_sampler(index_sampler: Any, content: bytes | None) -> dict[str, Any]:
    states: dict[str, Any] = pickle.loads(content) if content else {}
    if "sampler" in states and is_stateful(sampler := sampler_of(index_sampler)):
        sampler.load_state_dict(states["sampler"])
    return states


class _Tap:
    """Stands for a sampler inside torch's `BatchSampler`, which would hide its iterator and its end."""

    def __init__(self, sampler: Any, states: dict[str, Any], may_be_spent: bool) -> None:
        self.sampler, self._states, self._may_be_spent = sampler, states, may_be_spent
        self.iterator: Any = None
        self.ended = False

    def __iter__(self) -> Iterator[Any]:
        self.iterator = iter(self.sampler)
        if "iterator" in self._states and is_stateful(self.iterator):
            self.iterator.load_state_dict(self._states["iterator"])
        return _Items(self) if self.has_state else self.iterator

    @property
    def has_state(self) -> bool:
        return is_stateful(self.sampler) or is_stateful(self.iterator)

    def next_item(self) -> Any:
        """A state from between two epochs may say "all done", or "none done" of the next."""
        again, self._may_be_spent = self._may_be_spent, False
        try:
            return next(self.iterator)
        except StopIteration:
            if not again:
                self.ended = True
                raise
        self.iterator = iter(self.sampler)
        return self.next_item()


@dataclass
class _Items:
    tap: _Tap

    def __iter__(self) -> "_Items":
        return self

    def __next__(self) -> Any:
        return self.tap.next_item()


class Reader:
    """Stands for `iter(index_sampler)`. With a state, it disturbs the generators until it has caught up."""

    def __init__(self, loader: Any, state: State | None) -> None:
        source, place = loader._index_sampler, state.place if state else None
        self._generators, self._samplers = generators_of(loader), samplers_in(source)
        self._saved = place.opening if place else Opening()
        self._count, self._started = place.anchor if place else 0, False
        states = load_sampler(source, state.sampler) if state and place else {}
        self._tap = None
        if not is_torchs(sampler := sampler_of(source)):
            self._tap = _Tap(sampler, states, bool(state and state.sampler and not self._count))
            source = _around(source, self._tap)
        self._restore_epoch()
        if self._saved.at_iter:
            restore(self._saved.at_iter, self._generators)
        self.notes = Notes(Opening(capture(self._generators), self._saved.at_first, self._saved.epoch))
        if state and place and state.sampler:
            self.notes.states[self._count] = state.sampler, None
        elif is_stateful(sampler):
            self.notes.states[0] = own_states(sampler=sampler)
        self._indices: Iterator[Any] = iter(source)
        self._has_state = self.has_caught_up = False

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        indices = next(self._indices) if self._started else self._first()
        self._count += 1
        if self._has_state and (tap := self._tap) and not tap.ended:
            self.notes.states[self._count] = own_states(sampler=tap.sampler, iterator=tap.iterator)
        return indices

    def _first(self) -> Any:
        self._started, opening = True, self.notes.opening
        now = capture(self._generators)
        if self._saved.at_first:
            restore(self._saved.at_first, self._generators)
        opening.at_first = self._saved.at_first or now
        opening.epoch = next((int(sampler.epoch) for sampler in self._distributed()), None)
        try:
            indices = next(self._indices)
        finally:
            if self._saved.at_first and self.has_caught_up:  # There was nothing to read again.
                restore(now, self._generators)
        self._has_state = self._tap is not None and self._tap.has_state
        return indices

    def _restore_epoch(self) -> None:
        """Lightning resumes a loader before it calls `set_epoch`."""
        if self._saved.epoch is not None:
            for sampler in self._distributed():
                sampler.epoch = self._saved.epoch

    def _distributed(self) -> list[Any]:
        return [s for s in self._samplers if isinstance(s, DistributedSampler) and "epoch" in vars(s)]


def _around(index_sampler: Any, tap: _Tap) -> Any:
    if type(index_sampler) is not BatchSampler:
        return tap
    twin = copy.copy(index_sampler)
    twin.sampler = tap
    return twin

"""Reading a sampler just when torch would, while recording what it takes to read the same epoch again."""

import copy
import itertools
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, Sampler

from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.epoch.lookahead import is_torchs
from potluck.loader.epoch.shared_order import sampler_of
from potluck.loader.state.generators import capture, restore
from potluck.loader.state.loaded_states import NOTHING, LoadedState
from potluck.loader.state.own_states import Snapshot, Snapshots, is_stateful, snapshot
from potluck.loader.state.saved import LoaderState, SamplerStart

_WRAPPED = ("sampler", "batch_sampler", "_sampler")  # These need not be of the class `Sampler`.


@dataclass
class SamplerLog:
    """What it takes to read an epoch again. It outlives the iterator, so it holds no object of the user's."""

    opening: SamplerStart
    is_users: bool  # Whether the sampler is not one of torch's, and so may not repeat its indices.
    # A sampler's own state, by the number of tasks that it had given.
    states: dict[int, Snapshot] = field(default_factory=dict)


def samplers_in(index_sampler: Any) -> list[Any]:
    """Return a sampler and all the samplers that it wraps, outermost first."""
    if is_torchs(inner := sampler_of(index_sampler)):  # Those wrap no other.
        return [inner] if inner is index_sampler else [index_sampler, inner]
    found: dict[int, Any] = {}
    waiting = [index_sampler]
    while waiting:
        if (sampler := waiting.pop()) is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            waiting += reversed(_wrapped_by(sampler))
    return list(found.values())


def _wrapped_by(sampler: Any) -> list[Any]:
    attributes = getattr(sampler, "__dict__", {})
    wrapped = [attributes.get(name) for name in _WRAPPED]
    # Lightning's wrapper makes a dataset of the sampler.
    wrapped.append(getattr(attributes.get("dataset"), "__dict__", {}).get("_sampler"))
    for value in attributes.values():
        items = value if type(value) in (list, tuple) else [value]
        wrapped += itertools.takewhile(lambda item: isinstance(item, Sampler), items)
    return wrapped


def stateful_samplers(index_sampler: Any) -> dict[str, Any]:
    """Return the samplers whose own states are saved, by name. A state covers the samplers inside it."""
    if is_torchs(outer := sampler_of(index_sampler)):
        return {}
    if is_stateful(outer):
        return {"sampler": outer}
    owners, covered = {}, set[int]()
    for number, sampler in enumerate(samplers_in(outer)):
        if is_stateful(sampler) and id(sampler) not in covered:
            owners[f"wrapped {number}"] = sampler
            covered.update(map(id, samplers_in(sampler)))
    return owners


def generators_of(config: LoaderConfig) -> list[torch.Generator]:
    """Return the loader's and its samplers' own generators, each once."""
    samplers = samplers_in(config.index_sampler)
    found = [config.generator, *(getattr(one, "__dict__", {}).get("generator") for one in samplers)]
    return list({id(one): one for one in found if isinstance(one, torch.Generator)}.values())


class SamplerRestorer:
    """Gives a loader's samplers their saved states, and keeps the outermost one's to check later epochs."""

    def __init__(self) -> None:
        self.loaded: LoadedState | None = None

    def load(self, index_sampler: Any, state: LoaderState) -> dict[str, Any]:
        """Load the samplers' own states. Return all that were saved, including that of the iterator."""
        states: dict[str, Any] = pickle.loads(state.sampler) if state.sampler else {}
        for name, sampler in stateful_samplers(index_sampler).items() if states else ():
            if name == "sampler" and name in states:
                is_mid_epoch = bool(state.place and state.place.anchor)
                self.loaded = LoadedState(sampler, states[name], is_mid_epoch, self.loaded)
            elif name in states:
                sampler.load_state_dict(states[name])
        return states


class _SamplerProxy:
    """Replaces a sampler inside torch's `BatchSampler`, which would hide its iterator and its end."""

    def __init__(
        self, sampler: Any, states: dict[str, Any], may_be_spent: bool, loaded: LoadedState | None
    ) -> None:
        self._loaded = loaded
        self.sampler, self._states, self._may_be_spent = sampler, states, may_be_spent
        self.iterator: Any = None
        self.ended = False

    def __iter__(self) -> Iterator[Any]:
        self.iterator = iter(self.sampler)
        if "iterator" in self._states and is_stateful(self.iterator):
            self.iterator.load_state_dict(self._states["iterator"])
        is_watched = self.has_state or self._may_be_spent
        return itertools.chain.from_iterable(self._parts()) if is_watched else self.iterator

    @property
    def has_state(self) -> bool:
        return is_stateful(self.sampler) or is_stateful(self.iterator)

    def _parts(self) -> Iterator[Iterable[Any]]:
        """Yield the first item, and then the iterator itself, so that later indices cost no Python call."""
        if (first := self._first_item()) is not NOTHING:
            yield [first]
            yield self.iterator
        self.ended = True

    def _first_item(self) -> Any:
        """Return the first item, starting again if a loaded state left the sampler at its last pass's end."""
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            item = next(self.iterator, NOTHING)
        except IndexError:  # Lightning's wrapper indexes the samples that it has got.
            if not may_be_spent:
                raise
            item = NOTHING
        is_stuck = False
        if self._loaded:
            self._loaded.begin_pass()
            is_stuck = self._loaded.rewind_if_stuck(item is NOTHING)
        if is_stuck or (item is NOTHING and may_be_spent):
            self.iterator = iter(self.sampler)
            return self._first_item()
        return item


class SamplerReader(Iterator[Any]):
    """`iter(index_sampler)`, with a log. With a state, it disturbs the generators until it has caught up."""

    def __init__(self, config: LoaderConfig, state: LoaderState | None, restorer: SamplerRestorer) -> None:
        source, place = config.index_sampler, state.place if state else None
        self._generators = generators_of(config)
        self._with_epochs = list(filter(_has_epoch, samplers_in(source)))
        self._saved = place.opening if place else SamplerStart()
        self._count, self._started = place.anchor if place else 0, False
        if self._saved.epoch is not None and self._epoch() not in (None, self._saved.epoch):
            self._with_epochs[0].set_epoch(self._saved.epoch)  # A framework may not have set it again.
        states = restorer.load(source, state) if state and place else {}
        self._proxy = None
        if not is_torchs(sampler := sampler_of(source)):
            may_be_spent = bool(state and state.sampler and not self._count)
            self._proxy = _SamplerProxy(sampler, states, may_be_spent, restorer.loaded)
            source = _with_proxy(source, self._proxy)
        if self._saved.at_iter:
            restore(self._saved.at_iter, self._generators)
        opening = SamplerStart(capture(self._generators), self._saved.at_first, self._saved.epoch)
        self.log = SamplerLog(opening, is_users=self._proxy is not None)
        self._snapshots, self._epoch_before = Snapshots(), self._epoch()
        if state and place and state.sampler:
            self.log.states[self._count] = Snapshot(state.sampler)
        elif owners := stateful_samplers(config.index_sampler):
            self.log.states[0] = snapshot(owners)
        self._indices: Iterator[Any] = iter(source)
        self._epoch_after = self._epoch()
        self._has_state = self.has_caught_up = False

    def __next__(self) -> Any:
        indices = next(self._indices) if self._started else self._first()
        self._count += 1
        # A wrapper may have read any number of indices, so a sampler inside it is saved only at the start.
        if self._has_state and (proxy := self._proxy) and not proxy.ended:
            own = self._snapshots.take({"sampler": proxy.sampler, "iterator": proxy.iterator})
            self.log.states.update({self._count: own} if own else {})
        return indices

    def _first(self) -> Any:
        self._started, opening = True, self.log.opening
        now = capture(self._generators)
        if self._saved.at_first:
            restore(self._saved.at_first, self._generators)
        opening.at_first = self._saved.at_first or now
        # A sampler may count its epochs in `__iter__`, and a script may call `set_epoch` after that.
        opening.epoch = self._epoch_before if (epoch := self._epoch()) == self._epoch_after else epoch
        try:
            indices = next(self._indices)
        finally:
            if self._saved.at_first and self.has_caught_up:  # There was nothing to read again.
                restore(now, self._generators)
        self._has_state = self._proxy is not None and self._proxy.has_state
        return indices

    def _epoch(self) -> int | None:
        return int(self._with_epochs[0].epoch) if self._with_epochs else None


def _has_epoch(sampler: Any) -> bool:
    epoch = getattr(sampler, "__dict__", {}).get("epoch")
    return isinstance(epoch, int | np.integer) and callable(getattr(sampler, "set_epoch", None))


def _with_proxy(index_sampler: Any, proxy: _SamplerProxy) -> Any:
    if type(index_sampler) is not BatchSampler:
        return proxy
    duplicate = copy.copy(index_sampler)
    duplicate.sampler = proxy
    return duplicate

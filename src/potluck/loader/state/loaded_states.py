"""Giving a stream or a sampler its own state back, for one pass only.

Hugging Face's streams keep a loaded state for every later `iter()`, and so do some that are modelled on them.
"""

import pickle
from typing import Any

from torch.utils.data import IterableDataset

from potluck.loader.state.own_states import SMALL, is_stateful, snapshot

NOTHING = object()  # In place of the first item of an empty pass.


class LoadedState:
    """A state that a stream or a sampler has been given, watched to see that later passes start afresh."""

    def __init__(self, owner: Any, state: Any, is_mid_epoch: bool, earlier: "LoadedState | None") -> None:
        self._owner, self._is_mid_epoch = owner, is_mid_epoch
        is_again = earlier is not None and earlier._owner is owner
        self._fresh: bytes | None = earlier._fresh if earlier and is_again else self._state()
        self._loaded = pickle.dumps({"owner": state}) if self._fresh else None
        self._first: tuple[bytes | None, bool] | None = None  # After the first pass's first item.
        self.passes = 0
        owner.load_state_dict(state)
        for stream in _hugging_face_streams(owner) if is_mid_epoch else ():
            # It ignores another epoch's state, and a framework may not have set the epoch again.
            if "epoch" in (start := getattr(stream, "_starting_state_dict", None) or {}):
                stream.set_epoch(start["epoch"])
        if not is_mid_epoch:
            self.unload()

    def begin_pass(self) -> None:
        self.passes += 1
        if self.passes > 1:
            self.unload()

    def unload(self) -> None:
        """Make Hugging Face's streams start from their beginning at the next `iter()`."""
        for stream in _hugging_face_streams(self._owner):
            stream.load_state_dict(None)

    def rewind_if_stuck(self, is_empty: bool) -> bool:
        """After a pass's first item, rewind if the pass began at the loaded state, and return whether so."""
        self.unload()
        if not self._fresh or (self.passes > 1 and self._first is None):
            return False
        now = self._state(), is_empty
        if self.passes == 1:
            # Every pass may begin alike if the state is from an epoch's start, or if items don't change it.
            self._first = now if is_empty or (self._is_mid_epoch and now[0] != self._loaded) else None
            return False
        first, self._first = self._first, None
        if now != first or not now[0]:
            return False
        self._owner.load_state_dict(pickle.loads(self._fresh)["owner"])
        self.unload()
        return True

    def _state(self) -> bytes | None:
        return snapshot({"owner": self._owner}, SMALL).content


def has_usable_state(dataset: Any) -> bool:
    """Whether a dataset has a state, other than that of a Hugging Face stream that would lose samples."""
    return is_stateful(dataset) and not (is_hugging_face(dataset) and has_shuffle_buffer(dataset))


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether a stream has a Hugging Face shuffle buffer, whose samples its state leaves out."""
    return any("BufferShuffled" in type(part).__name__ for part in _parts(dataset))


def is_hugging_face(thing: object) -> bool:
    return any(cls.__module__ == "datasets.iterable_dataset" for cls in type(thing).__mro__)


def _hugging_face_streams(dataset: Any) -> list[Any]:
    return [part for part in _parts(dataset) if is_hugging_face(part) and hasattr(part, "set_epoch")]


def _parts(dataset: Any) -> list[Any]:
    """Return a stream, the streams that it wraps, and the stages of those that are Hugging Face's."""
    found = {id(dataset): dataset}
    waiting = [dataset]
    while waiting:
        for value in getattr(waiting.pop(), "__dict__", {}).values():
            items = value if type(value) in (dict, list, tuple) else [value]
            for item in items.values() if type(items) is dict else items:
                if not (isinstance(item, IterableDataset) or is_hugging_face(item)):
                    break  # It may be a list of a million names.
                if id(item) not in found:
                    found[id(item)] = item
                    waiting.append(item)
    return list(found.values())

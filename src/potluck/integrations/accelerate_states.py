"""The `state_dict()` of a loader that accelerate has prepared.

accelerate would take a state when it wraps a loader and for every batch, although nobody has asked for one.
It also numbers the epochs for `set_epoch`, so that number is saved too.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from potluck.loader import DataLoader, resume
from potluck.loader.state.saved import is_state, to_dict

_KEY = "accelerate"  # In the state: the next epoch's number, and whether the last one's loop had not ended.


def patch(module: ModuleType) -> None:
    """Patch `accelerate.data_loader`. A missing name raises, with nothing patched."""
    adapter = module.DataLoaderAdapter
    patches = [
        (adapter, "__init__", resume.withheld(lambda _: True)(adapter.__init__)),
        (adapter, "_update_state_dict", _for_ours(adapter._update_state_dict, _note_batch)),
        (adapter, "state_dict", _for_ours(adapter.state_dict, _state_dict)),
        (adapter, "load_state_dict", _for_ours(adapter.load_state_dict, _load_state_dict)),
    ]
    for cls in (module.DataLoaderShard, module.DataLoaderDispatcher):
        iterate = functools.partial(_iterate, original=cls.__iter__)
        patches.append((cls, "__iter__", _for_ours(cls.__iter__, iterate)))
    for cls, name, patched in patches:
        setattr(cls, name, patched)


def _for_ours(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        is_ours = isinstance(vars(self).get("base_dataloader"), DataLoader)
        return (replacement if is_ours else original)(self, *arguments, **named)

    return call


def _iterate(self: Any, original: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    if (epoch := vars(self).pop("_potluck_spent", None)) is not None:
        self.iteration = epoch  # The script may have set that of the epoch which has just ended.
        return
    vars(self)["_potluck_position"] = "within"
    yield from original(self)
    vars(self)["_potluck_position"] = "between"


def _note_batch(self: Any) -> None:
    if getattr(self, "end_of_dataloader", False):
        vars(self)["_potluck_position"] = "last"


def _state_dict(self: Any) -> dict[str, Any]:
    loader, position = self.base_dataloader, vars(self).get("_potluck_position")
    if loader._lacks("resuming"):
        return {}
    if position == "within":
        raise RuntimeError(
            "accelerate reads a batch ahead, so a state from within an epoch would lose that batch. "
            "Take the state between epochs, or resume with accelerate.skip_first_batches()."
        )
    epoch = vars(self).get("_potluck_spent") or getattr(self, "iteration", 0) + (position == "last")
    is_spent = position == "last" or vars(self).get("_potluck_spent") is not None
    return to_dict(resume.take(loader, None)) | {_KEY: (epoch, is_spent)}


def _load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
    self.base_dataloader.load_state_dict(state_dict)
    if is_state(state_dict) and _KEY in state_dict:
        self.iteration, is_spent = state_dict[_KEY]
        vars(self).update(_potluck_spent=self.iteration if is_spent else None, _potluck_position="between")

"""Keeping Potluck, and its options, in a loader that a framework rebuilds.

A framework is patched once the program has imported it. The patches do nothing to a loader that is not
Potluck's.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from potluck.integrations.imports import when_imported

# By module, the functions that take a loader first and return a new one.
_REBUILDERS = {
    "accelerate.data_loader": ("prepare_data_loader", "skip_first_batches"),
    "lightning.fabric.utilities.data": ("_reinstantiate_wrapped_cls",),
    "lightning_fabric.utilities.data": ("_reinstantiate_wrapped_cls",),
}


@functools.cache
def watch() -> None:
    for name in _REBUILDERS:
        when_imported(name, _patch)
    when_imported("accelerate.data_loader", _patch_adapter)


def _patch(module: ModuleType) -> None:
    for name in _REBUILDERS[module.__name__]:
        if (original := vars(module).get(name)) is not None:
            _rebind(name, original, _keeping_potluck(original))


def _rebind(name: str, original: object, patched: object) -> None:
    """Also where it has been imported by name. Lazy modules are not asked, since they would import."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get(name) is original:
                names[name] = patched


def _keeping_potluck(rebuild: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rebuild)
    def patched(*arguments: Any, **options: Any) -> Any:
        rebuilt = rebuild(*arguments, **options)
        if "potluck.loader" in sys.modules:
            _carry_over(arguments[0] if arguments else options.get("dataloader"), rebuilt)
        return rebuilt

    return patched


def _carry_over(original: Any, rebuilt: Any) -> None:
    from torch.utils.data import DataLoader as TorchLoader

    from potluck.integrations import adoption
    from potluck.loader import DataLoader

    old, new = _innermost(original), _innermost(rebuilt)
    if not isinstance(old, DataLoader) or old is new:
        return
    if not isinstance(new, DataLoader) and type(new) is not TorchLoader:
        adoption.leave_alone(type(new), "the framework has put it in the place of Potluck's loader")
        return
    adoption.adopt(new)
    for name in adoption.OPTIONS:
        setattr(adoption.view_of(new), name, getattr(adoption.view_of(old), name))
    if new.dataset is old.dataset:
        vars(new)["_account"] = old._account  # One job, whose totals the user's own loader shows.


def _innermost(loader: Any) -> Any:
    """The loader that does the work, inside accelerate's wrappers if there are any."""
    names = getattr(loader, "__dict__", {})
    is_wrapper = type(loader).__module__.startswith("accelerate.")
    inner = names.get("base_dataloader", names.get("_loader")) if is_wrapper else None
    return loader if inner is None else _innermost(inner)


def _patch_adapter(module: ModuleType) -> None:
    """accelerate would take a state at every batch, which costs time although nobody has asked for it."""
    adapter: Any = vars(module).get("DataLoaderAdapter")
    if not hasattr(adapter, "_update_state_dict"):
        return
    update, state_dict = adapter._update_state_dict, adapter.state_dict

    def note_place(self: Any) -> None:
        if _is_ours(self.base_dataloader):
            self._reads_ahead = not self.end_of_dataloader
        else:
            update(self)

    def state_between_epochs(self: Any) -> Any:
        if not _is_ours(self.base_dataloader):
            return state_dict(self)
        if vars(self).get("_reads_ahead"):
            raise RuntimeError(
                "accelerate reads a batch ahead, so a state from within an epoch would lose that batch. "
                "Take the state between epochs, or resume with accelerate.skip_first_batches()."
            )
        return self.base_dataloader.state_dict()

    adapter._update_state_dict, adapter.state_dict = note_place, state_between_epochs


def _is_ours(loader: object) -> bool:
    ours = getattr(sys.modules.get("potluck.loader"), "DataLoader", None)
    return ours is not None and isinstance(loader, ours)

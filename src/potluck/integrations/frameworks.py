"""Keeping Potluck, and its options, in a loader that a framework rebuilds.

Only the functions that rebuild are patched, once the program has imported them. They do nothing new to a
loader that is not Potluck's.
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

    old, new = _layers(original)[-1], _layers(rebuilt)[-1]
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
    for adapter in _layers(rebuilt)[:-1]:
        # accelerate's takes the state when it is built, but only from a loader that has one then.
        if hasattr(new, "state_dict") and "base_dataloader" in vars(adapter):
            vars(adapter)["dl_state_dict"] = new.state_dict()


def _layers(loader: Any) -> list[Any]:
    """From accelerate's wrappers, if any, down to the loader that does the work."""
    names = getattr(loader, "__dict__", {})
    is_wrapper = type(loader).__module__.startswith("accelerate.")
    inner = names.get("base_dataloader", names.get("_loader")) if is_wrapper else None
    return [loader] if inner is None else [loader, *_layers(inner)]

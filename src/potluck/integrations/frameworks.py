"""Keeping Potluck, and its options, in a loader that a framework rebuilds.

A framework is patched once the program has imported it. The patches do nothing to a loader that is not
Potluck's.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from potluck.integrations.imports import when_imported
from potluck.machine.notices import say_once

# By module, the functions that take a loader first and return a new one.
_REBUILDERS = {
    "accelerate.data_loader": ("prepare_data_loader", "skip_first_batches"),
    "lightning.fabric.utilities.data": ("_reinstantiate_wrapped_cls",),
    "lightning_fabric.utilities.data": ("_reinstantiate_wrapped_cls",),
    "ignite.engine.deterministic": ("update_dataloader",),
}
# By a framework's module, Potluck's module that patches how it saves and loads a loader's state.
_STATES = {
    "accelerate.data_loader": "accelerate_states",
    "lightning.pytorch": "lightning_states",
    "pytorch_lightning": "lightning_states",
}


@functools.cache
def watch() -> None:
    for name in _REBUILDERS:
        when_imported(name, patch_rebuilders)
    for name in _STATES:
        when_imported(name, patch_states)


def patch_rebuilders(module: ModuleType) -> None:
    for name in _REBUILDERS[module.__name__]:
        if (original := vars(module).get(name)) is not None:
            _rebind(name, original, _keeping_potluck(original))
        else:
            _say_unknown(module.__name__, "may drop Potluck's options from a loader", f"it has no {name}")


def patch_states(module: ModuleType) -> None:
    try:
        importlib.import_module(f"potluck.integrations.{_STATES[module.__name__]}").patch(module)
    except Exception as error:
        _say_unknown(module.__name__, "saves and loads a loader's state by its own code", repr(error))


def _say_unknown(module: str, consequence: str, why: str) -> None:
    say_once(
        f"{module} {consequence}",
        f"{module.partition('.')[0]} {consequence}, because Potluck doesn't know this version of it ({why}).",
    )


def _rebind(name: str, original: object, patched: object) -> None:
    """Replace a function in every module that has it by name, without making lazy modules import."""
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
            try:
                _carry_over(arguments[0] if arguments else options.get("dataloader"), rebuilt)
            except Exception as error:
                _say_unknown(rebuild.__module__, "may drop Potluck's options from a loader", repr(error))
        return rebuilt

    return patched


def _carry_over(original: Any, rebuilt: Any) -> None:
    """Make a rebuilt loader Potluck's, with the original's options."""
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
    adoption.mark_adopted(new, adoption.is_adopted(old))
    for name in adoption.OPTIONS:
        setattr(adoption.proxy_of(new), name, getattr(adoption.proxy_of(old), name))
    if new.dataset is old.dataset:
        vars(new)["_runtime"] = old._runtime  # One job, whose totals the user's own loader shows.


def _innermost(loader: Any) -> Any:
    """Return the loader that does the work, inside accelerate's wrappers if there are any."""
    names = getattr(loader, "__dict__", {})
    is_wrapper = type(loader).__module__.startswith("accelerate.")
    inner = names.get("base_dataloader", names.get("_loader")) if is_wrapper else None
    return loader if inner is None else _innermost(inner)

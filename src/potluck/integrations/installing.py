"""`install()`: the patch of torch's constructor, in this process and in those that it starts."""

import functools
import os
from types import ModuleType
from typing import Any

from potluck.integrations import frameworks, totals
from potluck.integrations.imports import when_imported

TUNE = "POTLUCK_RUN_TUNE"

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Make every `torch.utils.data.DataLoader` that is built from now on Potluck's.

    This includes subclasses, names that were imported earlier, and the Python processes that this one starts.
    Loaders that exist already stay torch's. Calling it again does nothing.
    """
    os.environ.update(passed_on())
    _install_here()


def passed_on() -> dict[str, str]:
    """Return the environment variables with which a new Python installs Potluck as it starts."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *(path for path in paths if path != _STARTUP)])}


def start_up() -> None:
    totals.open_if_launched()
    _install_here()


@functools.cache
def _install_here() -> None:
    frameworks.watch()
    when_imported("torch", _patch)


def _patch(torch: ModuleType) -> None:
    """Patch torch's constructor. It imports no more of Potluck, which may be what is importing torch."""
    from torch.utils.data import dataloader

    construct = dataloader.DataLoader.__init__
    tunes = bool(os.environ.get(TUNE))

    @functools.wraps(construct)
    def constructor(self: Any, *arguments: Any, **options: Any) -> None:
        from potluck.integrations import adoption

        if not adoption.construct(self, arguments, options):
            construct(adoption.unwrap(self), *arguments, **options)
            adoption.finish(self, tunes)

    dataloader.DataLoader.__init__ = constructor  # type: ignore[method-assign]
    if base := getattr(dataloader, "_BaseDataLoaderIter", None):
        _note_iterators(base)


def _note_iterators(base: Any) -> None:
    """Patch the base class of torch's iterators, to say which loaders bypass Potluck's."""
    begin = base.__init__

    @functools.wraps(begin)
    def iterator(self: Any, loader: object, *arguments: Any, **options: Any) -> None:
        from potluck.integrations import adoption

        adoption.note_torch_iterator(loader)
        begin(self, loader, *arguments, **options)

    base.__init__ = iterator

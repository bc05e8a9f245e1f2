"""Putting the patches in, each once, as their libraries turn up."""

import functools
import sys
import threading
from collections.abc import Callable

from potluck.machine import forks
from potluck.machine.notices import say_once
from potluck.patches import compose, folders, pillow
from potluck.patches.decoders import DECODERS, PatchedDecoder
from potluck.transforms.rules.table import V1, V2

_FOLDERS = "torchvision.datasets.folder"


def _install_decoder(row: PatchedDecoder) -> bool:
    return row.install(sys.modules[row.module])


class _Patches:
    def __init__(self) -> None:
        self.reset_after_fork()
        self.waiting: dict[str, Callable[[], bool]] = {
            "PIL.ImageFile": pillow.install,
            _FOLDERS: lambda: folders.install(sys.modules[_FOLDERS].DatasetFolder),
            V1: lambda: compose.install(sys.modules[V1].Compose, "__call__"),
            V2: lambda: compose.install(sys.modules[V2].Compose, "forward"),
            **{row.module: functools.partial(_install_decoder, row) for row in DECODERS},
        }

    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        forks.reset_in_children(self)


_patches = _Patches()


def install() -> None:
    """Cheap enough for every fetch. No library is imported for a job that doesn't use it."""
    for name in tuple(_patches.waiting):
        module = sys.modules.get(name)
        if module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False):
            with _patches.lock:
                # A patch declines while someone else's is in its place, which may be only for a while.
                if (patch := _patches.waiting.get(name)) and _apply(name, patch):
                    del _patches.waiting[name]


def _apply(name: str, patch: Callable[[], bool]) -> bool:
    """Return whether the patch is done with: it is in, or this release of the library doesn't take it."""
    try:
        return patch()
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        say_once(name, f"{name} runs its own code, because this release of it has changed ({error!r}).")
        return True

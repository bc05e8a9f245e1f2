"""Seeing what a call does behind its key's back: drawing random numbers, and reaching outside the process.

The second is seen through an audit hook and the patched decoders, so other C libraries' reads don't show.
"""

import functools
import os
import random
import sys
import threading
from types import FrameType
from typing import Any

import numpy as np
import torch

from potluck.cache.files import File
from potluck.memo.paths import Files
from potluck.patches.decoders import DECODERS

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = {
    "open": "it opens a file whose path it was not given",
    **dict.fromkeys(("os.listdir", "os.scandir"), "it lists a folder"),
    **dict.fromkeys(("os.remove", "os.rename", "os.mkdir"), "it writes files"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "it starts a process"),
    **dict.fromkeys(("socket.connect", "sqlite3.connect"), "it opens a connection"),
}
# What these do in the course of a call has no bearing on its result.
_BYSTANDERS: tuple[str, ...] = (
    "importlib._bootstrap",
    "_frozen_importlib",
    "linecache",
    "logging",
    "potluck.client",
)
_BYSTANDERS += (File.__module__,)  # It reopens a file whose decode is put off.


class _Active(threading.local):
    watch: "SideEffectWatch | None" = None


active = _Active()


class SideEffectWatch:
    """Observes one call of a marked function, as a context manager."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.drew_from: str | None = None
        self.strayed: str | None = None
        self.imported_a_decoder = False  # Which then ran unpatched, and may have opened any file.

    def __enter__(self) -> None:
        _install()
        self._states, self._decoders = _generator_states(), _imported_decoders()
        active.watch = self

    def __exit__(self, *_: object) -> None:
        active.watch = None
        after, self.imported_a_decoder = _generator_states(), _imported_decoders() != self._decoders
        self.drew_from = next((name for name in after if after[name] != self._states[name]), None)

    def hear_decoder(self, path: Any) -> None:
        """A decoder is about to open the path in C, where the audit hook doesn't see it."""
        if not self._files.covers(path):
            self.strayed = _EVENTS["open"]

    def hear(self, event: str, details: tuple[Any, ...], frame: FrameType | None) -> None:
        reason = _EVENTS[event]
        if event == "open":
            path, _, flags = details
            if isinstance(path, int):  # Its own opening has been heard.
                return
            if flags & _WRITING:
                reason = "it writes files"
            elif self._files.covers(path):
                return
        if not _is_bystander(frame):
            self.strayed = reason


def _imported_decoders() -> list[bool]:
    return [row.module in sys.modules for row in DECODERS]


def _is_bystander(frame: FrameType | None) -> bool:
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_BYSTANDERS):
            return True
        if module == "potluck.memo.calls":
            break
        frame = frame.f_back
    return False


def _hook(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and (watch := active.watch) is not None:
        watch.hear(event, details, sys._getframe(1))


@functools.cache
def _install() -> None:
    """A hook can't be removed, so only a process that computes a marked function for the pool gets it."""
    sys.addaudithook(_hook)


def _generator_states() -> dict[str, object]:
    return {
        "torch's": torch.default_generator.get_state().numpy().tobytes(),
        "Python's": random.getstate(),
        "NumPy's": _comparable(np.random.get_state(legacy=False)),
    }


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(item) for item in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state

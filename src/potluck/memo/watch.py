"""Detecting the side effects of a call: random draws, and use of files, processes or connections.

The latter are seen through an audit hook and the patched decoders, so other C libraries' reads don't show.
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
from potluck.memo.paths import KeyedFiles
from potluck.patches.decoders import DECODERS

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = {
    "open": "it opens a file whose path it was not given",
    **dict.fromkeys(("os.listdir", "os.scandir"), "it lists a folder"),
    **dict.fromkeys(("os.remove", "os.rename", "os.mkdir"), "it writes files"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "it starts a process"),
    **dict.fromkeys(("socket.connect", "sqlite3.connect"), "it opens a connection"),
}
# What these modules do during a call has no bearing on its result. `File` reopens files for deferred decodes.
# The client lies behind the `Store` protocol and can't be imported here, so a test checks its name.
_PYTHONS_OWN = ("importlib._bootstrap", "_frozen_importlib", "linecache", "logging")
IGNORED_MODULES = (*_PYTHONS_OWN, File.__module__, "potluck.client")


class _Active(threading.local):
    watch: "SideEffectWatch | None" = None


active = _Active()
_add_hook_once = functools.cache(sys.addaudithook)


class SideEffectWatch:
    """A context manager that observes one call of a shared function."""

    def __init__(self, files: KeyedFiles) -> None:
        self._files = files
        self.drew_from: str | None = None
        self.side_effect: str | None = None
        self.imported_a_decoder = False  # Which then ran unpatched, and may have opened any file.

    def __enter__(self) -> None:
        _add_hook_once(_hook)  # It can't be removed, so only a process that computes a shared call gets it.
        self._states, self._decoders = _generator_states(), _imported_decoders()
        self._caller = sys._getframe(1).f_globals
        active.watch = self

    def __exit__(self, *_: object) -> None:
        active.watch = None
        after, self.imported_a_decoder = _generator_states(), _imported_decoders() != self._decoders
        self.drew_from = next((name for name in after if after[name] != self._states[name]), None)

    def on_decoder_open(self, path: Any) -> None:
        """Check a path that a decoder is about to open in C, where the audit hook doesn't see it."""
        if not self._files.covers(path):
            self.side_effect = _EVENTS["open"]

    def on_event(self, event: str, details: tuple[Any, ...], frame: FrameType | None) -> None:
        """Note an audit event as a side effect, unless the key covers it or an ignored module caused it."""
        reason = _EVENTS[event]
        if event == "open":
            path, _, flags = details
            if isinstance(path, int):  # A descriptor, whose opening was an event of its own.
                return
            if flags & _WRITING:
                reason = "it writes files"
            elif self._files.covers(path):
                return
        while frame is not None and frame.f_globals is not self._caller:
            if str(frame.f_globals.get("__name__")).startswith(IGNORED_MODULES):
                return
            frame = frame.f_back
        self.side_effect = reason


def _imported_decoders() -> list[bool]:
    return [decoder.module in sys.modules for decoder in DECODERS]


def _hook(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and (watch := active.watch) is not None:
        watch.on_event(event, details, sys._getframe(1))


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

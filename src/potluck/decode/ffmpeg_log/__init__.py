"""Noticing a damaged video. FFmpeg conceals damage with earlier frames, and says so only in its log."""

import ctypes
import functools
import importlib
from collections.abc import Callable


@functools.cache
def counter(library: str) -> Callable[[], int] | None:
    """Return a function that tells how often the FFmpeg that this library uses has complained, or None.

    The log callback that counts passes every message on to the one that FFmpeg would have called.
    """
    try:
        native = importlib.import_module(f"{__name__}._native")
        set_callback = ctypes.CDLL(library).av_log_set_callback
    except (AttributeError, ImportError, OSError):
        return None
    return native.count if native.attach(ctypes.cast(set_callback, ctypes.c_void_p).value) else None

"""Pixels that have been decoded, or found in the pool, and not yet copied into a Pillow image.

A `Deferred` sits where the image keeps its pixels. Pillow reaches those only through the `im` property, whose
patch swaps the real thing in. Most images go to a kernel and are dropped, so the copy is never made.
"""

import os
import threading
import weakref
from typing import Any

from PIL import Image

from potluck.steps.store import Held

# The dataset may hand an image to a thread of its own, and any thread may fork.
_lock = threading.RLock()
_pinned: set["Decoded"] = set()  # Those of every thread whose pixels lie in the pool.


class Deferred:
    """Has the attributes that Pillow reads from its pixel storage without going through `im`."""

    readonly = 0

    def __init__(self, source: "Decoded") -> None:
        self.source: Decoded | None = source
        self.mode, self.size = source.mode, source.size
        self._core: Any = None

    def core(self) -> Any:
        with _lock:
            if self.source is not None:
                image = Image.new(self.mode, self.size, None)
                image.frombytes(self.source.data)
                self._core, self.source = image.im, None
            return self._core


class Decoded:
    """One decoded file, and the images that stand for it."""

    def __init__(self, mode: str, size: tuple[int, int], data: memoryview, held: Held | None = None) -> None:
        self.mode, self.size, self.data = mode, size, data
        self._held = held
        self._users: list[tuple[weakref.ref[Deferred], weakref.ref[Image.Image]]] = []

    def give_to(self, image: Image.Image) -> None:
        deferred: Any = Deferred(self)
        with _lock:
            if self._held is not None:
                _pinned.add(self)
            self._users.append((weakref.ref(deferred), weakref.ref(image)))
            image._im = deferred

    def copy_of(self, image: Image.Image) -> Image.Image:
        stand_in: Any = self  # `_new` reads only its mode and size.
        copy = image._new(stand_in)
        self.give_to(copy)
        return copy

    def in_use(self) -> bool:
        return any((deferred := user()) and deferred.source for user, _ in self._users)

    def copy_out(self) -> None:
        """Give each image that is still alive its own pixels."""
        for user, owner in self._users:
            if deferred := user():
                core, image = deferred.core(), owner()
                if image is not None and vars(image).get("_im") is deferred:
                    image._im = core

    def settle(self) -> None:
        """Let go of the pool's pixels. Only the thread that found them knows that no kernel reads them."""
        self.copy_out()
        if self._held is not None:
            _pinned.discard(self)
            self._held.release()


def _before_fork() -> None:
    """A child inherits the images of every thread, and none of their pins."""
    _lock.acquire()
    for decoded in list(_pinned):
        decoded.copy_out()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _pinned.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_after_fork_in_child
    )

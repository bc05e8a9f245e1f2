"""Pixels that have been decoded, or found in the pool, and not yet copied into a Pillow image.

A `Deferred` sits where the image keeps its pixels. Pillow reaches those only through the `im` property, whose
patch swaps the real thing in. Most images go to a kernel and are dropped, so the copy is never made.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from potluck.context.fetch import LayerState, current
from potluck.context.store import Held
from potluck.context.torch_internals import untraced
from potluck.decode.record import DecodeRecord
from potluck.transforms.views.view import LazyPixels

_MOST_DEFERRED = 8  # Each may hold a pin, and every pin on the machine makes all the others slower.

# The dataset may hand an image to a thread of its own, and any thread may fork.
_lock = threading.RLock()
_pinned: set["Decoded"] = set()  # Those of every thread whose pixels lie in the pool, or in a file.


class Overwritten(OSError):
    """The file of a postponed decode no longer has the bytes that were loaded."""


class Deferred:
    """The placeholder for an image's storage, with the attributes that Pillow reads without using `im`."""

    readonly = 0

    def __init__(self, source: "Decoded") -> None:
        self.source: Decoded | None = source
        self.mode, self.size = source.mode, source.size
        self._core: Any = None

    @untraced
    def core(self) -> Any:
        with _lock:
            if self.source is not None:
                self._core, self.source = self.source.make_core(), None
            return self._core


@dataclass(eq=False, repr=False)
class Decoded:
    """One image's packed pixels, or a function that gives them, and the Pillow images that share them."""

    mode: str
    size: tuple[int, int]
    _data: memoryview | Callable[[], memoryview]
    _held: Held | None = None
    record: DecodeRecord | None = None  # None unless the pixels are a file's, and have a key.
    part: LazyPixels | None = None  # Decodes only what a kernel needs, if that is possible.
    _loaded: Image.Image | None = None
    _users: list[tuple[weakref.ref[Deferred], weakref.ref[Image.Image]]] = field(default_factory=list)

    @staticmethod
    def of_loaded(image: Image.Image, record: DecodeRecord) -> "Decoded":
        """Defer pixels that Pillow already has. They are packed only on demand, and given back uncopied."""
        loaded = image._new(image.im)
        decoded = Decoded(image.mode, image.size, lambda: memoryview(loaded.tobytes()), record=record)
        decoded._loaded = loaded
        decoded.give_to(image)
        return decoded

    @property
    def data(self) -> memoryview:
        if not isinstance(self._data, memoryview):
            with _lock:
                self._data = self._data if isinstance(self._data, memoryview) else self._data()
        return self._data

    def publish_if_withheld(self) -> None:
        if self.record is not None:
            self.record.needed(lambda: self.data)

    def make_core(self) -> Any:
        self.publish_if_withheld()
        # Pillow's own pixels can go to one image only, and only while nothing else may need them unchanged.
        if self._loaded is not None and (self.count_users() == 1 or isinstance(self._data, memoryview)):
            loaded, self._loaded = self._loaded, None
            return loaded.im
        image = Image.new(self.mode, self.size, None)
        image.frombytes(self.data)
        self.publish_if_withheld()  # A decode that was postponed is only now withheld.
        return image.im

    def give_to(self, image: Image.Image) -> None:
        deferred: Any = Deferred(self)
        with _lock:
            if self._held is not None or not isinstance(self._data, memoryview):
                _pinned.add(self)
            self._users.append((weakref.ref(deferred), weakref.ref(image)))
            image._im = deferred

    def copy_of(self, image: Image.Image) -> Image.Image:
        stand_in: Any = self  # `_new` reads only its mode and size.
        copy = image._new(stand_in)
        self.give_to(copy)
        return copy

    def count_users(self) -> int:
        return sum([bool((deferred := user()) and deferred.source) for user, _ in self._users])

    def copy_out(self) -> None:
        """Give each image that is still alive its own pixels. One whose file is lost raises when used."""
        with contextlib.suppress(Overwritten):
            for user, owner in self._users:
                if deferred := user():
                    core, image = deferred.core(), owner()
                    if image is not None and vars(image).get("_im") is deferred:
                        image._im = core

    def release(self) -> None:
        """Copy the pixels out and unpin them. Only the fetch's thread knows that no kernel reads them."""
        try:
            self.copy_out()
        finally:
            if self.record is not None:
                self.record.unclaim()
        _pinned.discard(self)
        if self._held is not None:
            self._held.release()


class DeferredDecodes(LayerState):
    """The deferred pixels that one fetch has made and not yet released."""

    def __init__(self) -> None:
        self._decoded: list[Decoded] = []
        self.add = self._decoded.append

    def release_unused(self) -> None:
        """Release the pixels that earlier samples have finished with. Call this before another decode."""
        for decoded in list(self._decoded):
            if len(self._decoded) >= _MOST_DEFERRED or not decoded.count_users():
                decoded.release()
                self._decoded.remove(decoded)
            elif decoded.record is not None:
                decoded.record.unclaim()  # Or two workers that each mix two images could wait for each other.

    def close(self) -> None:
        while self._decoded:
            self._decoded.pop().release()

    def source_of(self, image: Any) -> Decoded | None:
        """Return the image's deferred pixels, unless they are another fetch's, which may go at any time."""
        deferred = getattr(image, "_im", None) if isinstance(image, Image.Image) else None
        if type(deferred) is not Deferred or (source := deferred.source) not in self._decoded:
            return None
        unchanged = (deferred.mode, deferred.size, None) == (image.mode, image.size, image.palette)
        return source if unchanged else None


def _before_fork() -> None:
    """Copy out the pixels of every thread's images, since a child inherits those and none of their pins."""
    fetch = current.fetch
    try:
        while fetch is not None:  # Or a child that goes on with the fetch would release its parent's pins.
            fetch.layers[DeferredDecodes].close()
            fetch = fetch.outer
    finally:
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

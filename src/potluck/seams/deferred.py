"""Pixels that have been decoded, or found in the pool, and not yet copied into a Pillow image.

A `Deferred` sits where the image keeps its pixels. Pillow reaches those only through the `im` property, whose
patch swaps the real thing in. Most images go to a kernel and are dropped, so the copy is never made.
"""

import threading
import weakref
from typing import Any

from PIL import Image

from potluck.steps.store import Held


class Deferred:
    """Has the attributes that Pillow reads from its pixel storage without going through `im`."""

    readonly = 0

    def __init__(self, source: "Decoded") -> None:
        self.source: Decoded | None = source
        self.mode, self.size = source.mode, source.size
        self._core: Any = None
        self._lock = threading.Lock()  # The dataset may have handed the image to a thread of its own.

    def core(self) -> Any:
        with self._lock:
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
        self._users.append((weakref.ref(deferred), weakref.ref(image)))
        image._im = deferred

    def copy_of(self, image: Image.Image) -> Image.Image:
        stand_in: Any = self  # `_new` reads only its mode and size.
        copy = image._new(stand_in)
        self.give_to(copy)
        return copy

    def in_use(self) -> bool:
        return any((deferred := user()) and deferred.source for user, _ in self._users)

    def settle(self) -> None:
        """Give each image that is still alive its own pixels, and let go of the pool's."""
        for user, owner in self._users:
            if deferred := user():
                core, image = deferred.core(), owner()
                if image is not None and vars(image).get("_im") is deferred:
                    image._im = core
        if self._held is not None:
            self._held.release()

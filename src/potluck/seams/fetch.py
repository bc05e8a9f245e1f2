"""The state that switches the patches on: one fetch, in one thread."""

import os
import threading

from PIL import Image

from potluck.seams.deferred import Decoded, Deferred
from potluck.steps.chain import Examined
from potluck.steps.levels import Outlet
from potluck.steps.store import Store
from potluck.steps.tally import Tally

# Each one may hold a pin, and every pin on the machine makes all the others slower.
_MOST_DEFERRED = 8


class _Current(threading.local):
    fetch: "Fetch | None" = None


current = _Current()


class Fetch:
    def __init__(self, store: Store | None, tally: Tally) -> None:
        self.store = store
        self.tally = tally
        self.outlet: Outlet | None = None
        self.sealed_chains: dict[int, list[Examined]] = {}  # Only these may use `outlet`.
        self._decoded: list[Decoded] = []
        self._outer: Fetch | None = None

    def __enter__(self) -> None:
        self._outer, current.fetch = current.fetch, self

    def __exit__(self, *_: object) -> None:
        current.fetch = self._outer
        self.settle()

    def note_marked(
        self, name: str, identity: bytes, cost_s: float | None, size: int, reason: str | None
    ) -> None:
        """One call of a function marked with `potluck.shared`."""

    def keep(self, decoded: Decoded) -> None:
        self._decoded.append(decoded)

    def tidy(self) -> None:
        """Before another decode, let go of what earlier samples have finished with."""
        for decoded in list(self._decoded):
            if len(self._decoded) >= _MOST_DEFERRED or not decoded.in_use():
                decoded.settle()
                self._decoded.remove(decoded)

    def settle(self) -> None:
        while self._decoded:
            self._decoded.pop().settle()

    def source_of(self, image: Image.Image) -> Decoded | None:
        """The image's deferred pixels. Only this fetch's own, since another's may be released at any time."""
        deferred = getattr(image, "_im", None)
        if type(deferred) is not Deferred or (source := deferred.source) not in self._decoded:
            return None
        unchanged = (deferred.mode, deferred.size, None) == (image.mode, image.size, image.palette)
        return source if unchanged else None


def _settle_before_fork() -> None:
    """A child that goes on with the fetch must not release pins that are its parent's."""
    fetch = current.fetch
    while fetch is not None:
        fetch.settle()
        fetch = fetch._outer


def _end_fetch_in_child() -> None:
    current.fetch = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_settle_before_fork, after_in_child=_end_fetch_in_child)

"""The state that switches the patches on: one fetch, in one thread."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from potluck.cache.store import Store
from potluck.context.counters import Counters
from potluck.context.profiler import ChainProfiler
from potluck.context.torch_internals import eval_frame
from potluck.decode.deferred import Decoded, Deferred
from potluck.decode.file_names import name_of
from potluck.pipeline.prefix import CacheablePrefix
from potluck.pipeline.step_keys import Tokens
from potluck.transforms.engine.chain import Examined
from potluck.transforms.engine.prepared import Chains, Prepared
from potluck.transforms.views.lookup_table import BatchSlot

# Each one may hold a pin, and every pin on the machine makes all the others slower.
_MOST_DEFERRED = 8


class _Current(threading.local):
    fetch: "Fetch | None" = None


current = _Current()


def active_fetch() -> "Fetch | None":
    """Return the fetch that a patch should serve: this thread's, unless `torch.compile` runs the caller.

    Compiled code gets the libraries' own functions, so Dynamo traces what it would trace without Potluck.
    """
    if torch.compiler.is_dynamo_compiling() or (fetch := current.fetch) is None:
        return None
    return None if eval_frame.get_eval_frame_callback() is not None else fetch


class Fetch:
    def __init__(
        self, store: Store | None, counters: Counters, profiler: ChainProfiler | None = None
    ) -> None:
        self.store = store
        self.counters = counters
        self.profiler = profiler or ChainProfiler()
        self.skips_headers = False  # Whether a file that the pool knows need not be parsed.
        self.shortcuts: dict[int, Callable[[Any], Any]] = {}  # For such files, by the `id` of their folder.
        self.repeats: dict[int, Callable[[Any], Any] | None] = {}  # For small images, by their chain's `id`.
        self.reseeds = False  # Whether the generator is seeded afresh after each sample.
        self.draws_only_from_torch = False
        self.shares_draws = False  # Whether the results of random steps may be shared.
        self.sample: int | None = None  # The number of the sample in hand, if its file is to be reported.
        # While a marked function is computed for the pool: is told each path that a C library is to open.
        self.on_open: Callable[[Any], None] | None = None
        self.last_file: str | None = None  # The last that a decoder was asked for. The loader resets it.
        self.routes: dict[
            int, tuple[CacheablePrefix, list[Examined]]
        ] = {}  # Of the sealed chains, with their tails.
        self.slot: BatchSlot | None = None
        self.sealed_chains: dict[int, Prepared] = {}  # Only these may use `outlet`.
        self.chains = Chains(0)  # The others.
        self._decoded: list[Decoded] = []
        self._outer: Fetch | None = None

    def __enter__(self) -> None:
        self._outer, current.fetch = current.fetch, self

    def __exit__(self, *_: object) -> None:
        try:
            self.shortcuts.clear()  # They refer back to this, which would keep the batch until a collection.
            self.repeats.clear()
            self.settle()
        finally:
            current.fetch = self._outer

    @functools.cached_property
    def tokens(self) -> Tokens:
        return Tokens()

    def report_open(self, file: Any) -> None:
        """Say that a decoder is about to open this path, or read this file object."""
        self.last_file = name_of(file)
        if self.on_open is not None and isinstance(file, str | bytes | os.PathLike):
            self.on_open(file)

    def sight(self, key: bytes) -> None:
        """Report the key of the sample's first decode, by which the server matches samples between jobs."""
        if self.sample is not None:
            self.counters.sightings.append((self.sample, key[:8]))
            self.sample = None

    def send_survey(self, wait: bool) -> None:
        if self.store is not None and self.profiler.is_conclusive():
            chains = [tuple(note.step for note in chain) for chain in self.profiler.notes(None)]
            self.store.survey(chains, wait)

    def keep(self, decoded: Decoded) -> None:
        self._decoded.append(decoded)

    def tidy(self) -> None:
        """Before another decode, let go of what earlier samples have finished with."""
        for decoded in list(self._decoded):
            if len(self._decoded) >= _MOST_DEFERRED or not decoded.in_use():
                decoded.settle()
                self._decoded.remove(decoded)
            elif decoded.entry is not None:
                decoded.entry.unclaim()  # Or two workers that each mix two images could wait for each other.

    def settle(self) -> None:
        while self._decoded:
            self._decoded.pop().settle()

    def source_of(self, image: Any) -> Decoded | None:
        """The image's deferred pixels. Only this fetch's own, since another's may be released at any time."""
        deferred = getattr(image, "_im", None) if isinstance(image, Image.Image) else None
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

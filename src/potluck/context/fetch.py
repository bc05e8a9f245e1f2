"""The fetch in progress: the making of one batch in one thread, during which the patches are active."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, TypeVar

import torch

from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.file_names import name_of
from potluck.context.profiler import ChainProfiler
from potluck.context.store import Store
from potluck.context.torch_internals import eval_frame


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


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Switch the patches off in this thread, as a check against a library's own code needs."""
    fetch, current.fetch = current.fetch, None
    try:
        yield
    finally:
        current.fetch = fetch


class LayerState:
    """The base of the object in which a higher package keeps its own state for one fetch."""

    def close(self) -> None:
        """Release whatever must not outlast the fetch."""


State = TypeVar("State", bound=LayerState)


class _Layers(dict[Any, LayerState]):
    """Maps each subclass of `LayerState` to its instance, which is made on first use."""

    if TYPE_CHECKING:

        def __getitem__(self, cls: type[State]) -> State: ...

    def __missing__(self, cls: type[LayerState]) -> LayerState:
        return self.setdefault(cls, cls())


@dataclass(eq=False, slots=True)
class Fetch:
    """The options and counters of one fetch. As a context manager, it activates the patches."""

    store: Final[Store | None]
    counters: Final[Counters]
    profiler: Final[ChainProfiler]
    history: Final[DecodeHistory]
    layers: Final[_Layers] = field(default_factory=_Layers)

    outer: "Fetch | None" = None  # The fetch that this one interrupts, if a dataset runs a loader.
    sample: int | None = None  # The current sample's number, if its digest is to be reported.
    last_file: str | None = None  # The last file that a decoder was given. The fetcher resets it.
    in_step: bool = False  # Whether a `Compose` is running one of its steps.
    on_open: Callable[[Any], None] | None = None  # Tells a running shared function what C libraries open.
    run_handler: Callable[..., Any] | None = None  # Lets it count what each patched function reads.

    def __enter__(self) -> None:
        self.outer, current.fetch = current.fetch, self

    def __exit__(self, *_: object) -> None:
        try:
            for state in tuple(self.layers.values()):
                state.close()
        finally:
            self.layers.clear()  # They refer back to the fetch, and a cycle would keep the batch alive.
            current.fetch = self.outer

    def report_open(self, file: Any) -> None:
        """Record that a decoder is about to open this path, or read this file object."""
        self.last_file = name_of(file)
        if self.on_open is not None and isinstance(file, str | bytes | os.PathLike):
            self.on_open(file)

    def report_decode(self, key: bytes) -> None:
        """Record the key of the sample's first decode, by which the server matches samples between jobs."""
        if self.sample is not None:
            self.counters.sample_digests.append((self.sample, key[:8]))
            self.sample = None

    def send_profile(self, wait: bool) -> None:
        """Send the chain profile to the server, which replies with a plan."""
        if self.store is not None:
            chains = [tuple(note.step for note in chain) for chain in self.profiler.notes(None)]
            self.store.send_chains(chains, wait)

    def send_new_places(self) -> None:
        """Get a plan at once if the chains have grown, so that the next sample follows it."""
        if self.profiler.has_new_places():
            self.send_profile(wait=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(current, "fetch", None))

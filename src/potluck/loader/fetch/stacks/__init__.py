"""Sampling the stack of a thread that makes batches, some thirty times a second, on the CPU and off it.

A thread in C reads the stacks. A Python thread would have to wait for the interpreter's lock, and so would
see only the calls that release it. `naming.py` says whose time a stack stands for.
"""

import os
import weakref
from types import CodeType

from potluck.context.counters import Site

try:
    from potluck.loader.fetch.stacks import _native, naming
except ImportError:  # It was installed without a compiler, or for a Python whose frames are not known.
    _is_built = False
else:
    _is_built = True

_samplers: "set[weakref.ref[StackSampler]]" = set()  # Unlike a `WeakSet`, it is copied in one step.


class StackSampler:
    """Samples the thread that calls `resume` until it calls `pause`, below the frame that runs `root`."""

    def __init__(self, root: CodeType) -> None:
        self._native = native = _native.Sampler(root) if _is_built else None
        self.resume, self.pause = (native.resume, native.pause) if native else (_nothing, _nothing)
        _samplers.add(weakref.ref(self, _samplers.discard))

    def sites(self) -> dict[Site, float]:
        """Return how many stacks have been seen at each site since the last call."""
        seen, stacks = self._native.take() if self._native else (0, [])
        counts: dict[Site, float] = {}
        for stack in stacks:
            site = naming.site_of(stack)
            counts[site] = counts.get(site, 0.0) + seen / len(stacks)
        return counts


def _nothing() -> None:
    pass


def _end_threads() -> None:
    """End the sampling threads until the next batch, since Python warns of a fork beside other threads."""
    for reference in tuple(_samplers):
        if (sampler := reference()) and sampler._native:
            sampler._native.end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_threads)

"""Adding up what this process's loaders do, without keeping any of them alive."""

import functools
import multiprocessing
import os
import time
import weakref
from typing import Any

import msgspec

from potluck.integrations import totals
from potluck.loader import DataLoader, dataloader
from potluck.loader.stats import LoaderMetrics
from potluck.protocol.profile import Profile
from potluck.tuning.trials import isolation

_MOST_PROFILES = 16  # A script may build a loader for every epoch. Those that ran longest are kept.


class _Totals:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._sums = dict.fromkeys(("samples", "waited_s", "decoded", "reused", "fused"), 0.0)
        self._profiles: dict[int, Profile] = {}  # By the order in which their loaders were first read.
        self._followed = 0
        self._open: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._disabled = True
        totals.add_source(self._entries)

    def follow(self, loader: DataLoader[Any]) -> None:
        runtime = loader._runtime
        self._disabled &= loader._disabled
        if runtime not in self._open:
            self._count(runtime.metrics, -1)  # A forked rank inherits its parent's totals.
            self._followed += 1
            last = weakref.finalize(runtime, self._close, runtime.metrics, self._followed)
            self._open[runtime], last.atexit = last, False

    def _count(self, metrics: LoaderMetrics, sign: int) -> None:
        for name in self._sums:
            self._sums[name] += sign * getattr(metrics if hasattr(metrics, name) else metrics.counters, name)

    def _close(self, metrics: LoaderMetrics, number: int) -> None:
        self._count(metrics, 1)
        if profile := metrics.profile():
            self._profiles[number] = profile
        if len(profiles := self._profiles) > _MOST_PROFILES:
            del profiles[min(profiles, key=lambda other: profiles[other].stretch.seconds)]

    def _entries(self) -> list[totals.Entry]:
        for last in list(self._open.values()):
            if call := last.detach():  # Calling it does nothing once the interpreter is exiting.
                call[1](*call[2])
        entry: totals.Entry = {name: n if name == "waited_s" else int(n) for name, n in self._sums.items()}
        entry.update(pid=os.getpid(), seconds=time.monotonic() - self._began, disabled=self._disabled)
        entry["profiles"] = [msgspec.to_builtins(self._profiles[number]) for number in sorted(self._profiles)]
        return [entry]


@functools.cache
def _totals(pid: int) -> _Totals:
    return _Totals()


def _follow(loader: DataLoader[Any]) -> None:
    if multiprocessing.current_process().name != isolation.PROCESS_NAME:  # A trial's process is no rank.
        _totals(os.getpid()).follow(loader)


def start() -> None:
    dataloader.iterator_hooks.add(_follow)

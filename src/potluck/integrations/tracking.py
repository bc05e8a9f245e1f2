"""Adding up what this process's loaders do, without keeping any of them alive."""

import functools
import os
import time
import weakref
from collections import Counter
from typing import Any

from torch.utils.data import IterableDataset

from potluck.integrations import ledger
from potluck.loader import DataLoader, options


class _Totals:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._sums: Counter[str] = Counter()
        self._waits: dict[str, float] = {}  # By how the loader's workers were chosen.
        self._left_alone: Counter[str] = Counter()
        self._open: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._disabled = True
        ledger.add_source(self._entries)

    def follow(self, loader: Any) -> None:
        account = loader._account
        self._disabled &= loader._disabled
        if account not in self._open:
            self._count(vars(account), _kind(loader), -1)  # A forked rank inherits its parent's totals.
            self._open[account] = last = weakref.finalize(account, self._count, vars(account), _kind(loader))
            last.atexit = False

    def _count(self, account: dict[str, Any], kind: str, sign: int = 1) -> None:
        tally = account["tally"]
        counts = {name: getattr(tally, name) for name in ("decoded", "reused", "fused")}
        for name, count in {**counts, "samples": account["samples"]}.items():
            self._sums[name] += sign * count
        for reason, count in tally.left_alone.items():
            self._left_alone[reason] += sign * count
        self._waits[kind] = self._waits.get(kind, 0.0) + sign * account["waited_s"]

    def _entries(self) -> list[ledger.Entry]:
        for last in list(self._open.values()):
            if call := last.detach():  # Calling it does nothing once the interpreter is exiting.
                call[1](*call[2])
        return [
            {
                **self._sums,
                "pid": os.getpid(),
                "seconds": time.monotonic() - self._began,
                "waits": self._waits,
                "left_alone": +self._left_alone,
                "disabled": self._disabled,
            }
        ]


def _kind(loader: Any) -> str:
    if not loader.num_workers:
        return "none"
    if isinstance(loader.dataset, IterableDataset):
        return "stream"
    return "auto" if options.is_tuned(loader) else "fixed"


@functools.cache
def _totals(pid: int) -> _Totals:
    return _Totals()


@functools.cache
def start() -> None:
    get_iterator = DataLoader._get_iterator

    @functools.wraps(get_iterator)
    def followed(self: Any) -> Any:
        _totals(os.getpid()).follow(self)
        return get_iterator(self)

    DataLoader._get_iterator = followed  # type: ignore[method-assign]

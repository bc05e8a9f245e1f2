"""The peak of the machine's memory in use, above what it was at the start."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Summing over processes would miss batches in transit, and count shared pages twice.
_COUNTED = ("AnonPages", "Shmem", "PageTables")
_EVERY_S = 0.02


@dataclass
class Peak:
    bytes: int = 0


def in_use() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in _COUNTED)


@contextlib.contextmanager
def watch_peak() -> Iterator[Peak]:
    peak, done, before = Peak(), threading.Event(), in_use()

    def watch() -> None:
        while not done.wait(_EVERY_S):
            peak.bytes = max(peak.bytes, in_use() - before)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()

"""A trial's processes, and what they use."""

import contextlib
import time
from pathlib import Path

import psutil

_CPU_CLOCK = 2  # With a process's number, makes the clock that `clock_getcpuclockid` would return.


def descendants(pid: int) -> list[int]:
    """Return the processes that a process's main thread started, such as workers, and their descendants."""
    try:
        children = [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split()]
    except OSError:  # It has gone, or this kernel doesn't keep the list. psutil reads all of /proc.
        return all_descendants(pid)
    return [member for child in children for member in (child, *descendants(child))]


def all_descendants(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def cpu_seconds(pid: int) -> dict[int, float]:
    """Return the CPU time of the process and of each descendant. /proc's hundredths are too coarse."""
    times = {}
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            times[member] = time.clock_gettime(~member << 3 | _CPU_CLOCK)
    return times


def bytes_read(pid: int) -> int:
    """Return the bytes that the process and its descendants have read, by `read` or through a mapping."""
    total = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(psutil.Error, AttributeError, OSError):
            counters = psutil.Process(member).io_counters()
            total += max(counters.read_chars, counters.read_bytes)
    return total

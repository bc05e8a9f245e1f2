"""A trial's processes, and what they use."""

import contextlib
import os
import time
from pathlib import Path

import psutil

_CPU_CLOCK = 2  # With a process's number, makes the clock that `clock_getcpuclockid` would return.


def descendants(pid: int) -> list[int]:
    """Those that its main thread started, as it starts a loader's workers, and theirs."""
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
    """For the process and each descendant. The times in /proc count in hundredths, which is too coarse."""
    times = {}
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            times[member] = time.clock_gettime(~member << 3 | _CPU_CLOCK)
    return times


def resident_memory(pid: int) -> int:
    """Without files and shared memory. Far cheaper to read than private memory, but blind to copied pages."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def bytes_read(pid: int) -> int:
    """By the process and its descendants, through `read` or through a mapping."""
    total = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(psutil.Error, AttributeError, OSError):
            counters = psutil.Process(member).io_counters()
            total += max(counters.read_chars, counters.read_bytes)
    return total

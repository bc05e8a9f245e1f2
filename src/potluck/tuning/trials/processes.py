"""A trial's processes, and what they use."""

import contextlib
import platform
import time
from pathlib import Path

import psutil

_CPU_CLOCK = 2  # With a process's number, makes the clock that `clock_getcpuclockid` would return.
# The numbers of system calls. torch's workers have a thread that accepts connections.
_FUTEX, _ACCEPT = ("98", "242") if platform.machine() == "aarch64" else ("202", "288")
_PRIVATE = 128  # The flag of a futex that no other process can wake.
_OURS = b"potluck-"  # Begins the names of threads that never release a lock of the user's.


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


def deadlocked(pid: int) -> set[tuple[int, int]]:
    """Return those of the process and its descendants whose threads all wait for locks, with no timeout.

    Each comes with the number of times that it has slept, so that two readings show whether it woke between.
    """
    found = set()
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError, psutil.Error):
            if all(map(_cannot_wake, Path(f"/proc/{member}/task").iterdir())):
                found.add((member, psutil.Process(member).num_ctx_switches().voluntary))
    return found


def _cannot_wake(thread: Path) -> bool:
    call, *arguments = (thread / "syscall").read_text().split()
    if call == _FUTEX and int(arguments[1], 16) & _PRIVATE and not int(arguments[3], 16):
        return True
    is_helper = thread.name != thread.parents[1].name
    return is_helper and (call == _ACCEPT or (thread / "comm").read_bytes().startswith(_OURS))


def bytes_read(pid: int) -> int:
    """Return the bytes that the process and its descendants have read, by `read` or through a mapping."""
    total = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(psutil.Error, AttributeError, OSError):
            counters = psutil.Process(member).io_counters()
            total += max(counters.read_chars, counters.read_bytes)
    return total

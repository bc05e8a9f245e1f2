"""How much memory this process could take, within its cgroups, and how much a process has taken."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil

from potluck.machine.cgroups import MACHINE, MEMBERSHIP, ROOT, Room, cgroups, memory_room


def available_memory() -> int:
    return min(room.free for room in rooms())


def memory_limit() -> int:
    """Return all the memory, used or not: the machine's, or the least that a cgroup allows."""
    return min(room.limit for room in rooms())


def rooms() -> list[Room]:
    """Return the machine's memory, and every smaller limit that applies to this process."""
    machine = psutil.virtual_memory()
    return [Room(MACHINE, machine.total, machine.available), *cgroup_rooms(below=machine.total)]


def cgroup_rooms(membership: Path = MEMBERSHIP, root: Path = ROOT, below: int = 1 << 64) -> Iterator[Room]:
    return filter(None, (memory_room(group, below) for group in cgroups("memory", membership, root)))


def private_memory(pid: int) -> int:
    """Return the bytes that the process's exit would free, apart from shared memory. 0 if it has gone.

    This counts the pages that a forked process has copied, which its resident size doesn't show. The kernel
    walks the page tables for it, which takes some milliseconds for each gigabyte mapped.
    """
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(size) << 10 for name, size, *_ in map(str.split, lines)}
        # The first includes shared memory that no other process has touched, the second inherited pages.
        return min(sizes["Private_Dirty:"], sizes.get("Pss_Anon:", sizes["Anonymous:"]))
    except (OSError, ValueError, KeyError):
        try:
            return int(psutil.Process(pid).memory_full_info().uss)
        except psutil.Error:
            return 0


def anonymous_memory(pid: int | str = "self") -> int:
    """Return a process's resident memory that no file backs, inherited or not. Quick. 0 if unknown."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            _, resident, shared = map(int, file.read(256).split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * mmap.PAGESIZE

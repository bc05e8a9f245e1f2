"""Reading how much memory is free: the machine's, and that of each cgroup that a worker writes from.

Workers pass their cgroups' folders as descriptors. So the server can read them from another container, and
while the job is stopped or busy with other things.
"""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

from potluck.machine.cgroups import MACHINE, Cgroup, Room, cgroups, memory_room
from potluck.machine.forks import Descriptor

_MEMINFO = Path("/proc/meminfo")


class FreeMemory:
    """The cgroups that workers have sent, from which the free memory is read."""

    def __init__(self) -> None:
        self._groups: dict[str, tuple[Cgroup, Descriptor]] = {}

    def adopt(self, folders: Iterable[Descriptor]) -> frozenset[str]:
        """Keep these cgroups' folders, and return their names."""
        names = set()
        for folder in folders:
            path = Path(f"/proc/self/fd/{folder.fd}")
            group = Cgroup(path, 1 if Cgroup(path, 2).number("memory.current") is None else 2)
            names.add(group.name)
            self._groups.setdefault(group.name, (group, folder))
        return frozenset(names)

    def read(self, wanted: Collection[str]) -> list[Room]:
        """Return the room on the machine and in the wanted cgroups, and forget the other cgroups."""
        self._groups = {name: group for name, group in self._groups.items() if name in wanted}
        rooms = [*(memory_room(group) for group, _ in self._groups.values()), _machine()]
        return [room for room in rooms if room]


def own_rooms() -> list[Room]:
    """Return the limits that the server itself is under, which are those of the job that started it."""
    return [room for room in (*map(memory_room, cgroups("memory")), _machine()) if room]


def _machine() -> Room | None:
    """Read the machine's memory without psutil, whose import would slow the start of the server."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        sizes = {name: size for name, size, *_ in map(str.split, _MEMINFO.read_text().splitlines())}
        return Room(MACHINE, int(sizes["MemTotal:"]) << 10, int(sizes["MemAvailable:"]) << 10)
    return None

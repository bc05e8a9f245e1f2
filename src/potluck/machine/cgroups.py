"""Finding the cgroups whose limits apply to this process, under v1, v2 or both at once."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")
MACHINE = "machine"

# The file with a cgroup's use of memory, and the statistics that count its reclaimable page cache.
_MEMORY_FILES = {
    1: ("memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
    2: ("memory.current", ("inactive_file", "active_file")),
}
_NO_LIMIT = 1 << 60  # Version 1 says so with a huge number.


class Room(NamedTuple):
    """One limit on memory, and the bytes that are free under it."""

    name: str  # `MACHINE`, or a cgroup's.
    limit: int
    free: int


class Cgroup(NamedTuple):
    """A cgroup's folder, under version 1 or 2 of the interface."""

    folder: Path
    version: int

    @property
    def name(self) -> str:
        """An identifier that is the same in every process, whatever part of the hierarchy it sees."""
        try:
            status = self.folder.stat()
        except OSError:
            return ""
        return f"{status.st_dev}:{status.st_ino}"

    def number(self, file: str, column: int = 0) -> int | None:
        """Read a number from one of its files. None if the file is missing or says "max"."""
        try:
            return int((self.folder / file).read_text().split()[column])
        except (OSError, ValueError, IndexError):
            return None


def cgroups(controller: str, membership: Path = MEMBERSHIP, root: Path = ROOT) -> Iterator[Cgroup]:
    """Yield this process's own cgroup, and then each cgroup above it."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers and controller not in controllers.split(","):
            continue
        base = root
        if controllers:  # Mounted under the names of all its controllers, usually with a link for each.
            base = root / (controller if (root / controller).exists() else controllers)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield Cgroup(base / level, 1 if controllers else 2)


def memory_room(group: Cgroup, below: int = _NO_LIMIT) -> Room | None:
    """Return the cgroup's limit and the free memory under it. None unless it has a limit below `below`."""
    use_file, cache_names = _MEMORY_FILES[group.version]
    limit = _memory_limit(group)
    if limit >= min(below, _NO_LIMIT) or (used := group.number(use_file)) is None:
        return None
    statistics = _statistics(group)
    return Room(group.name, limit, max(0, limit - used + sum(statistics.get(n, 0) for n in cache_names)))


def memory_limiters() -> list[Path]:
    """Return the folders of the cgroups that limit this process's memory."""
    return [group.folder for group in cgroups("memory") if _memory_limit(group) < _NO_LIMIT]


def _memory_limit(group: Cgroup) -> int:
    if group.version == 2:  # Above `memory.high` and without swap, a job all but stops.
        limits = [group.number("memory.max"), group.number("memory.high")]
    else:
        limits = [group.number("memory.limit_in_bytes")]
        # A container doesn't see the cgroups above its own. The real root has none, and is slow to read.
        if not os.path.exists(group.folder / "release_agent"):
            limits.append(_statistics(group).get("hierarchical_memory_limit"))
    return min((limit for limit in limits if limit is not None), default=_NO_LIMIT)


def _statistics(group: Cgroup) -> dict[str, int]:
    try:
        lines = (group.folder / "memory.stat").read_text().splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}
    except (OSError, ValueError):  # Some sandboxes give a limit but no statistics.
        return {}

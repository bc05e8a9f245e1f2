"""How much memory this process could take: the machine's, within its cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# The files with a cgroup's limit and its use, and the statistic that counts its reclaimable page cache.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headrooms()])


def cgroup_headrooms(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The bytes left under each memory limit that applies to this process."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers and "memory" not in controllers.split(","):
            continue
        base, files = (root / "memory", _V1) if controllers else (root, _V2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if (room := _headroom(base / level, *files)) is not None:
                yield room


def _headroom(folder: Path, limit_file: str, use_file: str, cache_names: tuple[str, ...]) -> int | None:
    try:
        limit = int((folder / limit_file).read_text())
        used = int((folder / use_file).read_text())
    except (OSError, ValueError):  # No such level in this container, or a limit of "max".
        return None
    return max(0, limit - used + _page_cache(folder, cache_names))


def _page_cache(folder: Path, names: tuple[str, ...]) -> int:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(statistics.get(name, 0)) for name in names)
    except (OSError, ValueError):  # Some sandboxes give a limit but no statistics.
        return 0

"""How much memory this process could take: the machine's, within its cgroups."""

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
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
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
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # No such level in this container, or a limit of "max".
        return None
    return max(0, limit - used + sum(int(statistics.get(name, 0)) for name in cache_names))

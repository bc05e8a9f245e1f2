"""Finding the cgroups whose limits apply to this process, under v1, v2 or both at once."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


class Cgroup(NamedTuple):
    folder: Path
    version: int

    @property
    def name(self) -> str:
        """The same in every process of the machine, whatever part of the hierarchy its container sees."""
        try:
            status = self.folder.stat()
        except OSError:
            return ""
        return f"{status.st_dev}:{status.st_ino}"

    def number(self, file: str, column: int = 0) -> int | None:
        """None if this container has no such level, or if the file says "max"."""
        try:
            return int((self.folder / file).read_text().split()[column])
        except (OSError, ValueError, IndexError):
            return None


def cgroups(controller: str, membership: Path = MEMBERSHIP, root: Path = ROOT) -> Iterator[Cgroup]:
    """This process's own, and then each one above it."""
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

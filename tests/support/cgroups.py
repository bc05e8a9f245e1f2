"""Real memory cgroups, made beneath the test's own."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from potluck.machine.cgroups import cgroups
from tests.support.processes import wait_until

MIB = 1 << 20

_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}


class Limit:
    def __init__(self, folder, version):
        self.folder, self.version = folder, version

    def enter(self):
        (self.folder / "cgroup.procs").write_text("0")

    def members(self):
        return [int(pid) for pid in (self.folder / "cgroup.procs").read_text().split()]

    def kills(self):
        return self._table("memory.oom_control" if self.version == 1 else "memory.events")["oom_kill"]

    def shared(self):
        return self._table("memory.stat")["shmem"]

    def private(self):
        return self._table("memory.stat")["rss" if self.version == 1 else "anon"]

    def _table(self, file):
        return {name: int(n) for name, n in map(str.split, (self.folder / file).read_text().splitlines())}

    def _remove(self):
        for pid in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


@contextlib.contextmanager
def memory_limit(size):
    """A new cgroup, which is removed afterwards with whatever runs in it. Skips if none can be made."""
    own = next((g for g in cgroups("memory") if (g.folder / _LIMIT_FILES[g.version]).exists()), None)
    if own is None or os.getpid() not in Limit(*own).members():
        pytest.skip("this process is in no memory cgroup that it can see")
    limit = Limit(Path(own.folder, f"potluck-test-{os.urandom(4).hex()}"), own.version)
    with contextlib.ExitStack() as stack:
        try:
            limit.folder.mkdir()
            stack.callback(wait_until, limit._remove, "the cgroup has been removed")
            (limit.folder / _LIMIT_FILES[own.version]).write_text(str(size))
        except OSError as error:
            pytest.skip(f"no memory cgroup can be made here: {error}")
        yield limit

"""How many CPUs this process may use, and how a thread has spent its time."""

import itertools
import os
from pathlib import Path

from potluck.machine.cgroups import MEMBERSHIP, ROOT, Cgroup, cgroups


def usable_cpus() -> float:
    """Return the CPUs within the affinity mask and every cgroup's quota. A quota need not be whole."""
    return float(min([len(allowed_cpus()), *cpu_quotas().values()]))


def allowed_cpus() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quotas(membership: Path = MEMBERSHIP, root: Path = ROOT) -> dict[str, float]:
    """Return the quotas in CPUs, by the name of each cgroup that sets one."""
    return {group.name: quota for group in cgroups("cpu", membership, root) if (quota := _quota(group))}


def queued_s() -> float | None:
    """Return how long this thread has been ready to run with no CPU free, or None if that isn't counted."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            _, queued_ns, slices = map(int, file.read(128).split())
    except (OSError, ValueError):
        return None
    return queued_ns / 1e9 if slices else None


def idle_s() -> float:
    """Return how long the allowed CPUs have been idle in all, or 0 if the kernel doesn't say."""
    names = {b"cpu%d" % number for number in allowed_cpus()}
    try:
        with open("/proc/stat", "rb") as file:
            rows = [line.split() for line in itertools.takewhile(lambda line: line.startswith(b"cpu"), file)]
        return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, IndexError):
        return 0.0


def _quota(group: Cgroup) -> float | None:
    if group.version == 1:
        quota, period = group.number("cpu.cfs_quota_us"), group.number("cpu.cfs_period_us")
    else:
        quota, period = group.number("cpu.max"), group.number("cpu.max", 1)
    return quota / period if quota and period and quota > 0 and period > 0 else None

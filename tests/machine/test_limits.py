import os

import pytest

from potluck.machine import cpus
from potluck.machine.memory import available_memory, cgroup_rooms, memory_limit, private_memory

MB = 1 << 20


def hierarchy(root, membership, groups):
    (root / "cgroup").write_text(membership)
    for group, files in groups.items():
        (root / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (root / group / name).write_text(f"{content}\n")
    return root / "cgroup", root


def v1(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/", {"": {"cpu.max": "150000 100000"}}, [1.5]),
        ("0::/a/b", {"a/b": {"cpu.max": "max 100000"}, "a": {"cpu.max": "400000 50000"}}, [8]),
        ("3:cpu,cpuacct:/x\n2:cpuset:/y", {"cpu,cpuacct/x": v1(50_000), "cpu,cpuacct": v1(-1)}, [0.5]),
        ("1:cpu:/docker/not-mounted-here", {"cpu": v1(200_000)}, [2]),
        ("0::/", {"": {"cpu.max": "100 0"}}, []),
        ("0::/", {"": {"cpu.max": ""}}, []),
    ],
)
def test_cpu_quotas(tmp_path, membership, groups, expected):
    assert list(cpus.cpu_quotas(*hierarchy(tmp_path, membership, groups)).values()) == expected


@pytest.mark.parametrize(("quotas", "expected"), [({}, 3), ({"a": 1.5, "b": 2}, 1.5), ({"a": 64}, 3)])
def test_usable_cpus_are_within_the_mask_and_the_quotas(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9})
    monkeypatch.setattr(cpus, "cpu_quotas", lambda: quotas)
    assert cpus.usable_cpus() == expected


def test_a_cgroup_has_one_name_however_it_is_reached(tmp_path):
    files = {"memory.max": 1000, "memory.current": 300}
    [outside] = cgroup_rooms(*hierarchy(tmp_path, "0::/a", {"a": files}))
    [inside] = cgroup_rooms(*hierarchy(tmp_path / "a", "0::/", {}))
    assert outside == inside == (inside.name, 1000, 700)


def test_the_limit_includes_what_is_used():
    assert memory_limit() > available_memory()


def test_private_memory_counts_what_is_written():
    before = private_memory(os.getpid())
    block = b"x" * (64 * MB)
    assert private_memory(os.getpid()) - before > len(block) / 2
    assert private_memory(1 << 30) == 0

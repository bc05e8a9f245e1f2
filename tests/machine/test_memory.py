import psutil
import pytest

from potluck.machine.memory import available_memory, cgroup_rooms


def v2(limit, used, statistics=None):
    return {"memory.max": limit, "memory.current": used} | ({"memory.stat": statistics} if statistics else {})


V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 50"}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        (b"0::/", {"": v2(1000, 700, "anon 5\ninactive_file 100\nactive_file 20")}, [420]),
        (b"0::/job/step", {"job/step": v2("max", 1), "job": v2(500, 100, "anon 100")}, [400]),
        (b"0::/a/b", {"a/b": v2(900, 0), "a": v2(500, 600)}, [900, 0]),
        (b"3:cpu,cpuacct:/x\n2:memory:/x", {"memory/x": V1}, [350]),
        (b"2:memory:/docker/not-mounted-here", {"memory": V1}, [350]),
        (b"0::/", {"": v2(1000, 700, "not two columns")}, [300]),
        (b"\nnonsense\n0::/caf\xe9:1", {"": v2(1000, 700)}, [300]),
        (b"0::/", {"": v2("max", 700) | {"memory.high": 900}}, [200]),
        (b"0::/", {"": v2(800, 700) | {"memory.high": 900}}, [100]),
        (b"0::/", {"": v2(800, 700) | {"memory.high": "max"}}, [100]),
        (
            b"2:memory:/task/container",
            {"memory": V1 | {"memory.stat": "hierarchical_memory_limit 900"}},
            [200],
        ),
        (None, {}, []),
    ],
)
def test_room_under_each_cgroup_limit(tmp_path, membership, groups, expected):
    if membership:
        (tmp_path / "cgroup").write_bytes(membership + b"\n")
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    assert [room.free for room in cgroup_rooms(tmp_path / "cgroup", tmp_path)] == expected


def test_available_memory_is_within_the_machines():
    assert 0 < available_memory() <= psutil.virtual_memory().total

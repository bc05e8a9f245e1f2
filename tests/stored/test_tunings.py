import fcntl
import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from potluck.machine.timeouts import timeouts
from potluck.stored import tunings
from potluck.stored.tunings import Machine, Setting, StoredResults, Traits
from tests.support.processes import start_script

SAMPLE = Path(__file__).with_name("tunings-v1.json").read_text()
MACHINE, PHOTOS, BEST = Machine(2.0, 25 * 10**9, ()), Traits(0.004, 0.0, 19_267_840), Setting(2, 2)


@pytest.fixture
def results(tmp_path):
    results = StoredResults(tmp_path)
    results.path.write_text(SAMPLE)
    return results


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_is_read(results, encoding):
    results.path.write_text(SAMPLE, encoding, newline="\r\n")
    assert results.recall(MACHINE, PHOTOS) == BEST
    server = Machine(32, 270 * 10**9, ("NVIDIA A100",) * 2)
    assert results.recall(server, Traits(1e-5, 0, 4000)) == Setting(0, None)


def test_the_first_format_is_written(tmp_path):
    results = StoredResults(tmp_path / "new" / "home")
    results.remember(MACHINE, PHOTOS, BEST)
    sample = json.loads(SAMPLE)
    assert json.loads(results.path.read_text()) == sample | {"entries": sample["entries"][:1]}


@pytest.mark.parametrize(
    ("machine", "traits", "found"),
    [
        ({"memory": 24_900_000_000}, {"cpu_s": 0.006, "wait_s": 0.001, "batch_bytes": 12 * 10**6}, BEST),
        ({"cpus": 2.5}, {}, None),
        ({"memory": 8 * 10**9}, {}, None),
        ({"devices": ("NVIDIA T4",)}, {}, None),
        ({}, {"cpu_s": 0.02}, None),
        ({}, {"cpu_s": 0.002, "wait_s": 0.002}, None),
        ({}, {"batch_bytes": 10**8}, None),
        ({}, {"cpu_s": 0, "batch_bytes": 0}, None),
        ({}, {"cpu_s": math.inf}, None),
    ],
)
def test_only_a_similar_dataset_on_such_a_machine_is_recalled(results, machine, traits, found):
    assert results.recall(replace(MACHINE, **machine), replace(PHOTOS, **traits)) == found


def test_a_new_answer_replaces_the_old_and_the_nearest_is_recalled(results):
    results.remember(MACHINE, replace(PHOTOS, cpu_s=0.0041), Setting(3, 1))
    results.remember(MACHINE, replace(PHOTOS, cpu_s=0.007), Setting(4, 1))
    results.remember(MACHINE, replace(PHOTOS, cpu_s=math.nan), Setting(5, 1))
    assert results.recall(MACHINE, PHOTOS) == Setting(3, 1)
    assert len(json.loads(results.path.read_text())["entries"]) == 3


def test_the_oldest_entries_make_room(results, monkeypatch):
    monkeypatch.setattr(tunings, "MOST_ENTRIES", 3)
    for cpus in (4, 5):
        results.remember(replace(MACHINE, cpus=cpus), PHOTOS, BEST)
    assert [results.recall(replace(MACHINE, cpus=n), PHOTOS) for n in (2, 4, 5)] == [None, BEST, BEST]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x80\0\0",
        b"[]",
        b'{"version": 1, "x": ' + b"[" * 100_000,
        SAMPLE[:200].encode(),
        SAMPLE.replace('"workers": 2', '"workers": -2').encode(),
        SAMPLE.replace('"prefetch_factor": 2', '"prefetch_factor": null').encode(),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_set_aside_with_a_warning(results, content, caplog):
    results.path.write_bytes(content)
    assert results.recall(MACHINE, PHOTOS) is None
    assert "is damaged" in caplog.text
    assert results.path.with_suffix(".damaged").read_bytes() == content
    results.remember(MACHINE, PHOTOS, BEST)
    assert results.recall(MACHINE, PHOTOS) == BEST


@pytest.mark.parametrize("padding", [0, 2 << 20])
def test_a_newer_versions_file_is_left_alone(results, caplog, padding):
    results.path.write_text(content := json.dumps({"version": 2, "entries": {"x": " " * padding}}))
    results.remember(MACHINE, PHOTOS, BEST)
    assert results.recall(MACHINE, PHOTOS) is None
    assert results.path.read_text() == content
    assert "a newer Potluck" in caplog.text


def test_a_folder_that_cannot_be_used_costs_only_a_warning(results, caplog):
    unusable = StoredResults(results.path / "below a file")
    unusable.remember(MACHINE, PHOTOS, BEST)
    assert unusable.recall(MACHINE, PHOTOS) is None
    assert "carrying on without the stored tunings" in caplog.text


def test_a_writer_that_is_stuck_holds_nobody_for_long(results, monkeypatch):
    monkeypatch.setattr(timeouts, "tunings_lock_s", 0.02)
    with results.path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        results.remember(MACHINE, PHOTOS, Setting(9, 9))
        assert results.recall(MACHINE, PHOTOS) == BEST


def test_concurrent_writers_lose_nothing(results):
    source = """
        import sys
        from potluck.stored import tunings as s
        s.timeouts.tunings_lock_s, results = 100, s.StoredResults(s.Path(sys.argv[1]))
        print(flush=True), input()
        for cpus in range(int(sys.argv[2]), int(sys.argv[2]) + 10):
            results.remember(s.Machine(cpus, 1, ()), s.Traits(1, 1, 1), s.Setting(cpus, 1))
    """
    path = os.pathsep.join(sys.path)
    writers = [
        start_script(source, results.path.parent, first, PYTHONPATH=path) for first in (10, 20, 30, 40)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    while any(writer.poll() is None for writer in writers):
        assert results.recall(MACHINE, PHOTOS) == BEST
    assert [writer.communicate() for writer in writers] == [("", "")] * 4
    assert all(results.recall(Machine(n, 1, ()), Traits(1, 1, 1)) == Setting(n, 1) for n in range(10, 50))

"""The C code of the readers. These tests don't import torch, so `.ci/sanitize` runs them too."""

import os
import random
import subprocess
import sys

import psutil

from potluck.ahead import _native as native
from tests.support.processes import wait_until

PLENTY = 1 << 30


def finished(ticket):
    outcome = native.wait(ticket, 30)
    assert outcome is not None
    return outcome


def test_no_more_than_the_budget_is_read(tmp_path):
    for name in "abc":
        (tmp_path / name).write_bytes(bytes(3 << 20))
    before = psutil.Process().io_counters().read_chars
    tickets = [native.submit(bytes(path), 2, 4 << 20) for path in tmp_path.iterdir()]
    assert [finished(ticket)[1] for ticket in tickets] == [3 << 20] * 3
    assert (psutil.Process().io_counters().read_chars - before) >> 20 == 4
    for ticket in tickets:
        native.release(ticket, False, False)


def test_bad_paths_and_tickets_give_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    for path in (b"", b"relative", b"/a\0b", b"/" * 4096):
        assert native.submit(path, 2, PLENTY) == -1
    paths = [tmp_path, tmp_path / "pipe", tmp_path / "empty", tmp_path / "missing", tmp_path / ("a" * 3000)]
    for ticket in [*(native.submit(bytes(path), 2, PLENTY) for path in paths), -1, -(2**63), 2**63 - 1]:
        assert finished(ticket)[:2] == (-1, -1)
        assert not native.is_unchanged(ticket)
        native.release(ticket, False, False)


def test_random_calls_give_the_right_files_and_leave_none_open(tmp_path):
    rng, reads = random.Random(0), []
    paths = [tmp_path / str(number) for number in range(20)]
    for path in paths:
        path.write_bytes(rng.randbytes(rng.choice([1, 5000, (1 << 20) + 1])))
    for _ in range(150):
        for path in rng.choices(paths, k=rng.choice([1, 5, 300])):  # The most overflows the table.
            if (ticket := native.submit(bytes(path), rng.randint(1, 40), rng.choice([1, PLENTY]))) >= 0:
                reads.append((ticket, path))
        while reads:
            ticket, path = reads.pop(rng.randrange(len(reads)))
            if is_used := rng.random() < 0.05:
                fd = finished(ticket)[0]
                assert os.pread(fd, 2 << 20, 0) == path.read_bytes()
                assert native.is_unchanged(ticket)
            native.release(ticket, is_used, is_taken := is_used and rng.random() < 0.5)
            native.release(ticket, False, False)  # It is void by now.
            if is_taken:
                os.close(fd)
    wait_until(
        lambda: not any(str(tmp_path) in it.path for it in psutil.Process().open_files()), "all is closed"
    )


HOOKS = """
import io, os, sys
from potluck.ahead import _native as native
native.install(io.FileIO, lambda path: (lambda *_: os.open(sys.executable, 0)) if path == "nowhere" else None)
assert open("nowhere", "rb").read(4) == b"\\x7fELF"
open(sys.executable).close(), io.FileIO(sys.executable).close(), sys.audit("open"), sys.audit("o", 1, 2, 3)
sys.audit("open", None, None, None), sys.audit("socket.connect", None, "a path"), sys.audit("s")
before = native.writes()
open("/dev/null", "w").close()
assert native.writes() == before + 1
"""


def test_the_hooks_serve_open_and_count_writes():
    subprocess.run([sys.executable, "-c", HOOKS], check=True)  # They can't be removed from a process.

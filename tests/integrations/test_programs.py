"""The checks are in the programs, since `install()` can't be undone and frameworks are slow to import."""

import re
import sys

import pytest

from tests.support.programs import POTLUCK, PROGRAMS, finished

pytestmark = pytest.mark.timeout(600)


def test_install(image_folder):
    finished(sys.executable, PROGRAMS / "installed.py", image_folder)


def test_frameworks(image_folder, tmp_path):
    finished(sys.executable, PROGRAMS / "frameworks.py", image_folder, tmp_path, cwd=tmp_path)


def test_two_ranks_under_torchrun(image_folder, tmp_path):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ranks = ["--nproc-per-node=2", PROGRAMS / "ranks.py", image_folder, tmp_path]
    _, errors = finished(*POTLUCK, "run", "torchrun", *local, *ranks)
    assert len(re.findall(r"potluck: 184 samples; waited .* in each of 2 processes", errors)) == 1, errors


def test_verify(image_folder):
    output, errors = finished(
        *POTLUCK, "verify", "--batches=3", PROGRAMS / "verified.py", image_folder, status=1
    )
    assert "the script's own output" in errors
    _, plain, auto, unseeded, faulty, broken = output.split("Loader ")
    assert "Equal: 3 batches" in plain
    assert re.search(r"reused [1-9]", plain)
    assert re.search(r'Equal: .*"auto" was checked as .*"all" was checked as "exact"', auto, re.DOTALL)
    assert re.search(r"Not reproducible.*batch 0: batch\[0\] .*step 3 .*unseeded", unseeded, re.DOTALL)
    assert re.search(r"Different.*batch 0: batch\['x'\] .*5 of 5 rows.*step 3 .*faulty", faulty, re.DOTALL)
    assert "under torch and Potluck alike, with KeyError" in broken

"""The checks are in the programs, since `install()` can't be undone and frameworks are slow to import."""

import re

import pytest

from tests.support.programs import POTLUCK, PROGRAMS, checker, checks_in, finished, own_home

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def installed(image_folder, tmp_path_factory):
    with checker(tmp_path_factory, "installed.py", image_folder) as check:
        yield check


@pytest.fixture(scope="module")
def frameworks(image_folder, tmp_path_factory):
    with checker(tmp_path_factory, "frameworks.py", image_folder) as check:
        yield check


@pytest.fixture(scope="module")
def verified(image_folder, tmp_path_factory):
    """The standard output and standard error of `potluck verify`."""
    with own_home(tmp_path_factory.mktemp("home")):
        return finished(*POTLUCK, "verify", "--batches=3", PROGRAMS / "verified.py", image_folder, status=1)


@pytest.mark.parametrize("name", checks_in("installed.py"))
def test_install(installed, name):
    installed(name)


@pytest.mark.parametrize("name", checks_in("frameworks.py"))
def test_frameworks(frameworks, name):
    frameworks(name)


def test_two_ranks_under_torchrun(image_folder, tmp_path):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ranks = ["--nproc-per-node=2", PROGRAMS / "ranks.py", image_folder, tmp_path]
    _, errors = finished(*POTLUCK, "run", "torchrun", *local, *ranks)
    assert len(re.findall(r"potluck: 184 samples; waited .* in each of 2 processes", errors)) == 1, errors


VERDICTS = {
    "plain": r"Equal: 3 batches.*reused [1-9]",
    "auto": r'Equal: .*"auto" was checked as .*"all" was checked as "exact"',
    "unseeded": r"Not reproducible.*batch 0: batch\[0\] .*step 3 .*unseeded",
    "faulty": r"Different.*batch 0: batch\['x'\] .*5 of 5 rows.*step 3 .*faulty",
    "broken": "under torch and Potluck alike, with KeyError",
    "reading an open file": "Equal: 3 batches",
    "crashing": r"alike, with a crash: exit code 3",
}


@pytest.mark.parametrize("loader", VERDICTS)
def test_verify(verified, loader):
    said = dict(zip(VERDICTS, verified[0].split("Loader ")[1:], strict=True))
    assert re.search(VERDICTS[loader], said[loader], re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_verify_starts_workers_by_the_scripts_start_method(method):
    output, _ = finished(*POTLUCK, "verify", PROGRAMS / "start_method.py", method)
    assert "Equal: 4 batches" in output


def test_verify_sends_the_scripts_output_to_standard_error(verified):
    assert "the script's own output" in verified[1]

"""`potluck report` and `potluck run --report`. The page itself is tested with the diagnosis."""

import re
import sys

import pytest
import typer

from potluck.cli.commands import app
from potluck.client import control
from potluck.stored.heat_maps import Cell, HeatMap, read_heat_maps, store_heat_map
from tests.support.commands import in_process
from tests.support.pools import start_server
from tests.support.processes import wait_until
from tests.support.profiles import join, made
from tests.support.programs import POTLUCK, finished

SCRIPT = """
import os, sys, time, torch, potluck
from torch.utils.data import DataLoader

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.005)
        return 1 / index

os.chdir("/")
loader = DataLoader(Slow(), 2, on_error="skip", share="none")
list(loader)
loader.dataset.__class__.__getitem__ = lambda self, index: index
potluck.tune(loader, "grid", max_workers=0, trial_seconds=0.05, progress=False)
del loader
sys.exit(3)
"""


def heading(path):
    return re.search("<h1>(.*?)</h1>", path.read_text(encoding="utf-8"))[1]


def test_running_jobs_lead_and_ended_ones_stay(home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    start_server(home)
    first, second = join(home, "a", made(blocked_ms=50)), join(home, "b", made(steps={"[b]\x1b": 9}, pid=2))
    assert in_process("report") == 0
    assert heading(tmp_path / "potluck-report.html") == "Storage is the limit."
    assert re.match(
        r"Storage is the limit.*gain unknown: Raise.*in potluck-report.html",
        capsys.readouterr().out,
        re.DOTALL,
    )
    first[0].close()
    wait_until(lambda: control.profiles(home)[0].ended, "the first has ended")
    assert in_process("report", "a.html") == 0
    assert capsys.readouterr().out.startswith(r"The step [b]\x1b is the limit.")
    assert "Loader 1: Storage is the limit." in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert in_process("report", "a.html", "--job", "1") == 0
    assert heading(tmp_path / "a.html") == "Storage is the limit."
    assert in_process("report", "--job", "3") == 1
    assert "The server knows 1, 2." in capsys.readouterr().err
    second[0].close()
    wait_until(lambda: control.profiles(home)[1].ended, "both have ended")
    assert in_process("report") == 0
    assert capsys.readouterr().out.startswith("Storage is the limit.")  # They ran side by side.


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report"], "There is no job to report on"),
        (["report", "."], "is a folder"),
        (["report", "no/such.html"], "no is not a folder"),
        (["run", "--report", "no/such.html", sys.executable], "no is not a folder"),
        (["run", "--report", "train.py", sys.executable], "train.py looks like a script"),
    ],
)
def test_a_mistake_is_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("the program was started"))
    assert in_process(*arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())


def test_a_run_with_no_server_that_fails_still_writes_its_report(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    _, errors = finished(*POTLUCK, "run", "--report", "r.html", "train.py", cwd=tmp_path, status=3)
    assert "potluck: 12 samples; waited" in errors  # The tuner's trials are not counted.
    assert errors.endswith(f"potluck: the report is in {tmp_path / 'r.html'}.\n")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Slow of 12", "ZeroDivisionError", "Slowest samples", "heat map"))


def test_each_rank_with_a_launcher_of_its_own_has_a_file_of_its_own(tmp_path):
    finished(
        *POTLUCK, "run", "--report", tmp_path / "r.html", sys.executable, "-c", "", RANK="1", WORLD_SIZE="2"
    )
    assert heading(tmp_path / "r-rank1.html") == "No loader was measured."


def test_heat_maps_are_few_and_a_damaged_file_is_passed_over(tmp_path):
    (tmp_path / "heat-maps.json").write_bytes(b"[{\xff")
    for length in [*range(20), 10]:
        store_heat_map(tmp_path, HeatMap(("Folder", length, 8), 0, [Cell(1, 2, 3.0, True)]))
    assert [one.key[1] for one in read_heat_maps(tmp_path)] == [*range(4, 10), *range(11, 20), 10]
    assert [path.name for path in tmp_path.iterdir()] == ["heat-maps.json"]


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_has_help_with_an_example(name, capsys):
    assert in_process(name, "--help") == 0
    assert f"Example: potluck {name}" in capsys.readouterr().out

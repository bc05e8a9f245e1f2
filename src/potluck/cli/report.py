"""`potluck report`: the page, for the jobs that the server knows."""

import os
from pathlib import Path

from rich.console import Console

from potluck.client import control
from potluck.client.home import Home
from potluck.machine.notices import printable
from potluck.protocol.messages import Profiled
from potluck.report.page import write_report
from potluck.report.verdict import judge, most_relevant

_NO_JOB = (
    "There is no job to report on. The server knows those that have had a batch, until two minutes (or "
    "POTLUCK_KEEP) after the last one ends. For a whole run, use `potluck run --report FILE train.py`."
)


def checked_target(path: Path) -> Path:
    """Return a report's absolute path if it can be written. A run may take days, and change its folder."""
    path = path.expanduser().absolute()
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file for the report, such as {path / 'report.html'}.")
    if not path.parent.is_dir():
        raise ValueError(f"The report can't be written, because {path.parent} is not a folder.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"The report can't be written to {path}: permission denied.")
    if path.suffix == ".py":  # As in `potluck run --report train.py config.py`.
        raise ValueError(f"{path.name} looks like a script. Name a file for the report, such as report.html.")
    return path


def run_report(path: Path, job: int | None, home: Home, console: Console) -> None:
    target, known = checked_target(path), control.profiles(home)
    if not known:
        raise ValueError(_NO_JOB)
    if not (chosen := [one for one in known if job in (None, one.number)]):
        numbers = ", ".join(str(one.number) for one in known)
        raise ValueError(f"There is no job {job} to report on. The server knows {numbers}.")
    first = most_relevant([one.profile for one in _current(chosen)])
    write_report(target, {one.number: one.profile for one in chosen}, first, home.folder)
    verdict = judge(first)
    lines = [f"{verdict.headline} {verdict.evidence}"]
    lines += [f"  {remedy.expected_gain}: {remedy.action}" for remedy in verdict.remedies]
    for line in [*lines, f"The report is in {path}."]:
        console.print(printable(line))


def _current(known: list[Profiled]) -> list[Profiled]:
    """Return the loaders of the running processes or, if none runs, of those that ran beside the last."""
    pids = {one.profile.pid for one in known if not one.ended}
    if not pids:
        last = min(known, key=lambda one: one.age_s)
        began_s = last.age_s + max((moment.at for moment in last.profile.moments), default=0.0)
        pids = {one.profile.pid for one in known if one.age_s <= began_s}
    return [one for one in known if one.profile.pid in pids]

"""`potluck report`: the page, for the jobs that the server knows."""

import os
from pathlib import Path

from rich.console import Console

from potluck.client import control
from potluck.client.home import Home
from potluck.machine.notices import printable
from potluck.protocol.messages import Profiled
from potluck.report.page import write_report
from potluck.report.verdict import judge, leading

_NO_JOB = (
    "There is no job to report on. The server knows those that have had a batch, until two minutes after the "
    "last one ends. For a whole run, use `potluck run --report FILE train.py`."
)


def checked_target(path: Path) -> Path:
    """Before a run, which may take days and change its working directory."""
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
    if not (chosen := [told for told in known if job in (None, told.number)]):
        numbers = ", ".join(str(told.number) for told in known)
        raise ValueError(f"There is no job {job} to report on. The server knows {numbers}.")
    first = leading([told.profile for told in _current(chosen)])
    write_report(target, {told.number: told.profile for told in chosen}, first, home.folder)
    verdict = judge(first)
    lines = [f"{verdict.headline} {verdict.evidence}"]
    lines += [f"  {remedy.promise}: {remedy.action}" for remedy in verdict.remedies]
    for line in [*lines, f"The report is in {path}."]:
        console.print(printable(line))


def _current(known: list[Profiled]) -> list[Profiled]:
    """The loaders of the processes that are running or, if none is, of those that ran beside the last."""
    pids = {told.profile.pid for told in known if not told.ended}
    if not pids:
        last = min(known, key=lambda told: told.age_s)
        began_s = last.age_s + max((moment.at for moment in last.profile.moments), default=0.0)
        pids = {told.profile.pid for told in known if told.age_s <= began_s}
    return [told for told in known if told.profile.pid in pids]

"""`potluck run`: this process becomes the program, so its signals, streams and exit status are its own."""

import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from potluck.cli.report import checked_target
from potluck.integrations import installing, totals
from potluck.machine.environment import CLUSTER, checked_address

_ISOLATING_FLAGS = ("-E", "-I", "-S")  # With these, Python would not run the start-up module.


def launch(
    target: str,
    arguments: Sequence[str],
    is_module: bool,
    share: str | None,
    tune: bool,
    report: Path | None,
    cluster: str | None,
) -> NoReturn:
    """Replace this process with the program, in an environment that makes each Python install Potluck."""
    command = [*(_python("-m", target) if is_module else _command(target)), *arguments]
    environment = {**os.environ, **installing.passed_on(), totals.LAUNCHED: str(os.getpid())}
    if share:
        environment["POTLUCK_SHARE"] = share
    if tune:
        environment[installing.TUNE] = "1"
    if cluster is not None:
        environment[CLUSTER] = checked_address("--cluster", cluster)
    if report:
        environment[totals.REPORT] = str(checked_target(report))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, and a shell would inherit that.
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ValueError(f"{target} can't be run: {error.strerror}.") from None


def _command(target: str) -> list[str]:
    """Return the command that runs a file, else a program on the PATH, else a folder.

    A folder comes last, since a checkout may have one named `accelerate`.
    """
    if os.path.isfile(target):
        return [os.path.abspath(target)] if _is_program(target) else _python(target)
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(target, path=folders):
        return [found]
    if os.path.isdir(target):
        return _python(target)
    raise ValueError(f"{target} is neither a script nor a command. For a module, use `potluck run -m NAME`.")


def _is_program(path: str) -> bool:
    if path.endswith(".py") or not os.access(path, os.X_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


def _python(*arguments: str) -> list[str]:
    """Return a Python command with this interpreter's own flags, such as the `-u` that torchrun gives."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith(("m", "c")):
        flags[-1] = flags[-1][:-1]
    return [sys.executable, *(flag for flag in flags if flag not in ("-", *_ISOLATING_FLAGS)), *arguments]

"""Running whole programs, offline.

A program with many checks is started once, so that it pays for its imports once. Each test then asks it for
one check: `checks_in` names them, `checker` asks, and `serve_checks` is the program's side.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import traceback

import pytest

from potluck.client import control
from potluck.client.home import Home
from tests.support.files import ROOT
from tests.support.processes import python_path

PROGRAMS = ROOT / "tests" / "integrations" / "programs"
POTLUCK = (sys.executable, "-m", "potluck")

_QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "OMP_NUM_THREADS": "1",
}


@contextlib.contextmanager
def started(*command, cwd=None, paths=(), stderr=subprocess.PIPE, **environment):
    """Start a command. Whatever is left of its process group is ended afterwards."""
    own = {"PYTHONPATH": python_path(*paths), "HF_HOME": os.path.join(os.environ["POTLUCK_HOME"], "hf")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    variables = os.environ | _QUIET | own | environment
    with subprocess.Popen(
        [*map(str, command)], env=variables, cwd=cwd, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(*command, status=0, **options):
    """Run a command to its end, and return its standard output and standard error."""
    with started(*command, **options) as process:
        output, errors = process.communicate(timeout=500)
    assert process.returncode == status, output + errors
    return output, errors


@contextlib.contextmanager
def own_home(folder):
    """A Potluck home for a fixture that outlasts the `home` of one test. Its server is stopped afterwards."""
    home = Home(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("POTLUCK_")]:
            patch.delenv(name)
        patch.setenv("POTLUCK_HOME", str(folder))
        patch.setenv("POTLUCK_MEMORY", "512MB")
        try:
            yield
        finally:
            if home.path("sock").exists():
                control.stop(home)


def checks_in(program):
    """The names of a program's `check_` functions, in order, without importing it."""
    names = re.findall(r"^def check_(\w+)\(", (PROGRAMS / program).read_text(), re.MULTILINE)
    assert names
    return names


@contextlib.contextmanager
def checker(folders, program, *arguments, **environment):
    """Start a program in a new folder, and give a function that asserts that one of its checks passes."""

    def check(name):
        with contextlib.suppress(BrokenPipeError):  # Its output then says why it has ended.
            os.write(process.stdin.fileno(), f"{name}\n".encode())
        reply = next((line for line in process.stdout if line.startswith(f"{name} ")), "no reply")
        output = reader.read()
        assert reply == f"{name} passed\n", output

    folder = folders.mktemp("program")
    command, log = (sys.executable, PROGRAMS / program, *arguments, folder), folder / "output"
    with (
        own_home(folders.mktemp("home")),
        log.open("ab") as writer,
        log.open(errors="replace") as reader,
        started(*command, cwd=folder, stderr=writer, **environment) as process,
    ):
        yield check
        if process.poll() is None:
            process.communicate(timeout=100)
        assert process.returncode == 0, reader.read()


def serve_checks(run):
    """In the program: call `run` with each name that arrives, and reply whether it passed."""
    print(flush=True)
    replies = os.dup(1)
    os.dup2(2, 1)
    for name in map(str.strip, sys.stdin):
        try:
            run(name)
            result = "passed"
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            result = "failed"
        sys.stdout.flush()
        os.write(replies, f"{name} {result}\n".encode())

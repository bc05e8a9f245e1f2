"""Waiting for conditions, and running scripts as users do."""

import logging.handlers
import multiprocessing
import os
import subprocess
import sys
import textwrap
import time

import psutil

from tests.support.files import ROOT


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python_path(*first):
    """Lets a child import `tests.support`, and the same Potluck as this process."""
    return os.pathsep.join([*map(str, first), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])


def in_a_fork(function, *arguments):
    """Its result. Whatever it does to its process ends with it."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function(*arguments)))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.kill()
        child.join()


def collect_notices():
    """For a fork, which `caplog` doesn't reach. Returns a function that gives what has been logged since."""
    logging.getLogger("potluck").addHandler(handler := logging.handlers.BufferingHandler(100))
    return lambda: [record.getMessage() for record in handler.buffer]


def forget_potluck():
    """For a fork. The next `import potluck` runs all of its modules afresh."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "potluck"]:
        del sys.modules[name]


def start_script(source, *arguments, **environment):
    """A Python process that can import `tests.support`, with text pipes."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": python_path()} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(source, *arguments, seconds=150, **environment):
    """Its standard output and standard error. It must succeed."""
    with start_script(source, *arguments, **environment) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output, errors

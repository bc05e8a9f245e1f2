"""Imported only by Python's fork server, in which it imports what `python_fork_server.start` names."""

import contextlib
import functools
import importlib
import json
import os
import sys

from potluck.machine.environment import PRELOAD


def _preload(module: str, path: list[str]) -> None:
    before = set(sys.modules)
    sys.path[:] = path  # Before 3.13, the server's own is not the script's.
    with contextlib.suppress(Exception):  # It would end the server. A worker can report it.
        importlib.import_module(module)
    os.register_at_fork(after_in_child=functools.partial(_reseed, os.getpid(), sys.modules.keys() - before))


def _reseed(server_pid: int, imported: set[str]) -> None:
    """Give a child of the server its own global generators, as it would get by importing their libraries."""
    if os.getppid() == server_pid and "numpy.random" in imported:
        sys.modules["numpy.random"].seed()
    if os.getppid() == server_pid and "torch" in imported:
        sys.modules["torch"].default_generator.seed()


if request := os.environ.pop(PRELOAD, None):
    _preload(*json.loads(request))

"""Python's own fork server, which forks the processes of the start method "forkserver".

Each of them would import Potluck anew. And each would start another such server for its own children.
"""

import json
import multiprocessing.forkserver
import os
import sys
from pathlib import Path
from typing import Any

from potluck.machine.environment import PRELOAD


def start(process: Any, module: str) -> None:
    """Start the process. If that starts the server too, have the server import `module` first."""
    server: Any = multiprocessing.forkserver._forkserver
    if server._forkserver_pid is None and _is_installed():
        preloaded = server._preload_modules
        server._preload_modules = [*preloaded, "potluck.machine.preload"]
        os.environ[PRELOAD] = json.dumps([module, [str(folder) for folder in sys.path]])
        try:
            server.ensure_running()
        finally:
            server._preload_modules = preloaded
            os.environ.pop(PRELOAD, None)
    server.ensure_running()
    process.fork_server_key = getattr(server, "_forkserver_authkey", None)  # It asks for one from 3.14 on.
    process.start()


def share() -> None:
    """Have the server that forked this process, if there is one, also fork this process's children."""
    server: Any = multiprocessing.forkserver._forkserver
    if hasattr(process := multiprocessing.current_process(), "fork_server_key"):
        server._forkserver_authkey, server.ensure_running = process.fork_server_key, lambda: None


def _is_installed() -> bool:
    """Whether a new Python would find this copy of Potluck, which the script may have put on its path."""
    root, library = str(Path(__file__).parents[2]), os.path.dirname(os.__file__)
    first = sys.path[: sys.path.index(library)] if library in sys.path else sys.path
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return root not in map(os.path.abspath, first) or root in map(os.path.abspath, filter(None, given))

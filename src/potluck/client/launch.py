"""Starting the server, exactly once however many jobs try.

The job that wins the home's lock binds the socket itself and hands both to the new process. So clients can
connect at once, and the lock is held for as long as the server lives.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

from potluck.client.home import Home
from potluck.machine.environment import DEFAULT_KEEP_S
from potluck.machine.fault_points import reach
from potluck.machine.forks import Descriptor, deferred
from potluck.machine.timeouts import timeouts
from potluck.protocol.messages import RELEASE_ID

# It forks first, so that the server is nobody's child and the job has nothing to reap later.
_BOOTSTRAP = """import os, sys  # potluck.server
if os.fork(): os._exit(0)
sys.path += sys.argv[7:]
from potluck.server.main import main
main(*sys.argv[1:7])"""


def launch(home: Home, memory: int, memory_setting: str, idle_s: float = DEFAULT_KEEP_S) -> bool:
    """Start a server. Return False if the lock is taken: another is running, starting or exiting."""
    home.create()
    # A child with a copy of the lock would bar later servers, and `subprocess` would wait for its end.
    with deferred(), contextlib.ExitStack() as stack:
        address = stack.enter_context(home.socket_address())
        lock = Descriptor(_open_beside(address, home.path("lock"), os.O_RDWR))
        stack.callback(lock.close)
        if not lock.try_to_lock():
            return False
        try:
            listener = _listen(address)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(home.path("sock"))) from None
        stack.callback(listener.close)
        log = _open_beside(address, home.path("log"), os.O_WRONLY | os.O_APPEND)
        stack.callback(os.close, log)
        arguments = [listener.fd, home.path("sock"), memory, memory_setting, idle_s, RELEASE_ID]
        _spawn([*map(str, [*arguments, *_import_paths()])], [lock.fd, listener.fd], log)
    return True


def _spawn(arguments: list[str], fds: list[int], log: int) -> None:
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        raise OSError("this program has no Python interpreter to run it with")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Without `site` and PYTHONPATH, none of the user's code can run in the server.
    command = [sys.executable, "-S", "-c", _BOOTSTRAP, *arguments]
    reach("spawning the server", command)
    try:
        subprocess.run(
            command,
            env=environment | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=fds,
            start_new_session=True,
            timeout=timeouts.server_start_s,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{sys.executable} did not start in {timeouts.server_start_s:g} seconds") from None


def _listen(address: str) -> Descriptor:
    Path(address).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(address)
        os.chmod(address, 0o600)
        sock.listen(socket.SOMAXCONN)
        return Descriptor(sock.detach())


def _open_beside(address: str, path: Path, flags: int) -> int:
    """Open a file in the very folder that was found private, whatever its path names by now."""
    try:
        return os.open(Path(address).with_name(path.name), flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _import_paths() -> list[Path]:
    """Return the folders in which this process finds the packages that the server needs."""
    specs = [importlib.util.find_spec(name) for name in ("msgspec", "numpy", "potluck")]
    return [Path(spec.origin).absolute().parents[1] for spec in specs if spec and spec.origin]

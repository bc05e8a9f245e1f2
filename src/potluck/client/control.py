"""Asking a running server for its status, or to stop. Never starts one."""

import contextlib
import time
from typing import TypeVar

import psutil

from potluck.client.connection import NO_SERVER, ServerConnection
from potluck.client.home import Home
from potluck.machine.timeouts import timeouts
from potluck.protocol import messages as m

R = TypeVar("R")

_GONE = (*NO_SERVER, ConnectionResetError, BrokenPipeError)


def status(home: Home) -> m.Status | None:
    """Return the server's status, or None if no server is running."""
    return _ask(home, m.AskStatus(), m.Status)


def profiles(home: Home) -> list[m.Profiled]:
    """Return the profiles of the jobs that are running or have lately ended, ordered by job number."""
    found: list[m.Profiled] = []
    while profiled := _ask(home, m.AskProfile(found[-1].number if found else 0), m.Profiled):
        found.append(profiled)
    return found


def stop(home: Home) -> m.Status | None:
    """Stop the server and return its last status. Its jobs carry on alone."""
    last = _ask(home, m.Stop(), m.Status)
    deadline = time.monotonic() + timeouts.command_reply_s
    with contextlib.suppress(psutil.NoSuchProcess):
        while last and time.monotonic() < deadline:
            if psutil.Process(last.server_pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
    return last


def _ask(home: Home, request: m.Request, kind: type[R]) -> R | None:
    """Return the reply if it is of this kind. None for any other, and if no server is running."""
    with contextlib.suppress(*_GONE), contextlib.closing(ServerConnection(home)) as connection:
        connection.send(request)
        if (received := connection.receive(timeouts.command_reply_s)) is None:
            raise TimeoutError(f"the server at {home.path('sock')} is not answering; it may be paused")
        if isinstance(reply := received[0], kind):
            return reply
    return None

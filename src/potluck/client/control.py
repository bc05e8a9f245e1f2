"""Asking a running server for its status, or to stop. Never starts one."""

import contextlib
import time

import psutil

from potluck.client.connection import NO_SERVER, ServerConnection
from potluck.client.home import Home
from potluck.machine.timeouts import timeouts
from potluck.protocol import messages as m

_GONE = (*NO_SERVER, ConnectionResetError, BrokenPipeError)


def status(home: Home) -> m.Status | None:
    """Return the server's status, or None if no server is running."""
    return _ask(home, m.AskStatus())


def profiles(home: Home) -> list[m.Profiled]:
    """Return the profiles of the jobs that are running or have lately ended, ordered by job number."""
    found: list[m.Profiled] = []
    with contextlib.suppress(*_GONE), contextlib.closing(ServerConnection(home)) as connection:
        after = 0
        while isinstance(reply := _request(home, connection, m.AskProfile(after)), m.Profiled):
            found.append(reply)
            after = reply.number
    return found


def stop(home: Home) -> m.Status | None:
    """Stop the server and return its last status. Its jobs carry on alone."""
    last = _ask(home, m.Stop())
    deadline = time.monotonic() + timeouts.command_reply_s
    with contextlib.suppress(psutil.NoSuchProcess):
        while last and time.monotonic() < deadline:
            if psutil.Process(last.server_pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
    return last


def _ask(home: Home, request: m.AskStatus | m.Stop) -> m.Status | None:
    with contextlib.suppress(*_GONE), contextlib.closing(ServerConnection(home)) as connection:
        if isinstance(reply := _request(home, connection, request), m.Status):
            return reply
    return None


def _request(home: Home, connection: ServerConnection, request: m.Request) -> m.Reply:
    connection.send(request)
    if (reply := connection.receive(timeouts.command_reply_s)) is None:
        raise TimeoutError(f"the server at {home.path('sock')} is not answering; it may be paused")
    return reply[0]

"""Asking a running server for its status, or to stop. Never starts one."""

import contextlib
import time

import psutil

from potluck.client.home import Home
from potluck.client.link import NO_SERVER, Link
from potluck.protocol import messages as m

_ANSWER_S = 5.0


def status(home: Home) -> m.Status | None:
    """None if no server is running."""
    return _ask(home, m.AskStatus())


def stop(home: Home) -> m.Status | None:
    """Stop the server and return its last status. Its jobs carry on alone."""
    last = _ask(home, m.Stop())
    deadline = time.monotonic() + _ANSWER_S
    with contextlib.suppress(psutil.NoSuchProcess):
        while last and time.monotonic() < deadline:
            if psutil.Process(last.server_pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
    return last


def _ask(home: Home, request: m.AskStatus | m.Stop) -> m.Status | None:
    try:
        with contextlib.closing(Link(home)) as link:
            link.send(request)
            answer = link.receive(_ANSWER_S)
    except (*NO_SERVER, ConnectionResetError, BrokenPipeError):
        return None
    if answer is None or not isinstance(answer[0], m.Status):
        raise TimeoutError(f"the server at {home.path('sock')} is not answering; it may be paused")
    return answer[0]

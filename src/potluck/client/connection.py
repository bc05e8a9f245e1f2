"""A connection to the server."""

import contextlib
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Sequence

from potluck.client.home import Home
from potluck.machine.forks import Descriptor
from potluck.machine.linux import is_paused
from potluck.protocol import messages as m
from potluck.protocol.profile import Profile
from potluck.protocol.wire import Wire, peer_of, wait

NO_SERVER = (FileNotFoundError, ConnectionRefusedError)

_MOST_UNSENT = 1 << 16
_PAUSE_CHECK_S = 0.1  # So often, a wait looks whether the server is paused, and if so ends early.


class DeniedError(OSError):
    """The server has refused this client, and would do so again."""


class ServerConnection:
    """A socket to the server of one home. Every failure is an OSError, and no wait is unbounded."""

    def __init__(self, home: Home) -> None:
        self._wire = Wire(socket.socket(socket.AF_UNIX), m.MAX_FRAME).closed_in_children()
        self.close = weakref.finalize(self, self._wire.close)
        self._replies: deque[tuple[m.Reply, list[Descriptor]]] = deque()
        try:
            with home.socket_address() as address:
                self._wire.socket.connect(address)
            self._server_pid, uid = peer_of(self._wire.socket)
            if uid != os.geteuid():
                raise PermissionError(f"the server at {home.path('sock')} belongs to another user")
        except OSError:
            self.close()
            raise

    def send(self, request: m.Request, files: Sequence[Descriptor] = ()) -> None:
        """Queue a request. The caller keeps the files open until it has the reply."""
        self._wire.send(m.encode(request), [file.fd for file in files])

    def drain(self, timeout_s: float) -> None:
        """Wait for the server to take what is queued. The rest goes out with later calls."""
        deadline = time.monotonic() + timeout_s
        while self._wire.unsent and time.monotonic() < deadline and not is_paused(self._server_pid):
            self._wire.drain(_PAUSE_CHECK_S)

    def report(self, report: m.Report | m.ChainProfiles | m.Demand | Profile) -> None:
        """Send a message that needs no reply, or drop it if a paused server has left many unread."""
        if self._wire.unsent < _MOST_UNSENT:
            self.send(report)
        else:
            self._wire.flush()

    def receive(self, timeout_s: float) -> tuple[m.Reply, list[Descriptor]] | None:
        """Return the next reply with its descriptors, or None if it has not come in time."""
        if self._wire.socket.fileno() < 0:
            raise ConnectionResetError("the connection is closed")
        deadline = time.monotonic() + timeout_s
        while not self._replies:
            if wait([self._wire], min(deadline - time.monotonic(), _PAUSE_CHECK_S)):
                self._read()
            elif time.monotonic() >= deadline or is_paused(self._server_pid):
                return None
        if isinstance(denial := self._replies[0][0], m.Denied):
            raise DeniedError(f"the server refused: {denial.reason}")
        return self._replies.popleft()

    def _read(self) -> None:
        with contextlib.suppress(ConnectionError):  # What the server said before it left comes first.
            self._wire.flush()
        frames = [(payload, [Descriptor(fd) for fd in fds]) for payload, fds in self._wire.receive()]
        for payload, fds in frames:
            self._replies.append((reply := m.decode_reply(payload), fds))
            if isinstance(reply, m.Welcome) and self._server_pid:
                self._server_pid = reply.pid  # An early connection names the job that bound the socket.

"""One connection to the server. Every failure is an OSError, and no wait is unbounded."""

import os
import socket
import time
import weakref
from collections import deque

from potluck.client.home import Home
from potluck.machine.forks import Descriptor
from potluck.protocol import messages as m
from potluck.protocol.wire import Wire, peer_uid, wait

NO_SERVER = (FileNotFoundError, ConnectionRefusedError)

_MOST_UNSENT = 1 << 16


class Link:
    def __init__(self, home: Home) -> None:
        self._wire = Wire(socket.socket(socket.AF_UNIX), m.MAX_FRAME).disowned_in_children()
        self.close = weakref.finalize(self, self._wire.close)
        self._replies: deque[tuple[m.Reply, list[Descriptor]]] = deque()
        try:
            with home.socket_address() as address:
                self._wire.socket.connect(address)
            if peer_uid(self._wire.socket) != os.geteuid():
                raise PermissionError(f"the server at {home.path('sock')} belongs to another user")
        except OSError:
            self.close()
            raise

    def send(self, request: m.Request) -> None:
        self._wire.send(m.encode(request))

    def send_all(self, request: m.Request, patience_s: float) -> bool:
        """Whether the server has taken all of it."""
        self.send(request)
        self._wire.drain(patience_s)
        return not self._wire.unsent

    def report(self, report: m.Report | m.Survey | m.Demand) -> None:
        """Reports that a stopped server would leave piling up are dropped."""
        if self._wire.unsent < _MOST_UNSENT:
            self.send(report)
        else:
            self._wire.flush()

    def receive(self, patience_s: float) -> tuple[m.Reply, list[Descriptor]] | None:
        """The next reply with its descriptors, or None if it has not come in time."""
        if self._wire.socket.fileno() < 0:
            raise ConnectionResetError("the connection is closed")
        deadline = time.monotonic() + patience_s
        while not self._replies and wait([self._wire], deadline - time.monotonic()):
            self._wire.flush()
            frames = [(payload, [Descriptor(fd) for fd in fds]) for payload, fds in self._wire.receive()]
            self._replies.extend((m.decode_reply(payload), fds) for payload, fds in frames)
        return self._replies.popleft() if self._replies else None

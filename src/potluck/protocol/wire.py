"""Length-prefixed frames, with descriptors attached, over a Unix stream socket. Only `wait` ever blocks."""

import array
import contextlib
import errno
import os
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from potluck.machine import forks

MAX_DESCRIPTORS = 32

_HEADER = struct.Struct("<QB")  # The payload's length, and how many descriptors came with the first byte.
_READ_SIZE = 1 << 16


class ProtocolError(ConnectionError):
    """The peer sent something that can't be understood, so the connection is of no more use."""


class Frame(NamedTuple):
    """One received message, with the descriptors that came with it."""

    payload: bytes
    fds: list[int]  # The receiver owns them.


class Wire:
    """A socket that carries frames. One thread may receive while others send."""

    def __init__(self, sock: socket.socket, max_frame: int | None = None) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._max_frame = max_frame
        self._received = bytearray()
        self._received_fds: deque[int] = deque()
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._sending = threading.Lock()
        self.unsent = 0

    def closed_in_children(self) -> "Wire":
        forks.reset_in_children(self)
        return self

    def send(self, payload: bytes, fds: Sequence[int] = ()) -> None:
        """Queue a frame and send what the socket takes. `fds` must stay open until `unsent` is 0."""
        frame = memoryview(_HEADER.pack(len(payload), len(fds)) + payload)
        with self._sending:
            self._outbox.append((frame, fds))
            self.unsent += len(frame)
        self.flush()

    def flush(self) -> None:
        with self._sending:
            while self._outbox:
                data, fds = self._outbox[0]
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
                try:
                    sent = self.socket.sendmsg([data], rights, socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    return
                self.unsent -= sent
                if sent == len(data):
                    self._outbox.popleft()
                else:
                    self._outbox[0] = (data[sent:], ())

    def drain(self, timeout_s: float | None) -> None:
        """Send everything queued, unless the peer takes nothing for `timeout_s`."""
        while self.unsent:
            poller = select.poll()
            poller.register(self.socket, select.POLLOUT)
            if not poller.poll(_milliseconds(timeout_s)):
                return
            self.flush()

    def receive(self) -> list[Frame]:
        """Read once, and return the completed frames. Raises ConnectionError at the end of the stream."""
        try:
            data, rights, flags, _ = self.socket.recvmsg(
                _READ_SIZE, socket.CMSG_SPACE(4 * MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return []
        for _, _, packed in rights:
            self._received_fds.extend(array.array("i", packed))
        if flags & int(socket.MSG_CTRUNC):  # As an enum it would take a microsecond.
            raise OSError(errno.EMFILE, "Too many open files to take another; raise `ulimit -n`")
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        if len(self._received_fds) > 2 * MAX_DESCRIPTORS:  # An unfinished frame's, and the next one's.
            raise ProtocolError("descriptors came that belong to no frame")
        self._received += data
        return self._whole_frames()

    def _whole_frames(self) -> list[Frame]:
        frames: list[Frame] = []
        while len(self._received) >= _HEADER.size:
            length, fd_count = _HEADER.unpack_from(self._received)
            if fd_count > len(self._received_fds) or length > (self._max_frame or length):
                self._received_fds.extend(fd for frame in frames for fd in frame.fds)  # For `close`.
                limit = f"; the limit is {self._max_frame:,} bytes" if self._max_frame else ""
                raise ProtocolError(f"bad frame: {length:,} bytes and {fd_count} descriptors{limit}")
            end = _HEADER.size + length
            if len(self._received) < end:
                break
            fds = [self._received_fds.popleft() for _ in range(fd_count)]
            frames.append(Frame(bytes(self._received[_HEADER.size : end]), fds))
            del self._received[:end]
        return frames

    def hang_up(self) -> None:
        """End the stream for both sides, whoever else holds a copy of the socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        while self._received_fds:
            os.close(self._received_fds.pop())

    reset_after_fork = close


def wait(wires: Iterable[Wire], timeout_s: float | None, also: Iterable[int] = ()) -> set[int]:
    """Wait for, and return, the descriptors that can be read, have ended, or can take queued frames."""
    poller = select.poll()
    for wire in wires:
        poller.register(wire.socket, select.POLLIN | (select.POLLOUT if wire.unsent else 0))
    for fd in also:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(_milliseconds(timeout_s))}


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """Return the pid and uid of whoever connected or last called `listen`. A hidden process has pid 0."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else max(0.0, seconds) * 1000

"""The server's process: sockets in, replies out, and leaving when idle. It never waits for a client."""

import contextlib
import os
import resource
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable

from potluck.machine.cgroups import MACHINE
from potluck.machine.forks import Descriptor
from potluck.protocol import messages as m
from potluck.protocol.wire import ProtocolError, Wire, peer_of, wait
from potluck.server.memory.free_memory import FreeMemory, own_rooms
from potluck.server.state import Peer, ServerState

_LOG_S = 1.0  # Between two lines about memory.
_LONGEST_LOG = 1 << 20
_MOST_UNSENT = 4 * m.MAX_FRAME


class EventLoop:
    """The loop that accepts clients, passes their requests to the state, and watches the free memory."""

    def __init__(
        self, listener: socket.socket, is_reachable: Callable[[], bool], state: ServerState, idle_s: float
    ) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)  # Again, so that clients learn this process and not its starter.
        self._listener = listener
        self._is_reachable = is_reachable
        self._state = state
        self._idle_s = idle_s  # How long to wait for a first job. Each job says how long to stay after it.
        self._peers: dict[Wire, Peer] = {}  # Oldest first, so a status counts the reports sent before it.
        self._free_memory = FreeMemory()
        self._watched_at = self._log_at = 0.0
        self._unlogged = 0  # Bytes that the pool has given back.
        self._stopping = False

    def run(self) -> str:
        """Serve until there is a reason to exit, and return the reason."""
        first_job_by = time.monotonic() + self._idle_s
        while not self._stopping:
            ready = wait(self._peers, min(self._watch_if_due(), self._idle_s), also=[self._listener.fileno()])
            for wire in [wire for wire in self._peers if wire.socket.fileno() in ready]:
                self._watch_if_due()
                self._serve(wire)
            if self._listener.fileno() in ready:
                self._accept()  # It may be a job, so read its request before leaving.
            elif not self._state.in_use and time.monotonic() >= (self._state.keep_until or first_job_by):
                return "idle"
            elif not self._state.in_use and not self._is_reachable():
                return "its socket was removed"
        return "asked to stop"

    def _watch_if_due(self) -> float:
        """Read the free memory if that is due, and return the time until the next reading."""
        if time.monotonic() >= self._watched_at + self._state.allocator.pressure.tick_s():
            self._watch()
        return self._watched_at + self._state.allocator.pressure.tick_s() - time.monotonic()

    def _watch(self) -> None:
        now = time.monotonic()
        freed = self._state.watch(self._free_memory.read(self._state.payers()), now)
        self._watched_at = 0.0 if freed else now  # A job may be allocating, so look again at once.
        self._unlogged += freed
        if self._unlogged and not freed and now >= self._log_at:
            log(f"memory is short: the pool gave back {self._unlogged:,} bytes")
            self._unlogged, self._log_at = 0, now + _LOG_S

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError as error:
            log(f"could not accept a client: {error}")
            time.sleep(0.05)  # Out of descriptors, and the listener stays readable.
            return
        if peer_of(sock)[1] == os.geteuid():
            self._peers[Wire(sock, m.MAX_FRAME)] = Peer()
        else:
            sock.close()

    def _serve(self, wire: Wire) -> None:
        try:
            wire.flush()
            if frames := [(payload, [Descriptor(fd) for fd in fds]) for payload, fds in wire.receive()]:
                for payload, files in frames:
                    self._handle(wire, m.decode_request(payload), files)
                if wire.unsent > _MOST_UNSENT:
                    raise OSError("it does not read its replies")
        except Exception as error:  # A fault in one client's request must not cost the others their pool.
            if not isinstance(error, OSError):
                log(f"dropped a client: {traceback.format_exc()}")
            elif not isinstance(error, ConnectionResetError | BrokenPipeError):
                log(f"dropped a client: {error}")
            if isinstance(error, ProtocolError):
                with contextlib.suppress(OSError):
                    wire.send(m.encode(m.Denied(m.text(str(error)))))
            self._state.disconnect(self._peers.pop(wire), time.monotonic())
            wire.close()
            self._notify()

    def _handle(self, wire: Wire, request: m.Request, files: list[Descriptor]) -> None:
        if files and isinstance(request, m.AskSegment):
            self._peers[wire].payers = self._free_memory.adopt(files) | {MACHINE}
            self._watch()
        self._stopping |= isinstance(request, m.Stop)
        reply = self._state.handle(self._peers[wire], request, time.monotonic())
        self._notify()
        if reply is not None:
            fds = [self._state.allocator.pool.fd] if isinstance(request, m.Attach) else []
            wire.send(m.encode(reply), fds)

    def _notify(self) -> None:
        """Send the notifications. A peer that isn't reading misses some, which costs it sharing at worst."""
        if notifications := self._state.take_notifications():
            wires = {peer: wire for wire, peer in self._peers.items() if not wire.unsent}
            for peer, message in notifications:
                with contextlib.suppress(OSError, KeyError):  # If it has gone, its own turn finds that out.
                    wires[peer].send(m.encode(message))


def log(message: str) -> None:
    with contextlib.suppress(OSError):
        if os.fstat(sys.stderr.fileno()).st_size > _LONGEST_LOG:
            os.ftruncate(sys.stderr.fileno(), 0)
    with contextlib.suppress(OSError):  # A full disk is no reason to stop serving.
        print(time.strftime("%Y-%m-%d %H:%M:%S"), f"[{os.getpid()}]", message, file=sys.stderr, flush=True)


def main(listener_fd: str, path: str, memory: str, memory_setting: str, idle_s: str, release_id: str) -> None:
    """Run the server on the socket that the starting job has bound. It inherits the home's lock too."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    own_file = _identity(path)

    def is_reachable() -> bool:
        """Return whether the path still names this server's socket. A home may be deleted and remade."""
        return own_file is not None and _identity(path) == own_file

    try:
        if release_id != m.RELEASE_ID:
            log("not starting: Potluck was changed on disk after the job began; restart the job to share")
            return
        state = ServerState(int(memory), memory_setting, own_rooms)
        log(f"started with a pool of {int(memory):,} bytes")
        loop = EventLoop(socket.socket(fileno=int(listener_fd)), is_reachable, state, float(idle_s))
        try:
            log("leaving: " + loop.run())
        finally:
            state.allocator.pool.close()
    finally:
        if is_reachable():
            with contextlib.suppress(OSError):
                os.unlink(path)


def _identity(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := os.stat(path)).st_dev, status.st_ino
    return None

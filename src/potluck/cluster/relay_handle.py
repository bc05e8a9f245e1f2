"""The loader's handle on its relay: a Python of its own, so that the trainer forks without Ray's threads."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from importlib.util import find_spec

from potluck.cluster import messages as m
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.machine.notices import say_once
from potluck.machine.timeouts import timeouts
from potluck.protocol.wire import Wire, wait

_CHECK_S = 180.0


class RelayHandle:
    """The relay's process and the socket to it. Once `lost` has a reason, every call does nothing."""

    def __init__(self, address: str) -> None:
        if missing := [name for name in ("ray", "cloudpickle") if find_spec(name) is None]:
            raise RuntimeError(
                f'cluster= needs {missing[0]}: install Potluck with its extra, as in `pip install ".[ray]"`.'
            )
        self.address = address
        self.lost: str | None = None
        self.is_connected = False
        self._began = time.monotonic()
        self._log = Descriptor(anonymous_file("potluck-relay", 0))
        self._unsent: list[Descriptor] = []
        self._replies: deque[m.Reply] = deque()
        ours, theirs = socket.socketpair()
        self._wire = Wire(ours).closed_in_children()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a call to Ray with no connection would start a cluster.
        }
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "potluck.cluster.relay", str(theirs.fileno()), address],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log.fd,
                start_new_session=True,  # Ctrl-C is for the trainer.
            )
        self._end = weakref.finalize(self, _end, os.getpid(), process, self._wire)

    def send(self, request: m.Request, files: Sequence[int] = ()) -> None:
        if not self.lost:
            self._unsent += (copies := [Descriptor(os.dup(fd)) for fd in files])
            is_reading = self.is_connected and not self._wire.unsent
            with contextlib.suppress(OSError):  # `receive` finds out why.
                self._wire.send(m.encode(request), [copy.fd for copy in copies])
                if is_reading:  # Or the rest would wait for the training step, and count as its silence.
                    self._wire.drain(timeouts.relay_send_s)

    def receive(self) -> m.ClusterStatus | m.Checked | None:
        """Return the next status or result of the checks, if one has come. Never waits."""
        while not self.lost and (self._replies or self._read()):
            match reply := self._replies.popleft():
                case m.Connected():
                    self.is_connected = True
                case m.Notice(topic, text):
                    say_once(topic, text)
                case m.Failed(reason):
                    self.give_up(reason)
                case _:
                    return reply
        if not self.is_connected and time.monotonic() > self._began + timeouts.relay_connect_s:
            self.give_up(f"it has not answered in {timeouts.relay_connect_s:.0f} seconds")
        return None

    def await_checks(self) -> m.Checked:
        """Wait until every node has been checked. Raises RuntimeError if the cluster can't be reached."""
        while not isinstance(reply := self.receive(), m.Checked):
            if time.monotonic() > self._began + _CHECK_S:
                self.give_up(f"it has not answered in {_CHECK_S:.0f} seconds")
            if self.lost:
                raise RuntimeError(f"cluster={self.address!r} can't be used, because {self.lost}.")
            wait([self._wire], 0.5)
        return reply

    def give_up(self, reason: str) -> None:
        self.lost = self.lost or reason
        self._unsent.clear()
        self._end()

    def _read(self) -> bool:
        try:
            with contextlib.suppress(OSError):  # Its last messages may still be there to read.
                self._wire.flush()
            if not self._wire.unsent:
                self._unsent.clear()
            self._replies.extend(m.replies.decode(frame.payload) for frame in self._wire.receive())
        except OSError:
            cause = "" if self.is_connected else self._last_log_line()
            self.give_up(f"the connection to it has ended{cause}")
        return bool(self._replies)

    def _last_log_line(self) -> str:
        size = os.fstat(self._log.fd).st_size
        lines = os.pread(self._log.fd, 300, max(0, size - 300)).decode(errors="replace").strip().splitlines()
        return f" ({lines[-1]})" if lines else ""


def _end(owner_pid: int, process: "subprocess.Popen[bytes]", wire: Wire) -> None:
    """Kill the relay. Ray ends the actors of a client that has gone."""
    if os.getpid() == owner_pid:
        wire.close()
        process.kill()
        process.wait()

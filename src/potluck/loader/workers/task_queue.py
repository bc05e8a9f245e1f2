"""The task queue of `num_workers="auto"`, from which each worker takes the next task when it is free.

It is a packet socket that all the workers read. The kernel gives each packet to one of them, so there is no
lock for a dying worker to hold, and no thread in the trainer's process for them to wait on.
"""

import array
import contextlib
import errno
import mmap
import pickle
import socket
from collections import deque
from typing import cast

from potluck.loader.workers.messages import QueuedTask
from potluck.machine import forks
from potluck.machine.linux import anonymous_file

_LONGEST_PACKET = 32 << 10  # A longer task travels in a file.
_CAPACITY = 4 << 20  # The kernel gives less, as a rule.


class TaskQueue:
    """The trainer's end of the queue. Tasks that the socket has no room for wait here until `flush`."""

    def __init__(self) -> None:
        self._writer, self._reader = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CAPACITY)
        self._writer.setblocking(False)
        self._reader.setblocking(False)
        self._unsent: deque[bytes] = deque()
        forks.reset_in_children(self)

    @property
    def writer(self) -> int:
        """The descriptor for a `TaskSender`, which enqueues files: a pickled task, then its attachment."""
        return self._writer.fileno()

    def reader(self) -> socket.socket:
        """Return the workers' end of the queue, for a new process. The caller closes it."""
        return self._reader.dup()

    def enqueue(self, task: QueuedTask) -> None:
        self._unsent.append(pickle.dumps(task))
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                self._send(self._unsent[0])
                self._unsent.popleft()
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                raise

    def clear(self) -> None:
        self._unsent.clear()
        with contextlib.suppress(BlockingIOError):
            while self._reader.recv(1):
                pass

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

    reset_after_fork = close

    def _send(self, payload: bytes) -> None:
        if len(payload) <= _LONGEST_PACKET:
            self._writer.send(payload)
            return
        with open(anonymous_file("potluck-task", 0), "wb") as file:
            file.write(payload)
            file.flush()
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
            self._writer.sendmsg([b"\0"], [rights])


def take(reader: socket.socket) -> QueuedTask | None:
    """Take the oldest task, if there is one. Raise EOFError once the loader has gone."""
    try:
        payload, rights, flags, _ = reader.recvmsg(
            _LONGEST_PACKET, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
        )
    except BlockingIOError:
        return None
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, "Too many open files to take a task; raise `ulimit -n`")
    if not payload:
        raise EOFError
    if not rights:
        return cast(QueuedTask, pickle.loads(payload))
    with open(array.array("i", rights[0][2])[0], "rb") as file:
        data = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
    task: QueuedTask = pickle.load(data)
    return task._replace(attachment=memoryview(data)[data.tell() :] or None)

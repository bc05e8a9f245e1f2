"""Keeping forked children from holding on to their parent's sockets, locks and shared memory."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

if sys.platform != "win32":
    import fcntl

_STANDARD_ERROR = 2
_HELD_OFF_S = 10.0  # At most, since a thread that is about to fork holds other libraries' locks.


class Inheritable(Protocol):
    """An object that a forked child must not go on using."""

    def reset_after_fork(self) -> None:
        """Close this process's copies, with no effect on the parent's."""


_objects: "weakref.WeakSet[Inheritable]" = weakref.WeakSet()
_count = 0
_gate = threading.RLock()


def reset_in_children(thing: Inheritable) -> None:
    _objects.add(thing)


def count() -> int:
    """Return a number that changes whenever this process forks."""
    return _count


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Make other threads wait with their forks, while this one has descriptors that a child would keep."""
    try:
        _gate.acquire(timeout=_HELD_OFF_S)
        yield
    finally:
        _open_gate()


def _open_gate() -> None:
    with contextlib.suppress(RuntimeError):  # This thread has waited for it in vain.
        _gate.release()


def _before_fork() -> None:
    global _count
    _count += 1
    _gate.acquire(timeout=_HELD_OFF_S)


def _after_fork_in_parent() -> None:
    global _count
    _count += 1
    _open_gate()


def _after_fork_in_child() -> None:
    global _gate
    _gate = threading.RLock()
    inherited = list(_objects)
    _objects.clear()
    for thing in inherited:
        thing.reset_after_fork()


def _moved_up(fd: int) -> int:
    """Move a descriptor above the standard streams, or whatever a library prints would go into its file."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _STANDARD_ERROR + 1)
    finally:
        os.close(fd)


class Descriptor:
    """The owner of one file descriptor, which forked children don't keep. `fd` is -1 once closed."""

    def __init__(self, fd: int) -> None:
        self.fd = fd if fd > _STANDARD_ERROR else _moved_up(fd)
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        reset_in_children(self)

    def try_to_lock(self) -> bool:
        """Lock the whole file. Return False if another holds its lock."""
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        self.fd = -1
        self._close()

    reset_after_fork = close


if hasattr(os, "register_at_fork"):
    # Counted on both sides of the fork, for the sake of a thread that reads the count in between.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )

"""Starting a process with a socket to it, deferring Ctrl-C meanwhile, and reaping processes."""

import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from potluck.machine import python_fork_server
from potluck.machine.timeouts import timeouts
from potluck.protocol.wire import Wire

_LOOK_S = 0.2


def launch(context: Any, main: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Wire]:
    """Start a process that calls `main` with the arguments, and then with its end of the socket."""
    ours, theirs = socket.socketpair()
    wire = Wire(ours).closed_in_children()
    with theirs:
        process = context.Process(target=main, args=(*arguments, theirs), daemon=True)
        try:
            if (method := context.get_start_method()) == "forkserver":
                python_fork_server.start(process, "potluck.loader")
            else:
                with _sigint_blocked() if method == "fork" else contextlib.nullcontext():
                    process.start()
        except BaseException as error:
            wire.close()
            if isinstance(error, TypeError | AttributeError | pickle.PicklingError):
                warnings.warn(
                    "Got pickle error when starting a worker. Under spawn and forkserver the dataset, "
                    "collate_fn and worker_init_fn must pickle; under fork they need not.",
                    stacklevel=2,
                )
            raise
    process.join = functools.partial(_join_unless_stuck, weakref.ref(process))  # Python calls it at exit.
    return process, wire


def _join_unless_stuck(reference: "weakref.ref[BaseProcess]", timeout: float | None = None) -> None:
    """Join a process, or give up once it has exited but for a thread that the storage doesn't let go."""
    process, deadline = reference(), time.monotonic() + (math.inf if timeout is None else timeout)
    while process is not None:
        type(process).join(process, min(max(deadline - time.monotonic(), 0), _LOOK_S))
        if not process.is_alive() or time.monotonic() >= deadline:
            return
        with contextlib.suppress(psutil.Error):
            if psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE:
                deadline = min(deadline, time.monotonic() + timeouts.worker_reap_s)


@contextlib.contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Block SIGINT, which Python would print and ignore during a fork. The child unblocks it itself."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Run the handler of a SIGINT only when the block has ended.

    Blocking the signal would not do: another thread would take it, and Python would still raise in this one.
    """
    handler, pid, caught = signal.getsignal(signal.SIGINT), os.getpid(), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(*arguments: Any) -> None:
        if os.getpid() == pid:
            caught.append(arguments)
        else:  # A worker that was forked inside the block never leaves it.
            handler(*arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def reap(processes: list[BaseProcess], patience_s: float) -> None:
    """Wait up to `patience_s` for the processes to exit, and leave the rest to a thread."""
    if busy := join(processes, patience_s):
        with contextlib.suppress(RuntimeError):  # Python is exiting, and will end them itself.
            threading.Thread(target=_kill_late, args=(busy,), name="potluck-reaper", daemon=True).start()


def join(processes: list[BaseProcess], patience_s: float) -> list[BaseProcess]:
    """Wait for the processes, and return those that are still running."""
    deadline = time.monotonic() + patience_s
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process for process in processes if process.is_alive()]


def _kill_late(processes: list[BaseProcess]) -> None:
    for process in join(processes, timeouts.worker_exit_s):
        process.kill()
        process.join(timeouts.worker_exit_s)

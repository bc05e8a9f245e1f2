"""A forked process in which a loader can run with no effect on the caller's, and which leaves nothing behind.

Under fork nothing needs to pickle, and whatever the dataset, the sampler or a generator does to itself ends
with the process. Its workers are started the way that the caller's would be.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import random
import signal
import stat
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from potluck.machine.linux import adopt_orphans
from potluck.machine.timeouts import timeouts
from potluck.tuning.trials import processes

if sys.platform != "win32":
    import fcntl

PROCESS_NAME = "potluck-trial"

T = TypeVar("T")

_EXIT_S = 2.0
_CHECK_S = 0.25


class DeadlockError(RuntimeError):
    """The forked process, or one of its workers, waits for a lock that is never released."""


def run_isolated(body: Callable[[Connection], None], serve: Callable[["IsolatedProcess"], T]) -> T:
    """Run `body` in a fork, and return what `serve` makes of that process.

    A lock that another thread holds at the fork stays held in it for ever. So a fork that is deadlocked is
    replaced, in case the lock has been released since.
    """
    give_up_at = time.monotonic() + timeouts.trial_lock_s
    while True:
        try:
            with contextlib.closing(IsolatedProcess(body)) as child:
                return serve(child)
        except DeadlockError:
            if time.monotonic() >= give_up_at:
                raise


class IsolatedProcess:
    """A fork that runs `body(link)` in a process group of its own, which Ctrl-C does not reach."""

    def __init__(self, body: Callable[[Connection], None]) -> None:
        if multiprocessing.current_process().daemon:
            raise RuntimeError("tune() starts processes, which a daemonic process such as a worker may not.")
        self._check_at, self._deadlocked = time.monotonic() + _CHECK_S, set[tuple[int, int]]()
        self._scratch = tempfile.TemporaryDirectory(prefix="potluck-trial-", ignore_cleanup_errors=True)
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._random_state = random.getstate()
        self.link, link = multiprocessing.Pipe()
        stop_pipe, self._stop_pipe = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._main, args=(body, link, stop_pipe), name=PROCESS_NAME)
        with link, stop_pipe, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
            self._process.start()
        self.pid: int = self._process.pid or 0
        with contextlib.suppress(OSError):  # Both sides do it, so that neither has to wait for the other.
            os.setpgid(self.pid, self.pid)

    def has_message(self, wait_s: float) -> bool:
        """Wait this long for a message on `link`. Raises EOFError if the process has died without one."""
        if self.link.poll(wait_s):
            return True
        self._check_locks()
        if self._process.is_alive() or self.link.poll():
            return False
        raise EOFError  # Its workers hold the pipe too, so its death doesn't close that.

    def exit_code(self) -> int:
        self._process.join(1)
        return self._process.exitcode or 0

    def close(self) -> None:
        """End the process and its workers, and wait until their memory is free."""
        try:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGCONT)
                self._stop_pipe.send_bytes(b"end")
            self._process.join(_EXIT_S)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            self._stop_pipe.close()
            self.link.close()
            self._scratch.cleanup()
        self._process.join(_EXIT_S)

    def _check_locks(self) -> None:
        if time.monotonic() < self._check_at:
            return
        before, self._deadlocked = self._deadlocked, processes.deadlocked(self.pid)
        self._check_at = time.monotonic() + _CHECK_S
        if before & self._deadlocked and not self.link.poll():
            raise DeadlockError(
                "The loader waits for a lock or a thread that never answers. It runs in a forked process, "
                "which has none of your other threads, and in which a lock that was held stays held. Try "
                "before those threads start, or have the dataset make its own in each process."
            )

    def _main(self, body: Callable[[Connection], None], link: Connection, stop_pipe: Connection) -> None:
        os.setpgid(0, 0)
        gc.freeze()  # The caller's garbage is not ours to finalize: an old iterator would stop its workers.
        self.link.close()
        self._stop_pipe.close()
        stopper = threading.Thread(target=_exit_on, args=(stop_pipe,), name="potluck-stopper", daemon=True)
        stopper.start()
        try:
            self._set_up()
            body(link)
        except BaseException:
            if not stop_pipe.poll():  # The caller would wait for ever for a message.
                traceback.print_exc()
                os._exit(1)
        finally:
            while True:
                with contextlib.suppress(BaseException):  # torch raises here when its workers are killed.
                    stopper.join()

    def _set_up(self) -> None:
        for number in signal.valid_signals():  # The caller's handlers might save a checkpoint.
            if callable(signal.getsignal(number)) and number != signal.SIGCHLD:
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Sent to a frozen group whose parent dies.
        random.setstate(self._random_state)  # Python reseeds it at a fork.
        _reopen_files()
        # The threads of these libraries did not survive the fork, and waiting for them would never end.
        torch.set_num_threads(1)
        if set_opencv_threads := getattr(sys.modules.get("cv2"), "setNumThreads", None):
            set_opencv_threads(0)
        multiprocessing.set_start_method(self._start_method, force=True)
        inherited: Any = multiprocessing.forkserver._forkserver
        inherited._forkserver_pid = None  # Only the caller can wait for its fork server.
        this_process: Any = multiprocessing.current_process()
        this_process._config["tempdir"] = self._scratch.name  # For the sockets that torch's workers leave.
        warnings.filterwarnings("ignore", "This DataLoader will create")


def _reopen_files() -> None:
    """Reopen the files that are open for reading, since an inherited one shares the caller's position."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if fd > 2 and stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)


def _exit_on(stop_pipe: Connection) -> None:
    """Kill the process group when told to, or when the caller dies. Workers could take seconds to stop."""
    try:
        torch.multiprocessing._set_thread_name("potluck-stopper")
        stop_pipe.poll(None)
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        # Unlinks named semaphores. It comes first, as it writes to a tracker that may be a descendant.
        with contextlib.suppress(Exception):
            multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
        _kill_workers()
    finally:
        os.killpg(0, signal.SIGKILL)


def _kill_workers() -> None:
    """Kill the workers, and reap them here, because a container's first process may never do it."""
    adopt_orphans()  # A fork server's workers.
    workers = []
    for pid in processes.all_descendants(os.getpid()):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)
                workers.append(pid)
    for pid in workers:
        with contextlib.suppress(OSError):
            os.waitpid(pid, 0)

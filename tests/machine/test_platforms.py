"""Other systems, pretended: Potluck is imported afresh in a process that lacks what they lack."""

import ctypes
import errno
import mmap
import os
import select
import signal
import socket
import sys

import pytest
import torch

from tests.support.parity import describe
from tests.support.processes import collect_notices, forget_potluck, in_a_fork

NOT_ON_MACOS = {
    os: ["memfd_create", "sched_getaffinity", "pidfd_open", "O_PATH", "posix_fadvise", "pipe2"],
    socket: ["SO_PEERCRED", "MSG_CMSG_CLOEXEC", "MSG_NOSIGNAL"],
    select: ["epoll"],
}
NOT_ON_WINDOWS = {
    os: [
        "fork",
        "register_at_fork",
        "geteuid",
        "getuid",
        "pread",
        "pwrite",
        "sysconf",
        "O_CLOEXEC",
        "killpg",
    ],
    socket: ["AF_UNIX", "SCM_RIGHTS", "CMSG_SPACE"],
    select: ["poll"],
    signal: ["SIGKILL", "SIGSTOP", "SIGHUP", "SIGCHLD", "SIGQUIT", "SIGALRM", "pthread_sigmask"],
    mmap: ["MAP_SHARED", "PROT_READ"],
}


def remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names:
            vars(module).pop(name, None)


def macos():
    sys.platform = "darwin"
    remove(NOT_ON_MACOS)


def windows():
    import typer  # noqa: F401  Its own code for Windows can't be pretended.

    sys.platform = "win32"
    remove(NOT_ON_MACOS)
    remove(NOT_ON_WINDOWS)
    sys.modules.update(fcntl=None, resource=None)


def sandbox():
    from potluck.machine import linux

    linux.libc().memfd_create = lambda *_: (ctypes.set_errno(errno.ENOSYS), -1)[1]


def run_on(pretend):
    forget_potluck()
    said = collect_notices()
    pretend()
    import potluck

    epochs = []
    for cls in (torch.utils.data.DataLoader, potluck.DataLoader):
        torch.manual_seed(0)
        loader = cls([potluck.shared(lambda n: n / 2)(n) for n in range(10)], 3, shuffle=True)
        epochs.append(describe([*loader, *loader]))
    assert epochs[0] == epochs[1]
    assert (loader.stats().reused, "share=" in loader.explain()) == (0, True)
    assert potluck.DataLoader(range(10), num_workers="auto").num_workers >= 1
    assert all(callable(getattr(potluck, name)) for name in potluck.__all__)
    import potluck.cli.commands

    return said()


@pytest.mark.parametrize(
    ("pretend", "why"), [(macos, "darwin"), (windows, "win32"), (sandbox, "memfd_create")]
)
def test_the_loader_is_torchs_and_one_line_says_why(home, pretend, why):
    [line] = in_a_fork(run_on, pretend)
    assert line.startswith("potluck: using torch's own loader, because ")
    assert why in line
    assert not list(home.folder.iterdir())

"""One cell of the fault matrix: who is hurt, how, and at which moment.

The *subject* is a job that is held at the moment. The signal goes to its trainer, to one of its workers, to
the server, or to all of the subject's processes, as a *neighbour*. The *bystander* is in the middle of an
epoch on the same files. While the fault lasts it finishes that epoch, and reads other files that don't
fit beside them, so that the pool is recycled under whatever the subject holds.
"""

import contextlib
import fcntl
import os
import signal
import struct
from pathlib import Path

import psutil
import pytest

from potluck.client import control
from potluck.pool import locks
from tests.faults import moments
from tests.faults.jobs import Course, Job, members_of, under_torch
from tests.support.pools import servers_under, start_server
from tests.support.processes import is_gone, wait_until

FILES = 48
POOL = 2_000_000  # One folder decodes to 1.6 MB.

each_signal = pytest.mark.parametrize(
    "sign", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT], ids=["killed", "stopped", "interrupted"]
)


def each_moment(starting):
    hooks = [starting, moments.claiming, moments.writing, moments.pinning, moments.ending_an_epoch]
    return pytest.mark.parametrize("moment", hooks)


class Cell(contextlib.ExitStack):
    def __init__(self, home, scratch, folders):
        super().__init__()
        self._home, self._scratch, self._folders = home, scratch, folders
        self.callback(self._end_servers)

    def run(self, victim, sign, moment, workers=2, persistent=False):
        own = Course(self._folders[0], 0, workers, persistent)
        # In one order, so that what the subject pins is among the first to be recycled. A fork is dear.
        same = Course(self._folders[0], 0, 1 if victim == "server" else 0)
        other = Course(self._folders[1], 2, 0)
        for course in (own, same, other):
            under_torch(course)
        gate = self.enter_context(moments.Gate(self._scratch))
        subject, bystander = self._job("subject", lambda: moment(gate)), self._job("bystander")
        if moment not in (moments.starting_the_server, moments.starting_as_the_server):
            start_server(self._home, POOL)
            if moment is moments.pinning:
                bystander.check_epoch(same)
            bystander.call("begin", same)

        subject.send("epoch", own)
        held = gate.arrival()
        if kind := moments.LOCK_HELD.get(moment):
            assert kind in moments.locks_of(held)
        hurt = self._hurt(victim, sign, subject, held)
        survives = not (sign == signal.SIGKILL and subject.pid in hurt)
        if not survives:
            wait_until(lambda: not members_of(subject.pid), "the workers have followed their trainer")
        if sign == signal.SIGINT and subject.pid in hurt:
            gate.open()  # The trainer has given the worker up, and would have to wait for it.

        bystander.check_epoch(same)
        bystander.check_epoch(other)
        if moment is moments.pinning and sign == signal.SIGSTOP and victim != "server":
            wait_until(lambda: moments.has_recycled_pin(held) or bystander.check_epoch(other), "it goes")

        gate.open()
        for pid in hurt if sign == signal.SIGSTOP else []:
            os.kill(pid, signal.SIGCONT)
        if survives:
            subject.check_epoch(own, sent=True)
            if moment is moments.ending_an_epoch:
                subject.check_epoch(own)
            assert subject.call("leave") == (sign == signal.SIGINT and subject.pid in hurt)
        self._check_sharing(bystander, other)
        assert bystander.call("leave") == 0
        subject.check_quiet()
        bystander.check_quiet()
        self._check_server(lost=hurt[0] if victim == "server" and sign != signal.SIGSTOP else None)

    def _job(self, name, *prepare):
        job = Job(self._scratch / f"{name}.log", *prepare)
        self.callback(job.close)
        return job

    def _hurt(self, victim, sign, subject, held):
        """Returns the processes that got the signal, once it has had its effect."""
        if victim == "server":
            # For a moment a server that is starting has a parent with the same command.
            wait_until(lambda: len(servers_under(self._home.folder)) == 1, "there is one server")
            hurt = [servers_under(self._home.folder)[0].pid]
        elif victim == "worker":
            hurt = [held if held != subject.pid else self._a_worker(subject)]
        else:
            hurt = [subject.pid, *(members_of(subject.pid) if victim == "neighbour" else [])]
        if victim == "neighbour":
            os.killpg(subject.pid, sign)
        else:
            os.kill(hurt[0], sign)
        if sign == signal.SIGSTOP:
            stopped = psutil.STATUS_STOPPED
            wait_until(lambda: all(psutil.Process(pid).status() == stopped for pid in hurt), "they stop")
        elif sign == signal.SIGKILL or subject.pid not in hurt:
            wait_until(lambda: all(map(is_gone, hurt)), "they have gone")
        return hurt

    def _a_worker(self, job):
        return next(pid for pid in members_of(job.pid) if psutil.Process(pid).name() == "pt_data_worker")

    def _check_sharing(self, job, course):
        before = job.call("reused")
        wait_until(lambda: job.check_epoch(course) or job.call("reused") > before, "it shares again")

    def _check_server(self, lost):
        """There is one, and it keeps no job, connection, lock or second pool."""
        (server,) = servers_under(self._home.folder)
        assert server.pid != lost
        wait_until(lambda: not control.status(self._home).jobs, "the server has forgotten the jobs")
        wait_until(lambda: len(_files_of(server, "socket:")) == 1, "the server has only its listener")
        pools = _files_of(server, "potluck-pool")
        assert len({pool.stat().st_ino for pool in pools}) == 1
        with pools[0].open("r+b") as pool:
            query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 2 * locks.CLAIMS, 0)
            assert struct.unpack_from("h", fcntl.fcntl(pool, fcntl.F_OFD_GETLK, query)) == (fcntl.F_UNLCK,)
        assert "dropped a client: Traceback" not in self._home.path("log").read_text()

    def _end_servers(self):
        for server in servers_under(self._home.folder):
            server.kill()


def _files_of(process, kind):
    found = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if kind in os.readlink(link):
                found.append(link)
    return found

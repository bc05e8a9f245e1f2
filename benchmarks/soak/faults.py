"""The soak's faults. Each is a generator that the driver steps, so that several are under way at once."""

import contextlib
import math
import os
import random
import signal
import time
from collections.abc import Callable, Generator, Iterator

import psutil

from benchmarks.soak.jobs import Job, descendants, is_alive, send
from benchmarks.soak.memory import shared_files
from benchmarks.soak.report import SHARING_S, Record
from potluck.client.connection import ServerConnection
from potluck.client.home import Home
from potluck.protocol import messages as m

SIGNALS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "interrupted": signal.SIGINT}
VICTIMS = ("trainer", "worker", "neighbour", "server")
STOP_S = (2.5, 4.0)  # Longer than the longest stall allowed, or a job that waited would pass.
HANG_S = 30.0
_CTRL_C_AGAIN_S = 6.0
_RETURNED = 0.05  # Of the pool. A stopped worker may keep a value pinned.

Steps = Iterator[None]


def until(
    condition: Callable[[], object], since: float, most_s: float = HANG_S
) -> Generator[None, None, float]:
    """The seconds that it took, or infinity."""
    while not condition():
        if time.monotonic() > since + most_s:
            return math.inf
        yield
    return time.monotonic() - since


def pause(seconds: float) -> Steps:
    yield from until(lambda: False, time.monotonic(), seconds)


def hurt_job(job: Job, victim: str, how: str, luck: random.Random, record: Record) -> Steps:
    """A *neighbour* is all of a job's processes at once, as under a terminal or a scheduler."""
    helpers = job.helpers()
    if victim == "worker" and not helpers:
        return
    choices = {"trainer": [job.process], "neighbour": [job.process, *helpers]}
    hurt = choices.get(victim) or [luck.choice(helpers)]
    job.is_busy = True
    job.hurt.append(span := [time.monotonic(), math.inf])
    record.faults[victim, how] += 1
    send(hurt, SIGNALS[how])
    if how == "stopped":
        yield from pause(luck.uniform(*STOP_S))
        send(hurt, signal.SIGCONT)
    elif victim == "worker":
        yield from until(lambda: not is_alive(hurt[0]), span[0], STOP_S[0])
    else:
        job.is_leaving = True
        yield from _see_off(job, how, span[0], record)
    span[1], job.is_busy = time.monotonic(), False


def _see_off(job: Job, how: str, since: float, record: Record) -> Steps:
    yield from until(lambda: job.status is not None, since, _CTRL_C_AGAIN_S)
    if how == "interrupted" and job.status is None:
        record.second_interrupts += 1  # Python drops a KeyboardInterrupt that meets a finalizer or a fork.
        send([job.process], signal.SIGINT)
    took_s = yield from until(lambda: job.status is not None and not job.helpers(), since)
    (record.workers_gone_s if how == "killed" else record.interrupted_s).append(took_s)


def hurt_server(home: Home, jobs: list[Job], how: str, luck: random.Random, record: Record) -> Steps:
    if (server := find_server()) is None:
        return
    pool, since, sharing = _pool_of(server), time.monotonic(), [job for job in jobs if job.batches]
    record.faults["server", how] += 1
    send([server], SIGNALS[how])
    if how == "stopped":
        yield from pause(luck.uniform(*STOP_S))
        send([server], signal.SIGCONT)
        return
    watches = [_watch_sharing(home, server, sharing, since, record), _watch_pool(pool, since, record)]
    while watches := [watch for watch in watches if next(watch, StopIteration) is None]:
        yield


def find_server() -> psutil.Process | None:
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) != os.getsid(0) and _pool_of(process):
                return process
    return None


def _pool_of(server: psutil.Process) -> int | None:
    return next(iter(shared_files([server], "pool")), None)


def _watch_pool(inode: int | None, since: float, record: Record) -> Steps:
    def is_returned() -> bool:
        pool = shared_files(descendants(), "pool").get(inode or 0)
        return pool is None or 512 * pool.st_blocks <= _RETURNED * pool.st_size

    record.pool_returned_s.append((yield from until(is_returned, since)))


def _watch_sharing(home: Home, dead: psutil.Process, jobs: list[Job], since: float, record: Record) -> Steps:
    """Until values are reused from a new pool, and every job that has not been hurt since is using it."""
    statuses, last = _statuses(home), "the first reuse"

    def all_share() -> bool:
        nonlocal last
        if (status := next(statuses)) is None or status.server_pid == dead.pid or not status.reused:
            return False
        using = {job.pid for job in status.jobs if job.decoded or job.reused}
        excused = [job for job in jobs if job.is_leaving or job.was_victim(since, math.inf)]
        late = [job for job in jobs if job.process.pid not in using and job not in excused]
        for job in late:
            joined = any(other.pid == job.process.pid for other in status.jobs)
            last = f"{job.course}, {'joined' if joined else 'not joined'}, at its batch {job.batches}"
        return not late

    record.sharing_s.append(took_s := (yield from until(all_share, since)))
    if took_s > SHARING_S / 2:
        record.late.append(f"sharing took {took_s:.1f} s, and waited last for {last}")


def _statuses(home: Home) -> Iterator[m.Status | None]:
    """Never waits."""
    while True:
        with contextlib.suppress(OSError), contextlib.closing(ServerConnection(home)) as link:
            link.send(m.AskStatus())
            while (answer := link.receive(0)) is None:
                yield None
            yield answer[0] if isinstance(answer[0], m.Status) else None
        yield None

"""A server that is killed, stopped or of another release costs some sharing, and leaves no memory behind."""

import fcntl
import itertools
import multiprocessing
import os
import re
import signal
import threading
import time

import psutil
import pytest
import torch

import potluck
from potluck.client import control, launch
from potluck.client.job import Job
from potluck.client.store import PoolStore
from potluck.machine import fault_points
from potluck.machine.linux import discard
from potluck.machine.sizes import Size
from potluck.machine.timeouts import timeouts
from potluck.pool import cleanup
from potluck.protocol import messages as m
from tests.support.files import write_image_folder
from tests.support.neighbours import numbered_folder, small_server
from tests.support.parity import describe
from tests.support.pools import MB, allocated, fetch, key_of, open_pool, pause, servers_under, value_of
from tests.support.processes import is_gone, wait_until

MEMORY = 16 * MB


@pytest.fixture
def server(home, monkeypatch):
    monkeypatch.setattr(timeouts, "job_rejoin_s", 0)
    monkeypatch.setattr(timeouts, "worker_reconnect_s", 0)
    return small_server(home, monkeypatch, MEMORY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return numbered_folder(write_image_folder(tmp_path_factory.mktemp("images"), 8))


def kill(server):
    server.kill()
    wait_until(lambda: is_gone(server.pid), "the server is dead")


def filled(home):
    mine = Job(home, "data", Size(MEMORY))
    pool = PoolStore(ticket := mine.begin_epoch())
    assert not any(fetch(pool, number) for number in range(100))
    return mine, pool, ticket


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_job_shares_again_within_the_same_epoch_after_each_kill(home, server, folder, workers):
    def endless(cls, **how):
        sampler, generator = itertools.cycle(range(8)), torch.Generator().manual_seed(0)
        return cls(folder, 4, sampler=sampler, num_workers=workers, generator=generator, **how)

    def has_shared():
        seen.append(describe(next(batches)))
        return (status := control.status(home)) and status.jobs and status.jobs[0].reused >= 8

    torch.manual_seed(0)
    seen, batches = [], iter(endless(potluck.DataLoader))
    for _ in range(3):
        wait_until(has_shared, "the job shares through this server")
        [running] = servers_under(home.folder)
        kill(running)
    torch.manual_seed(0)
    alone = workers == "auto"
    reference = endless(potluck.DataLoader, share="none") if alone else endless(torch.utils.data.DataLoader)
    assert seen == [describe(batch) for batch in itertools.islice(reference, len(seen))]


def test_jobs_that_lose_their_server_make_one_more_and_keep_their_group(home, server):
    jobs = [Job(home, "data", Size(MEMORY)) for _ in range(20)]
    for seed, one in enumerate(jobs):
        one.begin_epoch(m.EpochBegan("all", seed=seed))
    kill(server)
    for one in reversed(jobs):
        one.count(1)
    wait_until(lambda: all(one.is_responsive() for one in jobs), "all have joined again")
    assert [(entry.share, entry.epoch) for entry in control.status(home).jobs] == [("all", 1)] * 20
    assert home.path("log").read_text().count("started") == 2
    (late := Job(home, "data", Size(MEMORY))).begin_epoch(m.EpochBegan("all", seed=99))
    assert late.round == jobs[-1].round == m.Round(0, 0)


def test_a_server_that_is_killed_while_it_starts_is_replaced(home, server, monkeypatch):
    mine, _, _ = filled(home)
    kill(server)
    for _ in range(3):
        mine.count(1)
        kill(wait_until(lambda: servers_under(home.folder), "another is starting")[0])
    wait_until(lambda: mine.count(1) or mine.is_responsive(), "the job has a server")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_old_pool_is_freed_but_for_pinned_values_though_others_still_map_it(home, server, how):
    _mine, busy, ticket = filled(home)
    idle, pool = PoolStore(ticket), open_pool(server.pid)
    pinned = {number: reader.find(key_of(number)) for number, reader in [(3, idle), (4, busy), (70, idle)]}
    busy.sweep()
    assert allocated(pool) > 100 * 50_000
    server.send_signal(how)
    wait_until(lambda: is_gone(server.pid), "the server is dead")
    busy.refresh()
    wait_until(lambda: allocated(pool) < 4 * 50_000, "the memory is returned")
    assert all(found.data == value_of(number, 50_000) for number, found in pinned.items())
    assert not any(fetch(idle, number) for number in [3, 5, 101, 101])


def test_a_pool_is_not_freed_by_a_worker_that_has_only_lost_its_connection(home, server):
    _mine, pool, _ = filled(home)
    pool._server._wire.hang_up()
    pool.refresh()
    assert all(fetch(pool, number) for number in range(100))


def test_workers_with_nothing_to_do_free_the_old_pool(server, folder):
    loader = potluck.DataLoader(folder, 4, num_workers=1, persistent_workers=True)
    list(loader)
    pool = open_pool(server.pid)
    assert allocated(pool)
    kill(server)
    wait_until(lambda: not allocated(pool), "the memory is returned")


def test_a_server_that_the_user_stops_is_not_replaced_before_the_next_epoch(home, server, caplog):
    mine, _idle, _ = filled(home)
    pool = open_pool(server.pid)
    control.stop(home)
    for _ in range(3):
        mine.count(1)
    assert (control.status(home), allocated(pool)) == (None, 0)
    [notice] = caplog.messages
    assert "was stopped" in notice
    assert mine.begin_epoch().responsive


def test_nobody_waits_out_its_timeout_for_a_paused_server(home, server, monkeypatch):
    mine, pool, _ = filled(home)
    for name in ("job_reply_s", "worker_reply_s"):
        monkeypatch.setattr(timeouts, name, 10_000)
    pause(server.pid)
    try:
        assert not any(fetch(pool, number) for number in range(100, 120))
        mine.send_order(memoryview(bytes(4 * MB)), MB)
        assert mine.next_samples(8) == b""
        assert not Job(home, "data", Size(MEMORY)).begin_epoch().responsive
        with pytest.raises(TimeoutError, match="paused"):
            control.status(home)
    finally:
        server.resume()
    wait_until(mine.is_responsive, "the server answers")
    assert mine.joins == 1


def test_another_release_has_another_server(home, server, monkeypatch):
    assert re.search(rf"-v{m.VERSION}-{potluck.__version__}\.sock$", str(home.path("sock")))
    with monkeypatch.context() as patch:
        patch.setattr("potluck.client.home.RELEASE_ID", f"v{m.VERSION}-99.0")
        assert control.status(home) is None


def test_a_job_does_not_start_the_server_of_a_release_that_was_installed_after_it_began(
    home, monkeypatch, caplog
):
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(launch, "RELEASE_ID", "v1-0.0.1")
    assert Job(home, "data", None).begin_epoch() is None
    assert str(home.path("log")) in caplog.text
    assert "changed on disk" in home.path("log").read_text()


def test_no_round_comes_twice_when_a_neighbour_brings_back_an_old_group(home, server):
    def begin(one, last):
        one.begin_epoch(m.EpochBegan("all", seed=last.seed, round=last.number + 1))
        return one.round

    ahead, behind, new = (Job(home, "data", Size(MEMORY)) for _ in range(3))
    had = [begin(ahead, m.Round(1, 0))]
    assert begin(behind, m.Round(1, 0)) == had[0]
    had.append(begin(ahead, had[-1]))
    kill(server)
    begin(new, m.Round(2, 0))
    had.append(begin(ahead, had[-1]))
    kill(servers_under(home.folder)[0])
    wait_until(lambda: behind.count(1) or behind.is_responsive(), "the slow job has founded the group")
    had += [begin(ahead, had[-1])]
    assert had == [m.Round(1, 1), m.Round(1, 2), m.Round(2, 1), m.Round(1, 3)]
    assert begin(behind, m.Round(1, 1)) == had[-1]


def test_another_threads_fork_neither_holds_up_a_launch_nor_keeps_its_lock(home, monkeypatch):
    def and_a_fork(function):
        def call(*arguments):
            result = function(*arguments)
            if threading.current_thread() is threading.main_thread():
                children.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=[20]))
                threads.append(threading.Thread(target=children[-1].start))
                threads[-1].start()
                threads[-1].join(0.1)
            return result

        return call

    children, threads = [], []
    with monkeypatch.context() as patch:
        patch.setattr(os, "pipe", and_a_fork(os.pipe))
        patch.setattr(fcntl, "flock", and_a_fork(fcntl.flock))
        patch.setitem(fault_points.hooks, "spawning the server", and_a_fork(len))
        assert launch.launch(home, MEMORY, "")
    for thread in threads:
        thread.join()
    try:
        assert [child.is_alive() for child in children] == [True] * 3
        kill(psutil.Process(control.status(home).server_pid))
        wait_until(lambda: launch.launch(home, MEMORY, ""), "another server can start", 10)
    finally:
        for child in children:
            child.kill()
            child.join()


@pytest.mark.parametrize("notice", [PoolStore.refresh, PoolStore.sweep])
def test_no_worker_waits_for_a_large_pool_to_be_freed(home, server, monkeypatch, notice):
    def slowly(fd, start, end):
        assert end - start <= 1 << 20
        waited.append(allowed.wait(10))
        discard(fd, start, end)

    _mine, worker, _ = filled(home)
    pool, allowed, waited = open_pool(server.pid), threading.Event(), []
    monkeypatch.setattr(cleanup, "_PIECE", 1 << 20)
    monkeypatch.setattr(timeouts, "pool_clear_s", 0)
    monkeypatch.setattr(cleanup, "discard", slowly)
    kill(server)
    notice(worker)
    allowed.set()
    wait_until(lambda: not allocated(pool), "the memory is returned")
    assert all(waited)

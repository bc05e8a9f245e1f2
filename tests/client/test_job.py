import contextlib
import re
import sys
from pathlib import Path

import psutil
import pytest

from potluck.client import control
from potluck.client.home import Home
from potluck.client.job import Job
from potluck.machine.sizes import Size
from potluck.machine.timeouts import timeouts
from tests.support.pools import MB, pause, servers_under
from tests.support.processes import is_gone, run_script, start_script, wait_until


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine must not pass for a paused server."""
    monkeypatch.setattr(timeouts, "job_reply_s", 30)


def joined(home, memory=10 * MB):
    new = Job(home, "data", memory and Size(memory))
    assert new.begin_epoch().responsive
    return new


def test_twenty_jobs_that_start_at_once_make_one_server(home):
    source = """
        from potluck.client import job
        from potluck.client.home import Home
        from potluck.machine.timeouts import timeouts
        timeouts.job_reply_s = 60
        mine = job.Job(Home.from_environment(), "data", None)
        print(flush=True)
        input()
        print(mine.begin_epoch().responsive, flush=True)
        input()
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(start_script(source)) for _ in range(20)]
        for process in jobs:
            stack.callback(process.kill)
            process.stdout.readline()
        for process in jobs:
            print(file=process.stdin, flush=True)
        assert [process.stdout.readline() for process in jobs] == ["True\n"] * 20
        status = control.status(home)
        assert {entry.pid for entry in status.jobs} == {process.pid for process in jobs}
        assert [server.pid for server in servers_under(home.folder)] == [status.server_pid]
        assert home.path("log").read_text().count("started") == 1
    wait_until(lambda: not control.status(home).jobs, "the killed jobs have left")


@pytest.mark.parametrize("name", ["with spaces/and 'quotes' é", "/".join(["long" * 20] * 4), "caf\udce9"])
def test_any_path_can_be_a_home(tmp_path, name, caplog):
    home = Home(tmp_path / name)
    try:
        mine = joined(home)
        mine.count(7)
        wait_until(lambda: control.status(home).jobs[0].samples == 7, "the samples are counted")
    finally:
        control.stop(home)
    assert home.folder.stat().st_mode & 0o777 == 0o700
    assert not home.path("sock").exists()
    assert not caplog.messages


def test_a_job_with_no_standard_streams_shares_and_cannot_print_into_the_pool(home):
    run_script("""
        import os
        from potluck.client import job, store
        from potluck.client.home import Home
        from potluck.machine.timeouts import timeouts
        timeouts.job_reply_s = timeouts.worker_reply_s = 30
        os.closerange(0, 3)
        mine = job.Job(Home.from_environment(), "data", None)
        pool = store.PoolStore(mine.begin_epoch())
        pool.find_or_claim(bytes(16), 1, 0)
        assert pool.would_take(bytes(16), 1)
        assert not any("potluck-pool" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(3))
    """)
    assert home.path("log").read_text().count("started") == 1


def test_short_epochs_with_no_use_for_the_pool_are_reported_in_bulk(home, monkeypatch):
    def seen():
        [entry] = control.status(home).jobs
        return entry.epoch, entry.samples

    monkeypatch.setattr(timeouts, "job_report_s", 10_000)
    mine = joined(home)
    for _ in range(19):
        assert mine.begin_epoch(was_idle=True).responsive
        mine.count(1)
        mine.finish_epoch()
    wait_until(lambda: seen() == (5, 4), "the first few are counted")
    mine.begin_epoch(was_idle=False)
    mine.finish_epoch()
    wait_until(lambda: seen() == (21, 19), "all are counted")


def test_any_command_line_can_be_reported(home, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["caf\udce9.py", Path("data"), "x" * 2_000_000])
    mine = joined(home)
    assert control.status(home).jobs[0].command.startswith("'caf?.py' data xxx")
    mine.finish_epoch()


def test_a_new_pool_size_applies_once_no_job_is_running(home, caplog):
    jobs = [joined(home, 10 * MB), joined(home, None), joined(home, 10 * MB)]
    assert not caplog.messages
    jobs += [joined(home, 20 * MB), joined(home, 20 * MB)]
    [notice] = caplog.messages
    assert re.search(r"pool of 10 MB.*POTLUCK_MEMORY", notice)
    assert control.status(home).pool_bytes == 10 * MB
    jobs.clear()
    wait_until(lambda: not control.status(home).jobs, "the jobs have left")
    jobs.append(joined(home, 20 * MB))
    assert control.status(home).pool_bytes == 20 * MB


def test_a_pool_larger_than_the_memory_is_cut_down(home, caplog):
    joined(home, 10**15)
    assert control.status(home).pool_bytes < psutil.virtual_memory().total
    assert "POTLUCK_MEMORY asks for" in caplog.text


@pytest.mark.parametrize(
    ("interpreter", "reason"),
    [
        (None, "no Python"),
        ("", "No such file"),
        ("exit 1", "see .*log"),
        ("exec sleep 100", "did not start in"),
    ],
)
def test_a_server_that_cannot_start_costs_one_notice(
    home, tmp_path, monkeypatch, caplog, interpreter, reason
):
    program = tmp_path / "python"
    if interpreter:
        program.write_text(f"#!/bin/sh\n{interpreter}\n")
        program.chmod(0o700)
    if interpreter and "sleep" in interpreter:
        monkeypatch.setattr(timeouts, "server_start_s", 0.2)
    monkeypatch.setattr(sys, "executable", None if interpreter is None else str(program))
    assert [Job(home, "data", None).begin_epoch() for _ in range(2)] == [None, None]
    [notice] = caplog.messages
    assert re.search(f"{reason}.*runs alone", notice)


def test_a_server_that_died_between_epochs_is_replaced_quietly(home, caplog):
    mine, old = joined(home), control.status(home).server_pid
    psutil.Process(old).kill()
    wait_until(lambda: is_gone(old), "the server is dead")
    assert control.status(home) is None
    assert mine.begin_epoch().responsive
    assert control.status(home).server_pid != old
    assert not caplog.messages


def test_a_paused_server_is_waited_for_once_and_used_again_when_it_resumes(home, monkeypatch, caplog):
    mine, server = joined(home), psutil.Process(control.status(home).server_pid)
    pause(server.pid)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(timeouts, "job_reply_s", 0.1)
            assert not mine.begin_epoch().responsive
        with monkeypatch.context() as patch:
            patch.setattr(timeouts, "job_reply_s", 10_000)
            assert not mine.begin_epoch().responsive
            for _ in range(10_000):
                mine.finish_epoch()
    finally:
        server.resume()
    wait_until(lambda: mine.begin_epoch().responsive, "the job has heard from the server")
    [notice] = caplog.messages
    assert "may be paused" in notice

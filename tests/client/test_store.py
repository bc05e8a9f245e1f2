import errno
import os

import pytest

from potluck.client import control, job, store
from potluck.client.store import PoolStore
from potluck.machine.sizes import Size
from potluck.machine.timeouts import timeouts
from potluck.protocol.messages import Report
from tests.support.pools import MB, fetch, key_of, pause, pool_memory_in_use, start_server, value_of
from tests.support.processes import is_gone, wait_until

MEMORY = 8 * MB


@pytest.fixture
def server(home, monkeypatch):
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)
    return start_server(home, MEMORY)


@pytest.fixture
def mine(home, server):
    return job.Job(home, "data", Size(MEMORY))


def test_a_worker_waits_for_a_claimed_value(mine, monkeypatch):
    first, second = PoolStore(ticket := mine.begin_epoch()), PoolStore(ticket)
    assert first.find_or_claim(key_of(1), 10, 1) is None
    monkeypatch.setattr(store.time, "sleep", lambda _: first.publish(key_of(1), value_of(1, 10)))
    assert second.find_or_claim(key_of(1), 10, 30).data == value_of(1, 10)


def test_a_claim_that_is_never_honoured_only_delays_the_others(mine):
    first, second = PoolStore(ticket := mine.begin_epoch()), PoolStore(ticket)
    assert first.find_or_claim(key_of(1), 10, 1) is None
    assert [fetch(second, 1), fetch(second, 1)] == [False, True]


@pytest.mark.parametrize("size", [100, 50_000, 1_900_000, 3 * MB])
def test_the_pools_real_memory_stays_inside_its_size(home, server, mine, size):
    other = job.Job(home, "data", Size(MEMORY))
    pools = [PoolStore(mine.begin_epoch()), PoolStore(other.begin_epoch())]
    for number in range(min(3 * MEMORY // size, 2000)):
        fetch(pools[number % 2], number, size)
    assert pool_memory_in_use(server.pid) <= MEMORY
    assert fetch(pools[0], 0, size) == (size < MEMORY / 4)


def test_a_new_dataset_takes_over_the_pool_when_the_old_ones_job_has_left(home, server):
    for dataset in ("old", "new"):
        mine = job.Job(home, dataset, Size(MEMORY))
        pool = PoolStore(mine.begin_epoch())
        found = [sum(fetch(pool, (dataset, number)) for number in range(200)) for _ in range(2)]
        assert found[0] == 0
        assert found[1] > 0.8 * MEMORY / 50_000
        pool.close()
        del mine


def test_values_that_a_job_has_stopped_reading_are_replaced(mine):
    found = []
    for version in (1, 2, 2, 2):
        pool = PoolStore(mine.begin_epoch())
        found.append(sum(fetch(pool, (version, number)) for number in range(200)))
        pool.close()
        mine.finish_epoch()
    assert found[-1] > 0.8 * MEMORY / 50_000


def test_a_pinned_value_outlives_the_server(server, mine):
    pool = PoolStore(mine.begin_epoch())
    fetch(pool, 1)
    found = pool.find_or_claim(key_of(1), 50_000, 0)
    server.kill()
    wait_until(lambda: is_gone(server.pid), "the server is dead")
    pool.report(Report(decoded=1, reused=1))
    assert not fetch(pool, 1)
    assert found.data == value_of(1, 50_000)


def test_a_worker_reads_on_while_the_server_is_paused_and_publishes_again_afterwards(
    server, mine, monkeypatch
):
    pool = PoolStore(mine.begin_epoch())
    fetch(pool, 0)
    pause(server.pid)
    try:
        monkeypatch.setattr(timeouts, "worker_reply_s", 0.1)
        assert not any(fetch(pool, number) for number in range(1, 50))
        assert [fetch(pool, 0), fetch(pool, 49)] == [True, False]
    finally:
        server.resume()
    wait_until(lambda: fetch(pool, 49), "the value is published")


def test_a_lack_of_memory_while_publishing_is_told_by_the_job_alone(home, mine, monkeypatch, caplog):
    def no_memory(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    ticket = mine.begin_epoch()
    monkeypatch.setattr(os, "pwrite", no_memory)
    assert not any(fetch(PoolStore(ticket), 1) for _ in range(3))
    assert not caplog.messages
    mine.finish_epoch()
    [notice] = caplog.messages
    assert "can't use the pool" in notice
    assert control.status(home).pool_used_bytes == 0

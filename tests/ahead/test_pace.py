"""How many reads run at once, on simulated storage."""

import random

import pytest

from potluck.ahead.pace import FEWEST, MOST, Pace


def run(paces, seconds_of, reads=2000, is_late=lambda depth: True):
    noise, depths = random.Random(0), []
    for _ in range(reads):
        depths.append(total := sum(pace.depth for pace in paces))
        for pace in paces:
            pace.record(seconds_of(total) * noise.lognormvariate(0, 0.2), pace.depth, is_late(pace.depth))
    return max(depths[reads // 2 :])


def test_it_soon_reaches_the_most_where_that_is_free():
    assert run([pace := Pace()], lambda _: 0.01, reads=100) == MOST
    assert not pace.is_queueing


def test_it_grows_only_while_the_worker_waits():
    assert run([Pace()], lambda _: 0.01, is_late=lambda depth: depth < 8) == 8


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("served", [1, 8])
def test_it_backs_off_where_reads_only_queue(workers, served):
    paces = [Pace() for _ in range(workers)]
    assert run(paces, lambda total: 0.01 * max(1, total / served)) <= 4 * max(served, workers * FEWEST)


def test_it_follows_storage_that_changes():
    run([pace := Pace()], lambda _: 0.01)
    assert run([pace], lambda total: 0.01 * total, reads=400) <= 4 * FEWEST
    assert run([pace], lambda _: 0.2) == MOST

import itertools
import random

import pytest

from potluck.tuning.trials.rounds import RoundTimer


def arrivals(workers, prefetch, batch_s, startup_s=0.0):
    """When a trainer that never pauses gets each batch, in order, from workers that take turns."""
    free, taken = [startup_s] * workers, []
    for number in itertools.count():
        asked = taken[number - workers * prefetch] if number >= workers * prefetch else 0
        free[number % workers] = max(free[number % workers], asked) + batch_s(number)
        taken.append(max(free[number % workers], taken[-1] if taken else 0) + 1e-5)
        yield taken[-1]


def timed(workers, prefetch, times, seconds=0.75):
    watch = RoundTimer(workers, prefetch, seconds)
    return watch, next(now for now in times if watch.tick(now, 10, 0))


@pytest.mark.parametrize("batch_s", [0.01, 0.3, 0.7, 5.0])
@pytest.mark.parametrize("workers", [1, 3, 24, 128])
def test_bursts_and_start_up_leave_the_rate_alone(workers, batch_s):
    watch, _ = timed(workers, 2, arrivals(workers, 2, lambda _: batch_s, startup_s=4))
    assert watch.rate()[0] == pytest.approx(10 * workers / batch_s, rel=0.002)
    assert watch.startup_s == pytest.approx(4 + batch_s, abs=0.001)


def test_batches_that_piled_up_behind_a_slow_start_are_not_timed():
    times = itertools.chain([2 + n * 1e-4 for n in range(16)], (2 + 0.05 * n for n in itertools.count(1)))
    watch, _ = timed(2, 8, times)
    assert watch.rate()[0] == pytest.approx(200, rel=0.01)


def test_workers_that_are_slow_at_first_are_timed_once_they_are_warm():
    watch, _ = timed(4, 2, arrivals(4, 2, lambda number: 0.2 if number < 16 else 0.05))
    assert watch.rate()[0] == pytest.approx(800, rel=0.01)


def test_long_rounds_are_timed_once():
    _, ended = timed(4, 2, arrivals(4, 2, lambda _: 5.0))
    assert ended < 10.1


def test_an_unsteady_rate_is_timed_for_longer_and_has_a_spread():
    generator = random.Random(0)
    steady, steady_end = timed(2, 1, arrivals(2, 1, lambda _: 0.01))
    uneven, uneven_end = timed(2, 1, arrivals(2, 1, lambda _: 0.1 if generator.random() < 0.05 else 0.01))
    assert steady_end < 1 < 1.5 < uneven_end
    assert steady.rate()[1] < 0.001 * steady.rate()[0]
    assert uneven.rate()[1] > 0.02 * uneven.rate()[0]

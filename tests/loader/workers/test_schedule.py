import itertools
import random
from collections import deque

import pytest

from potluck.loader.workers.schedule import Schedule


def run(lengths, prefetch, in_order, generator):
    """An epoch of streams whose workers reply at random times. Returns each batch's worker and position."""
    schedule = Schedule(range(len(lengths)), prefetch * len(lengths), in_order)
    queues, made, tasks, taken = [deque() for _ in lengths], [0] * len(lengths), itertools.count(), []

    def assign():
        if (worker := schedule.assign(task := next(tasks))) is not None:
            assert made[worker] <= lengths[worker], "a worker whose stream has ended got a task"
            queues[worker].append(task)

    for _ in range(prefetch * len(lengths)):
        assign()
    while not schedule.idle:
        if (result := schedule.take()) is not None:
            taken.append(result)
            assign()
            continue
        worker = generator.choice([worker for worker, queue in enumerate(queues) if queue])
        task = queues[worker].popleft()
        made[worker] += 1
        if made[worker] <= lengths[worker]:
            schedule.complete(task, (worker, made[worker] - 1))
        else:
            queues[worker].clear()
            assert schedule.end_stream(task)
            assign()
    return taken


@pytest.mark.parametrize("in_order", [True, False])
def test_every_batch_comes_once_and_in_turn_whatever_the_timing(in_order):
    for seed in range(500):
        generator = random.Random(seed)
        lengths = [generator.randrange(12) for _ in range(generator.randint(1, 5))]
        taken = run(lengths, generator.randint(1, 4), in_order, generator)
        in_turn = [(w, n) for n in range(12) for w, length in enumerate(lengths) if n < length]
        assert (taken if in_order else sorted(taken, key=lambda pair: pair[::-1])) == in_turn, seed


def test_answers_from_an_earlier_epoch_are_ignored():
    schedule = Schedule([0, 1], 4, in_order=False)
    assert schedule.assign(10) == 0
    schedule.complete(3, "old")
    assert not schedule.end_stream(4)
    assert schedule.take() is None
    assert schedule.assign(11) == 1

import gc
import random
import weakref
from unittest import mock

import numpy as np
import pytest

from benchmarks.simulation import PACES, Simulation, rank_correlation
from potluck.server import order as order_module
from potluck.server.order import MOST_JOBS, SharedOrder

SIZE = 120


def shuffled(samples, *seed):
    return np.random.default_rng(seed).permutation(samples).astype(np.int32)


def with_bit(table, bit):
    return set(np.flatnonzero(table & table.dtype.type(bit)).tolist())


def check(order, epochs, left):
    assert order._jobs.keys() == left.keys()
    assert not (order._members & ~order._members.dtype.type(sum(j.bit for j in order._jobs.values()))).any()
    for name, job in order._jobs.items():
        assert with_bit(order._members, job.bit) == epochs[name]
        assert with_bit(order._needs, job.bit) == left[name]
        assert job.left == len(left[name])
        assert left[name].isdisjoint(job.order[: job.floor].tolist())
        assert len(job.offers) <= order_module._MOST_CLASSES
        assert all(len(offers) <= order_module.LONGEST_WINDOW for offers in job.offers.values())


@pytest.mark.parametrize(("seed", "jobs"), [(0, 2), (1, 3), (2, 5), (3, 12), (4, 40)])
def test_any_history_gives_each_epoch_exactly_its_samples(seed, jobs, monkeypatch):
    for name, value in {"_CHUNK": 4, "_CHUNKS_A_BATCH": 3, "_MOST_CLASSES": 12, "LONGEST_WINDOW": 40}.items():
        monkeypatch.setattr(order_module, name, value)
    chance, order, epochs, left, finished = random.Random(seed), SharedOrder(SIZE), {}, {}, 0
    speeds = [1] * jobs
    for step in range(1500):
        name, event = str(chance.choices(range(jobs), speeds)[0]), chance.random()
        if event < 0.02:
            speeds = [1] + [chance.choice([0, 0.25, 1, 1]) for _ in range(jobs - 1)]
        elif event < 0.04:
            order.leave(name)
            left.pop(name, None)
        elif event < 0.06 or not left.get(name):
            part = chance.sample(range(SIZE), chance.randrange(SIZE))
            samples = chance.choice([range(SIZE), range(SIZE), range(60), epochs.get(name, part), part])
            epochs[name], left[name] = set(samples), set(samples)
            order.begin(name, shuffled(list(samples), seed, step))
        else:
            count = chance.choice([1, 7, 16, 50])
            batch = order.take(name, count, chance.choice([None, 0, 5, 30, 30, 1000]))
            assert len(batch) == len(set(batch) & left[name]) == min(count, len(left[name]))
            left[name] -= set(batch)
            finished += not left[name]
        check(order, epochs, left)
    assert finished > 50


@pytest.mark.parametrize("case", [case for case in PACES if case != "alone"])
def test_jobs_at_any_pace_decode_little_more_than_the_fastest_needs(case):
    outcome = Simulation(5000, pooled=500, batch_size=20).run(PACES[case], epochs=6)
    assert outcome.decoded <= 1.25 * outcome.samples[0]
    assert sum(outcome.samples) > 1.5 * outcome.samples[0]
    assert len(outcome.epochs[0]) == 6
    assert all(np.array_equal(np.sort(epoch), np.arange(5000)) for job in outcome.epochs for epoch in job)


def test_jobs_that_start_together_get_a_fresh_order_each_epoch():
    epochs = Simulation(5000, pooled=500, batch_size=20).run(PACES["three together"], epochs=2).epochs
    assert abs(rank_correlation(*epochs[0])) < 0.1
    assert rank_correlation(epochs[0][0], epochs[1][0]) > 0.9


@pytest.mark.parametrize(("names", "window"), [("a", 50), ("ab", None)], ids=["alone", "everything fits"])
def test_with_nothing_to_gain_jobs_keep_their_own_orders(names, window):
    order, own = SharedOrder(SIZE), {name: shuffled(SIZE, ord(name)) for name in names}
    for name in names:
        order.begin(name, own[name])
    for start in range(0, SIZE, 10):
        assert all(order.take(name, 10, window) == own[name][start : start + 10].tolist() for name in names)


@pytest.mark.parametrize(
    ("samples", "is_shard", "kept"),
    [
        (range(60, SIZE), False, False),
        (range(SIZE), False, False),
        (range(2, 62), False, True),
        (range(0, SIZE, 2), True, True),
    ],
    ids=["other labels", "more labels", "another last batch", "another shard"],
)
def test_what_a_neighbour_left_in_the_window_does_not_come_all_in_a_row(samples, is_shard, kept):
    order = SharedOrder(SIZE)
    order.begin("a", shuffled(SIZE, 0))
    order.begin("b", shuffled(60, 1))
    order.take("b", 60, SIZE)
    order.begin("b", shuffled(samples, 2), is_shard)
    clock = order.clock
    order.take("a", 30, SIZE)
    assert (order.clock - clock < 30) == kept


def test_a_stalled_neighbour_does_not_give_every_epoch_its_order():
    order, epochs = SharedOrder(2000), []
    order.begin("stalled", shuffled(2000, 99))
    order.take("stalled", 50, 40)
    for epoch in range(2):
        order.begin("a", shuffled(2000, epoch))
        epochs.append(np.concatenate([order.take("a", 10, 40) for _ in range(200)]))
    assert abs(rank_correlation(*epochs)) < 0.1


@pytest.mark.parametrize("samples", [[0, 0], [-1], [SIZE]])
def test_an_order_that_repeats_or_is_out_of_range_changes_nothing(samples):
    order = SharedOrder(SIZE)
    order.begin("a", shuffled(SIZE, 0))
    with pytest.raises(ValueError, match="sample"):
        order.begin("b", np.array(samples, np.int32))
    check(order, {"a": set(range(SIZE))}, {"a": set(range(SIZE))})


def test_the_most_jobs_all_follow_one_order():
    order, names = SharedOrder(SIZE), [str(number) for number in range(MOST_JOBS)]
    for name in names:
        order.begin(name, shuffled(SIZE, int(name)))
    with pytest.raises(ValueError, match="at most 64"):
        order.begin("another", shuffled(SIZE, 0))
    assert len({frozenset(order.take(name, 10, 50)) for name in names}) == 1


def test_a_last_epochs_order_is_freed_at_once():
    order, orders = SharedOrder(SIZE), []
    gc.disable()
    try:
        for seed, name in enumerate("abab"):
            orders.append(weakref.ref(samples := shuffled(SIZE, seed)))
            order.begin(name, samples)
            order.take(name, SIZE - 10, 50)
        del samples
        order.leave("b")
        assert [reference() is not None for reference in orders] == [False, False, True, False]
    finally:
        gc.enable()


def test_nearly_as_many_classes_as_samples_cost_neither_endless_memory_nor_long_searches(monkeypatch):
    monkeypatch.setattr(order_module, "_MOST_CLASSES", 100)
    monkeypatch.setattr(order_module, "_CHUNK", 16)
    order, names = SharedOrder(20_000), [str(number) for number in range(12)]
    for name in names:
        order.begin(name, shuffled(20_000, int(name))[:10_000])
    with mock.patch.object(order, "_search_chunk", wraps=order._search_chunk) as search:
        for name in names * 20:
            search.reset_mock()
            assert len(order.take(name, 20, 5000)) == 20
            assert search.call_count <= 100
    assert all(len(job.offers) == 100 and len(job.scans) <= 200 for job in order._jobs.values())

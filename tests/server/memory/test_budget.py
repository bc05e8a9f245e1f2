import random

import pytest

from potluck.server.memory.budget import NARROWEST_WINDOW, QUIET_S, WIDEST_WINDOW, Budget, Segment
from potluck.server.memory.space import FreeRanges


def full_budget(jobs, **held):
    """A pool of 64 segments of size 1. `jobs` gives each job's dataset."""
    budget = Budget(64)
    for job, dataset in enumerate(jobs):
        budget.join(job, dataset, 0)
    for dataset, count in held.items():
        for _ in range(count):
            budget.add(Segment(0, 1, 1, dataset, sealed=True, read_at=1))
    return budget


def ask(budget, dataset, now=2, read_share=0.0):
    """Put one new segment in the place of the best victim, which is returned."""
    if victim := next(budget.victims(dataset, 1, now), None):
        victim.read_share = read_share
        budget.recycle(victim, dataset, now)
        budget.add(Segment(0, 1, 1, dataset, sealed=True, read_at=now))
    return victim


def test_a_lone_job_keeps_what_entered_first():
    assert ask(full_budget("a", a=64), "a") is None


def test_a_dataset_that_no_job_reads_yields_everything():
    budget = full_budget("ab", a=64)
    budget.leave(0)
    assert [ask(budget, "b").dataset for _ in range(64)] == ["a"] * 64
    assert ask(budget, "b") is None


@pytest.mark.parametrize(("active", "left"), [(True, 32), (False, 0)])
def test_a_quiet_job_loses_its_share(active, left):
    budget = full_budget("ab", a=64)
    for job in [0, 1] if active else [1]:
        budget.record_activity(job, QUIET_S)
    while ask(budget, "b", QUIET_S + 1):
        pass
    assert len(budget.segments("a")) == left


def test_datasets_settle_at_fair_shares():
    budget = full_budget("abcd", a=50, b=14)
    moves = [ask(budget, dataset) for _ in range(64) for dataset in "abcd"]
    assert [len(budget.segments(dataset)) for dataset in "abcd"] == [16] * 4
    assert sum(map(bool, moves)) == 34


def test_a_segment_with_a_writer_is_never_a_victim():
    budget = full_budget("bb")
    for dataset in "ab":
        budget.add(Segment(0, 32, 1, dataset))
    assert ask(budget, "b") is None


def test_jobs_on_one_dataset_recycle_a_window_in_order_and_keep_the_rest():
    budget = full_budget("aa", a=64)
    first = list(budget.segments("a"))
    victims = [ask(budget, "a", read_share=1) for _ in range(200)]
    assert victims[:32] == first[32:]
    assert budget.segments("a")[:32] == first[:32]


def test_the_window_narrows_while_unread_and_widens_while_read_or_when_a_job_joins():
    budget = full_budget("aa", a=64)

    def window_after(read_share):
        for _ in range(100):
            ask(budget, "a", read_share=read_share)
        return 1 - budget.segments("a").index(next(budget.victims("a", 1, 2))) / 64

    assert [window_after(share) for share in (0.3, 1, 0.3)] == [
        NARROWEST_WINDOW,
        WIDEST_WINDOW,
        NARROWEST_WINDOW,
    ]
    budget.join(2, "a", 2)
    assert next(budget.victims("a", 1, 2)) is budget.segments("a")[32]


def test_a_window_that_nobody_reads_closes_until_the_next_epoch():
    budget = full_budget("aa", a=64)
    for _ in range(2):
        assert 0 < sum(ask(budget, "a", read_share=0) is not None for _ in range(200)) < 100
        assert list(budget.victims("a", 1, 2)) == []
        budget.begin_epoch(0, 2)


def test_values_give_way_to_notes_up_to_half_and_notes_are_in_no_window():
    budget = full_budget("aa", a=64)
    while victim := next(budget.victims("a", 1, 2, for_notes=True), None):
        victim.holds_notes = True
    assert [segment.holds_notes for segment in budget.segments("a")] == [False] * 32 + [True] * 32
    assert not any(victim.holds_notes for victim in budget.victims("a", 1, 2))


def test_what_a_whole_epoch_did_not_read_gives_way():
    budget = full_budget("a", a=64)
    unread, *read = budget.segments("a")
    budget.begin_epoch(0, 10)
    for segment in read:
        budget.record_reads(segment, 0.1, 11)
    assert ask(budget, "a", 11) is None
    budget.finish_epoch(0, 12)
    assert [ask(budget, "a", 13), ask(budget, "a", 13)] == [unread, None]


def test_nothing_is_stale_until_every_job_has_been_through_an_epoch():
    budget, stale = full_budget("aa", a=64), []
    for job in (0, 1):
        budget.begin_epoch(job, 10)
        budget.finish_epoch(job, 12)
        stale.append(sum(segment.stale for segment in budget.segments("a")))
    assert stale == [0, 64]


@pytest.mark.parametrize(("ticks", "kept"), [(1, 0), (0, 32)], ids=["shared order", "which has stopped"])
def test_the_kept_set_yields_to_the_window_only_while_shared_order_needs_it(ticks, kept):
    budget = full_budget("aa", a=64)
    first, turnover = list(budget.segments("a")), budget.turnover("a")
    turnover.lifetime = 100
    for _ in range(200):
        turnover.clock += ticks
        ask(budget, "a", read_share=1)
    assert sum(segment in first for segment in budget.segments("a")) == kept


def test_new_jobs_get_a_window_in_a_pool_that_earlier_ones_filled():
    budget = full_budget("a")
    budget.turnover("a").clock = 10_000
    for _ in range(64):
        budget.add(Segment(0, 1, 1, "a", sealed=True))
    budget.leave(0)
    for job in (1, 2):
        budget.join(job, "a", 1)
    turnover = budget.turnover("a")
    turnover.clock += 10
    assert ask(budget, "a")
    assert turnover.clock - turnover.gone_until == 10


def check(budget):
    assert sum(dataset.held for dataset in budget._datasets.values()) <= budget.capacity
    assert all(d.segments and NARROWEST_WINDOW <= d.window <= 1 for d in budget._datasets.values())
    for name, turnover in budget._turnovers.items():
        assert all(
            clock <= turnover.clock
            for clock in (turnover.gone_until, *(s.clock for s in budget.segments(name)))
        )


def check_victim(budget, victim, dataset, readers):
    held = len(budget.segments(victim.dataset))
    assert victim.sealed
    if not victim.stale and victim.dataset in readers:
        own = victim.dataset == dataset
        assert readers.count(dataset) > 1 if own else held > budget.capacity // len(set(readers))


@pytest.mark.parametrize("seed", range(4))
def test_in_any_history_only_what_should_yield_does(seed):
    chance, budget, jobs, active_at, now, victims = random.Random(seed), Budget(64), {}, {}, 0.0, 0
    for _ in range(3000):
        job, event = chance.randrange(5), chance.random()
        now += QUIET_S if chance.random() < 0.02 else 1
        active_at[job] = now
        budget.record_activity(job, now)
        if job not in jobs:
            jobs[job] = chance.choice("aabc")
            budget.join(job, jobs[job], now)
        elif event < 0.03:
            budget.leave(job)
            del jobs[job]
        elif event < 0.1:
            chance.choice([budget.begin_epoch, budget.finish_epoch])(job, now)
        elif event < 0.3:
            for segment in budget.segments(jobs[job]):
                segment.sealed = True
                budget.record_reads(segment, chance.choice([0, 0.2, 1]), now)
        else:
            dataset, turnover = jobs[job], budget.turnover(jobs[job])
            turnover.clock, turnover.lifetime = turnover.clock + chance.randrange(3), chance.choice([0, 20])
            if sum(len(budget.segments(name)) for name in "abc") == 64:
                if (victim := next(budget.victims(dataset, 1, now), None)) is None:
                    budget.record_refusal(dataset, now)
                    continue
                check_victim(budget, victim, dataset, [jobs[j] for j in jobs if now - active_at[j] < QUIET_S])
                budget.recycle(victim, dataset, now)
                victims += 1
            budget.add(Segment(0, 1, 1, dataset, sealed=chance.random() < 0.8, read_at=now))
        check(budget)
    assert victims > 500


def test_holes_join_their_neighbours():
    holes = FreeRanges(0, 0)
    for start in (10, 30, 50, 20):
        holes.add(start, start + 10)
    assert (holes.ranges(), holes.largest(), holes.total) == ([(10, 40), (50, 60)], (10, 30), 40)

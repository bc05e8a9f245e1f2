"""Who makes which sample, and how many actors a job borrows, in simulation."""

import math
import random

import pytest

from potluck.cluster.borrowing import Borrowing
from potluck.cluster.relay import routing

NAMES = list(range(20_000))


def owners(weights, names=NAMES):
    return {
        names[position]: node
        for node, positions in routing.route(names, weights).items()
        for position in positions
    }


def test_samples_go_to_nodes_by_weight_whatever_their_batch():
    weights = {"a": 1, "b": 2, "c": 5}
    found = owners(weights)
    for node, weight in weights.items():
        assert list(found.values()).count(node) == pytest.approx(len(NAMES) * weight / 8, rel=0.05)
    some = random.Random(0).sample(NAMES, 100)
    scaled = {node: 3 * weights[node] for node in "cab"}
    assert owners(scaled, some) == {name: found[name] for name in some}
    assert len(owners(weights, [0, 2**64 - 1])) == 2


def test_a_node_that_goes_or_gains_weight_moves_only_its_own_samples():
    before = owners({"a": 1, "b": 1, "c": 1})
    for weights in ({"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 4}):
        moves = {(before[name], node) for name, node in owners(weights).items() if node != before[name]}
        assert moves
        assert all("c" in move for move in moves)


def test_jobs_on_equal_nodes_agree_unless_one_is_far_from_its_nodes_weight():
    on_a = {"a": routing.own_weight(3.4, 8, 4, 8), "b": 4}
    on_b = {"a": 2, "b": routing.own_weight(2.3, 8, 2, 8)}
    assert owners(on_a) == owners(on_b)
    assert routing.own_weight(1.0, 8, 4, 8) == routing.own_weight(1.0, 0, 4, 8) == 1.0


def test_jobs_divide_a_node_equally_except_for_what_one_does_not_want():
    assert [routing.allowance(12, others) for others in ([], [12], [2], [12, 6], [1] * 20)] == [
        12,
        6,
        10,
        4,
        1,
    ]
    assert routing.spread(5, {"a": 8, "b": 8, "c": 16}) == {"a": 2, "b": 2, "c": 3}
    assert routing.spread(99, {"a": 2, "b": 3}) == {"a": 2, "b": 3}
    assert routing.spread(1, {"b": 8, "a": 8}) == {"a": 1}
    assert routing.spread(0, {}) == routing.spread(3, {}) == {}


class Simulation:
    """Local workers, actors that take three seconds to start, and a trainer."""

    def __init__(self, workers=4, available=64, cost_s=0.01, demand=1000, handling_s=0.0002):
        vars(self).update(locals())
        self.borrowing, self.noise, self.asked = Borrowing(), random.Random(0), [0, 0, 0]

    def run(self, seconds):
        for _ in range(seconds):
            self.asked = [*self.asked[1:], self.borrowing.actors]
            ready = min(*self.asked, self.available)
            away = ready / (ready + self.borrowing.own_weight)
            cost_s = self.cost_s * self.noise.uniform(0.93, 1.07)
            local_s = (1 - away) * cost_s + away * self.handling_s
            rate = min(self.demand, self.workers / local_s, ready / (away * cost_s) if ready else math.inf)
            vars(self.borrowing.window).update(
                elapsed_s=1,
                waited_s=1 - rate / self.demand,
                batches=10,
                delivered=rate,
                local_samples=rate * (1 - away),
                local_busy_s=rate * local_s,
                remote_samples=rate * away,
                remote_busy_s=rate * away * cost_s,
            )
            self.borrowing.decide(self.workers, ready, self.available)
        return rate


def test_nothing_is_borrowed_while_the_local_workers_keep_up():
    simulation = Simulation(demand=350)
    assert simulation.run(60) == 350
    assert simulation.borrowing.actors == 0


@pytest.mark.parametrize("demand", [500, 1000, 4000])
def test_it_borrows_about_what_feeds_the_trainer_and_gives_it_back(demand):
    simulation = Simulation(demand=demand)
    assert simulation.run(60) >= 0.95 * demand
    assert simulation.borrowing.actors <= 1.4 * demand * simulation.cost_s - simulation.workers + 1
    simulation.demand = 200
    assert simulation.run(40) == 200
    assert simulation.borrowing.actors == 0


def test_a_trainer_that_is_never_fed_gets_all_and_both_sides_stay_busy():
    simulation = Simulation(demand=10**6, available=12)
    assert simulation.run(40) > 0.85 * 16 / simulation.cost_s
    assert simulation.borrowing.actors == 12


@pytest.mark.parametrize("handling_s", [0.00005, 0.00015, 0.0004])
def test_a_lone_local_worker_does_not_hold_up_many_actors(handling_s):
    simulation = Simulation(workers=1, demand=10**6, available=8, handling_s=handling_s)
    simulation.run(40)
    best = (9 - 8 * handling_s / simulation.cost_s) / simulation.cost_s
    assert sum(simulation.run(1) for _ in range(50)) / 50 > 0.96 * best


def test_samples_that_cost_more_to_take_in_than_to_make_stay_at_home():
    simulation = Simulation(demand=10**6, cost_s=0.0001, handling_s=0.0003)
    assert simulation.run(40) > 0.9 * simulation.workers / simulation.cost_s
    assert simulation.borrowing.actors == 0

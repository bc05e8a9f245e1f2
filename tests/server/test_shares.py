import random

import pytest

from potluck.protocol.messages import Demand
from potluck.server.shares import share_of

GB = 1 << 30


def demand(cpus=1000.0, mask=range(8), quotas=None, memory=0, held=0, free=None):
    return Demand(cpus, memory, held, list(mask), quotas or {}, free or {"machine": 100 * GB})


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (demand(), [], 8),
        (demand(cpus=1), [], 8),
        (demand(), [demand()], 4),
        (demand(), [demand(cpus=1), demand(cpus=0.5)], 6.5),
        (demand(), [demand(cpus=1), demand()], 3.5),
        (demand(quotas={"a": 2.5, "parent": 4}), [], 2.5),
        (demand(), [demand(quotas={"a": 1})], 7),
        (demand(quotas={"a": 3}), [demand(quotas={"a": 3}), demand()], 1.5),
        (demand(), [demand(quotas={"a": 2}), demand(quotas={"a": 2})], 6),
        (demand(mask=range(4)), [demand(mask=range(4, 8))] * 3, 4),
        (demand(), [demand(mask=[0])] * 3, 7),
        (demand(mask=range(4)), [demand(mask=range(2, 6))], 3),
    ],
)
def test_cpus(own, others, expected):
    assert share_of(own, others).cpus == pytest.approx(expected)


def test_memory_is_what_is_free_and_what_the_jobs_hold_less_a_reserve():
    alone = share_of(demand(free={"machine": 100 * GB})).memory
    assert 85 * GB < alone < 95 * GB
    assert share_of(demand(held=40 * GB, free={"machine": 60 * GB})).memory == alone
    greedy = demand(memory=90 * GB, held=70 * GB)
    assert share_of(demand(free={"machine": 30 * GB}), [greedy]).memory == pytest.approx(alone / 2)
    assert share_of(demand(), [demand(memory=GB)]).memory == alone - GB
    assert share_of(demand(free={"machine": 0})).memory == 0


def test_a_cgroups_memory_is_divided_among_its_own_jobs():
    inside = demand(memory=50 * GB, free={"machine": 100 * GB, "a": 10 * GB})
    assert 4 * GB < share_of(inside, [inside, demand(memory=GB)]).memory < 5 * GB
    assert share_of(demand(), [inside, inside]).memory > 75 * GB


@pytest.mark.parametrize("seed", range(20))
def test_jobs_that_want_everything_use_all_that_they_may_and_no_more(seed):
    chance, quotas = random.Random(seed), {"a": 10.0, "b": 50.0}
    masks = [range(128), range(64), range(64, 128), range(16), range(96, 128)]
    demands = [demand(mask=range(128))]
    for _ in range(chance.randrange(16)):
        group = chance.choice(["a", "b", None])
        demands.append(demand(mask=chance.choice(masks), quotas=group and {group: quotas[group]}))
    shares = [share_of(one, demands[:n] + demands[n + 1 :]).cpus for n, one in enumerate(demands)]
    assert sum(shares) == pytest.approx(128)
    assert min(shares) > 0
    for mask in masks:
        assert (
            sum(s for s, c in zip(shares, demands, strict=True) if set(c.mask) <= set(mask))
            <= len(mask) + 1e-6
        )
    for group, quota in quotas.items():
        assert sum(s for s, c in zip(shares, demands, strict=True) if group in c.quotas) <= quota + 1e-6

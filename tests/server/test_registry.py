import array
import random
import sys
from unittest import mock

import pytest

from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE
from potluck.server.dataset import DatasetJob
from potluck.server.matching import choose_dataset
from potluck.server.memory.budget import Budget
from potluck.server.order import SharedOrder
from potluck.server.registry import Registry
from potluck.server.tree import Tree
from tests.support.chains import TRAINING, VALIDATION, any_chain, chain_of, node_of

SIZE = 40


def join(registry, name, hint=f"{SIZE}:"):
    registry.join(DatasetJob(name, hint, m.JobStatus(ord(name[0]), 1, "train.py")), 0)


def registry_of(names, hint=f"{SIZE}:"):
    registry = Registry(Budget(10**9))
    for name in names:
        join(registry, name, hint)
    return registry


def send_order(registry, name, samples, size=SIZE):
    data = array.array("i", samples).tobytes()
    registry.add_to_order(name, m.OrderPart(size, data[:8], False))
    registry.add_to_order(name, m.OrderPart(size, data[8:], True))


def chosen(registry, name, count):
    return array.array("i", registry.choose(name, count).samples).tolist()


def digests(files):
    return m.Report(digests=[(sample, f"{files}{sample}".encode()) for sample in range(5)])


def check(registry):
    budget, datasets = registry._budget, registry._datasets
    homes = {name: dataset.name for dataset in datasets.values() for name in dataset.jobs}
    assert len(homes) == sum(len(dataset.jobs) for dataset in datasets.values())
    assert homes == {name: registry.dataset_name(name, "") for name in registry.jobs}
    assert homes == {name: job.dataset for name, job in budget._jobs.items()}
    assert budget._turnovers.keys() <= set(homes.values())
    assert sum(not dataset.jobs for dataset in datasets.values()) <= 32
    for dataset in datasets.values():
        assert dataset.tree._jobs.keys() <= dataset.jobs.keys()
        assert dataset.order is None or set() < dataset.order._jobs.keys() <= dataset.jobs.keys()
        assert len({job.hint for job in dataset.jobs.values() if not job.hint.endswith(":")}) <= 1
        assert not any(dataset.name in job.ruled_out for job in dataset.jobs.values())
    for name, job in registry.jobs.items():
        known = registry._dataset_of[name].tree._jobs.get(name)
        nodes = {step.node for chain in known.chains.values() for step in chain} if known else set()
        assert job.plan.look_up <= nodes
    numbers = {job.status.number for job in registry.jobs.values()}
    assert all(set(branch.jobs) <= numbers for branch in registry.branches())


@pytest.mark.parametrize("seed", range(4))
def test_any_history_keeps_jobs_orders_and_plans_consistent(seed):
    chance, registry, left, now = random.Random(seed), Registry(Budget(10**7)), {}, 0.0
    finished = expelled = 0
    for _ in range(1500):
        name, event, now = chance.choice("abcdef"), chance.random(), now + chance.choice([0, 1, 1, 400])
        if name not in registry.jobs:
            join(
                registry, name, chance.choice(["40:", "40:", "40:x", "40:y", f"{chance.randrange(41, 99)}:"])
            )
        elif event < 0.08:
            expelled += bool(registry.jobs[name].ruled_out)
            registry.leave(name)
            left.pop(name, None)
        elif event < 0.25:
            share = chance.choice(["exact", "order", "all"])
            registry.begin_epoch(name, m.EpochBegan(share, True, SIZE, 1.0, 8, name), now)
            left[name] = chance.sample(range(SIZE), chance.choice([10, SIZE])) if share != "exact" else []
            if left[name]:
                send_order(registry, name, left[name])
        elif event < 0.4:
            registry.observe(name, [any_chain(chance)])
        elif event < 0.5:
            registry.count(name, digests("other" if name in "ef" else "usual"), now)
        elif batch := chosen(registry, name, 16):
            assert len(set(batch) & set(left[name])) == len(batch) == min(16, len(left[name]))
            left[name] = [sample for sample in left[name] if sample not in batch]
            if not left[name]:
                finished += 1
                registry.finish_epoch(name, now)
        elif left.get(name):
            assert registry.jobs[name].ruled_out
            send_order(registry, name, left[name])
        check(registry)
    assert finished > 20
    assert expelled


@pytest.mark.parametrize(
    ("hint", "expected"), [("9:x", "first"), ("9:y", "second"), ("9:", "first"), ("9:z", "9:z"), ("8:", "8:")]
)
def test_jobs_are_matched_by_their_paths_or_else_by_length(hint, expected):
    assert choose_dataset(hint, {"first": ["9:x", "9:"], "second": ["9:y"]}, ()) == expected


def test_the_later_of_two_jobs_that_find_different_files_moves_out_and_loses_its_plan():
    registry = registry_of("abc")
    for name in "abc":
        registry.begin_epoch(name, m.EpochBegan(length=SIZE), 0)
        registry.observe(name, [chain_of(VALIDATION)])
    for name, files in zip("cab", ["other", "usual", "usual"], strict=True):
        registry.count(name, digests(files), 0)
    assert [registry.dataset_name(name, "") for name in "abc"] == ["40:", "40:", "40:+"]
    assert [bool(registry.jobs[name].plan.publish) for name in "ca"] == [False, True]


def test_a_job_takes_its_groups_round_or_the_next_if_it_has_had_that_one():
    registry, last = registry_of("ab"), {"a": m.Round(11, -1), "b": m.Round(22, -1)}
    rounds = []
    for name in "abaaabba":
        epoch = m.EpochBegan("all", seed=last[name].seed, round=last[name].number + 1)
        last[name] = registry.begin_epoch(name, epoch, 0)
        rounds.append(last[name])
    assert rounds == [m.Round(11, number) for number in (0, 0, 1, 2, 3, 3, 4, 4)]


def sighted(node, operations):
    return m.Report(decoded=4, sightings=[(node, bytes([file]), operations) for file in range(4)])


@pytest.mark.parametrize("draws", [(b"x", b"x"), (b"x", b"y")], ids=["same", "different"])
def test_jobs_with_one_seed_go_back_to_the_decode_if_their_draws_turn_out_to_differ(draws):
    registry, steps = registry_of("ab"), "RandomResizedCrop ColorJitter"
    for name in "ab":
        registry.begin_epoch(name, m.EpochBegan(length=100_000, rng_id="one seed"), 0)
        registry.observe(name, [chain_of(steps)])
    assert registry.jobs["a"].plan.withhold_decodes
    for name, drawn in zip("ab", draws, strict=True):
        for node in (node_of("RandomResizedCrop"), node_of(steps)):
            registry.count(name, sighted(node, drawn), 0)
    assert [bool(job.plan.publish) for job in registry.jobs.values()] == [draws[0] == draws[1]] * 2


@pytest.mark.parametrize(("steps", "recurs"), [("ColorJitter", True), ("Resize", False)])
def test_the_keys_of_a_later_epoch_overrule_a_workers_guess(steps, recurs):
    registry, plans = registry_of("a"), []
    for epoch in range(2):
        registry.begin_epoch("a", m.EpochBegan(length=SIZE, rng_id=str(epoch)), 0)
        registry.observe("a", [chain_of(steps)])
        registry.count("a", sighted(node_of(steps), bytes([0 if recurs else epoch])), 0)
        plans.append(node_of(steps) in registry.jobs["a"].plan.publish)
    assert plans == [not recurs, recurs]


def test_surveys_with_nothing_new_are_not_planned_for():
    registry = registry_of("ab")
    with mock.patch.object(Tree, "rebuild", autospec=True, side_effect=Tree.rebuild) as rebuild:
        for name in "ab":
            registry.begin_epoch(name, m.EpochBegan(), 0)
        for name in "ab" * 50:
            registry.observe(name, [chain_of(TRAINING)])
    assert rebuild.call_count == 4


@pytest.mark.parametrize(
    ("samples", "size"), [([1, 1], SIZE), ([SIZE], SIZE), ([1], SIZE + 1), ([1], m.MOST_SAMPLES)]
)
def test_an_order_that_cannot_be_used_costs_only_its_own_job(samples, size):
    registry = registry_of("ab")
    for name, order in [("b", (samples, size))] * (size != SIZE + 1) + [
        ("a", ([1, 2],)),
        ("b", (samples, size)),
    ]:
        send_order(registry, name, *order)
    assert (chosen(registry, "b", 5), chosen(registry, "a", 5)) == ([], [1, 2])


@pytest.mark.parametrize(
    "fault",
    [
        mock.patch.object(SharedOrder, "_assign", side_effect=MemoryError),
        mock.patch.dict(sys.modules, {"potluck.server.order": None}),
    ],
    ids=["no memory", "no NumPy"],
)
def test_a_server_that_cannot_keep_an_order_carries_on(fault):
    registry = registry_of("ab")
    send_order(registry, "a", [1, 2])
    with fault:
        send_order(registry, "b", [1, 2])
    assert chosen(registry, "a", 5) == chosen(registry, "b", 5) == []
    send_order(registry, "a", [1, 2])
    assert chosen(registry, "a", 5) == [1, 2]


@pytest.mark.parametrize(
    ("lengths", "how", "figure"),
    [
        ([1000] * 3, {}, 2.7),
        ([400] * 3, {}, 2.7),
        ([1000] * 4, {"weight": 0.5}, 1.8),
        ([1000] * 2, {"weight": 0.5}, None),
        ([1000], {}, None),
        ([2000], {}, None),
        ([500, 500], {}, None),
        ([500, 400], {}, None),
        ([1000] * 3, {"shuffles": False}, None),
        ([1000] * 3, {"share": "order"}, None),
    ],
)
def test_advice_comes_once_and_only_where_the_same_files_are_decoded_again(lengths, how, figure):
    names = "abcd"[: len(lengths)]
    registry = registry_of(names, "1000:")
    for name, length in zip(names, lengths, strict=True):
        epoch = m.EpochBegan(**{"shuffles": True, "length": length} | how)
        registry.begin_epoch(name, epoch, 0)
        loaded = int(length * epoch.weight)
        registry.count(name, m.Report(0, loaded * 9 // 10, loaded // 10, {DECODE: loaded // 10}), 0)
    assert registry.advice_for("a") is None
    registry._budget.record_refusal("1000:", 1)
    advice = registry.advice_for("a")
    assert (advice and advice.decodes_per_file) == (figure and pytest.approx(figure))
    assert registry.advice_for("a") is None

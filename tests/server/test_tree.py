import random

import pytest

from potluck.protocol.chains import DECODE, MOST_CHAINS, Plan, Step
from potluck.server.tree import Tree
from tests.support.chains import DECODED, TRAINING, VALIDATION, any_chain, chain_of, node_of

AMPLE, TIGHT = 10 * DECODED, DECODED / 10


def start(tree, name, steps, rng_id=None):
    tree.begin_epoch(name, rng_id or name, 1.0)
    tree.observe(name, [chain_of(steps)])


def tree_of(*recipes, rng_id=None):
    tree = Tree()
    for name, steps in zip("abcd", recipes, strict=False):
        start(tree, name, steps, rng_id)
    return tree


def nodes_of(tree):
    return [node for root in tree.roots for _, node in root.walk()]


def published(tree, room):
    tree.rebuild(room)
    return [node.step.name for node in nodes_of(tree) if node.published]


@pytest.mark.parametrize("room", [AMPLE, TIGHT])
@pytest.mark.parametrize(
    ("recipes", "rng_id", "expected"),
    [
        ([VALIDATION], None, ["CenterCrop"]),
        ([VALIDATION] * 3, None, ["CenterCrop"]),
        ([TRAINING], None, ["decode"]),
        ([TRAINING] * 3, None, ["decode"]),
        (["Resize RandomCrop ToTensor", "Resize Flip ToTensor"], None, ["Resize"]),
        (["Resize Pad RandomCrop"] * 2, None, ["Resize"]),
        (["Lambda Resize"] * 3, "same", ["decode"]),
    ],
)
def test_it_publishes_where_branches_part_and_at_the_small_end_of_a_run(recipes, rng_id, expected, room):
    assert published(tree_of(*recipes, rng_id=rng_id), room) == expected


def test_each_job_is_told_only_of_its_own_branch():
    plans = tree_of(TRAINING, "Resize RandomCrop", "Resize Flip").rebuild(AMPLE)
    resize = frozenset([node_of("Resize")])
    assert plans == {"a": Plan(), "b": Plan(resize, resize), "c": Plan(resize, resize)}


def test_random_steps_are_shared_only_while_jobs_make_the_same_draws():
    tree = tree_of(*["RandomResizedCrop ColorJitter ToTensor"] * 2, rng_id="round 1")
    assert published(tree, TIGHT) == ["ColorJitter"]
    assert published(tree, AMPLE) == ["decode", "ColorJitter"]
    tree.begin_epoch("a", "round 2", 1.0)
    assert published(tree, TIGHT) == ["decode"]


def test_ranks_of_one_job_have_no_random_results_to_share():
    tree = Tree()
    for rank in "ab":
        tree.begin_epoch(rank, "round 1", 0.5)
        tree.observe(rank, [chain_of("ColorJitter")])
    assert published(tree, AMPLE) == ["decode"]


def test_it_follows_jobs_that_join_change_their_steps_and_leave():
    tree, crop = tree_of(VALIDATION), node_of("Resize CenterCrop")
    assert tree.rebuild(TIGHT)["a"] == Plan(frozenset([crop]), frozenset([crop]), withhold_decodes=True)
    start(tree, "b", TRAINING)
    assert not tree.rebuild(TIGHT)["a"].withhold_decodes
    start(tree, "b", "Resize RandomCrop")
    plans = tree.rebuild(TIGHT)
    assert all(plan.withhold_decodes and node_of("Resize") in plan.publish for plan in plans.values())
    assert "RandomResizedCrop" not in [node.step.name for node in nodes_of(tree)]
    tree.leave("b")
    plan = tree.rebuild(TIGHT)["a"]
    assert (plan.publish, plan.look_up) == ({crop}, {crop, node_of("Resize")})


def test_only_news_calls_for_a_rebuild():
    tree = tree_of(VALIDATION)
    tree.rebuild(AMPLE)
    assert not any(tree.observe("a", [chain_of(VALIDATION, noise)]) for noise in (0.8, 1.3, 0.9, 1.1))
    tree.begin_epoch("a", "a", 1.0)
    assert not tree.observe("a", [chain_of(VALIDATION)])
    assert any(tree.observe("a", [chain_of(VALIDATION, 1.5)]) for _ in range(5))
    tree.rebuild(AMPLE)
    assert not tree.observe("a", [chain_of("Resize")])  # It is the start of a chain that the job has.
    assert tree.observe("a", [chain_of("Resize Pad")])


def test_a_reused_node_saves_the_steps_before_it():
    tree = tree_of(VALIDATION)
    saved = [tree.count_reuse(node, 1000) for node in (DECODE, node_of("Resize CenterCrop"), b"unknown")]
    assert saved == pytest.approx([1.5, 0.91, 0])


def test_a_parameter_that_changes_for_every_sample_does_not_fill_it():
    tree = tree_of("")
    for number in range(6000):
        if not number % 20:
            tree.begin_epoch("a", "a", 1.0)
        tree.observe("a", [(*chain_of(""), Step(node_of(str(number)), "Resize", "fixed", 1, 1))])
    tree.rebuild(AMPLE)
    assert len(nodes_of(tree)) == 1 + MOST_CHAINS
    assert len(tree._stats) <= 4096


def paths_of(node, name, above=()):
    path = (*above, node)
    yield from [path] if name in node.ending else []
    for child in node.children.values():
        yield from paths_of(child, name, path)


def check(tree, plans, chains, lucks):
    assert plans.keys() == chains.keys()
    for node in nodes_of(tree):
        assert node.jobs.keys() == {*node.ending, *(j for c in node.children.values() for j in c.jobs)}
        assert not (node.published and (node.kind == "private" or node.step.kind == "cheap"))
        assert node.kind != "private" or len(node.jobs) == 1
        assert node.kind != "random" or len({lucks[name] for name in node.jobs}) == 1
    for name, plan in plans.items():
        paths = [path for root in tree.roots for path in paths_of(root, name)]
        assert sorted(tuple(node.step.node for node in path) for path in paths) == sorted(chains[name])
        assert plan.publish <= plan.look_up <= {node for chain in chains[name] for node in chain} - {DECODE}
        chosen = {n.step.node for path in paths for n in path[1:] if n.published and n.kind != "function"}
        assert plan.publish == chosen
        if plan.withhold_decodes:
            assert all(any(node.published for node in path[1:]) for path in paths)


@pytest.mark.parametrize("seed", range(4))
def test_any_history_leaves_a_tree_of_just_the_current_chains(seed):
    chance, tree, chains, lucks, outdated, withheld = random.Random(seed), Tree(), {}, {}, set(), 0
    for _ in range(500):
        name, event = chance.choice("abcde"), chance.choice(["begin", "finish", "leave", *["survey"] * 3])
        if event == "begin":
            lucks[name] = chance.choice(["x", "y", name])
            tree.begin_epoch(name, lucks[name], chance.choice([1, 1, 0.5, 1e-6]))
            chains.setdefault(name, set())
            outdated.add(name)
        elif event == "finish":
            tree.stop_sharing_draws(name)
            lucks[name] = name
        elif event == "leave":
            tree.leave(name)
            chains.pop(name, None)
        else:
            tree.observe(name, [chain := any_chain(chance)])
            if name in chains:
                earlier = set() if name in outdated else chains[name]
                known = earlier | {tuple(step.node for step in chain)}
                chains[name] = {one for one in known if not any(one[-1] in other[:-1] for other in known)}
                outdated.discard(name)
        plans = tree.rebuild(chance.choice([0, TIGHT, AMPLE]))
        check(tree, plans, chains, lucks)
        withheld += any(plan.withhold_decodes for plan in plans.values())
    assert withheld

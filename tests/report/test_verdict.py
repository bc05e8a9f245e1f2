"""The verdict, on profiles that `benchmarks.verdicts gains --record` wrote and on made-up ones."""

import math
import random
import re
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from potluck.machine.sizes import parse_size
from potluck.protocol.profile import Profile, Slow, Stretch
from potluck.report.page import render
from potluck.report.verdict import judge, most_relevant
from tests.support.profiles import SAMPLES, made


def recorded(name):
    return msgspec.json.decode(
        Path(__file__).with_name("recorded").joinpath(f"{name}.json").read_bytes(), type=Profile
    )


def waiting_in_a_step(wait, **more):
    profile = made(blocked_ms=10, steps={"Lookup": 0.1}, **more)
    decode, step, _, own = profile.costs
    step = replace(step, blocked_s=0.01, wait=wait, where="lookup.py:3 (__call__)")
    return replace(profile, costs=[decode, step, own])


def remedies(profile):
    return {remedy.kind: remedy for remedy in judge(profile).remedies}


@pytest.mark.parametrize(
    ("name", "headline", "kinds"),
    [
        ("storage", "Storage is the limit.", {"local"}),
        ("large", "Decoding is the limit.", {"workers", "pool", "smaller"}),
        ("step", "The step Soften is the limit.", {"no step", "faster step"}),
        ("training", "The training step is the limit.", {"faster training"}),
    ],
)
def test_a_planted_bottleneck_is_named(name, headline, kinds):
    assert judge(recorded(name)).headline == headline
    assert remedies(recorded(name)).keys() - {"cpus"} == kinds


def test_the_advice_for_slow_storage_allows_for_reading_ahead():
    def slow(is_pooled=True, **counts):
        profile = made(blocked_ms=10, is_pooled=is_pooled)
        return replace(profile, stretch=replace(profile.stretch, **counts))

    assert remedies(slow(read_ahead=SAMPLES)).keys() == {"workers", "local"}
    queueing = slow(read_ahead=SAMPLES, reads_queued=SAMPLES)
    assert remedies(queueing).keys() == {"local"}
    assert "only queue" in judge(queueing).evidence
    learning = remedies(slow(unforeseen=SAMPLES, first_epoch=1))
    assert learning.keys() == {"read ahead", "local"}
    assert "later epochs" in learning["read ahead"].action
    assert "share=" in remedies(slow(False, unforeseen=SAMPLES))["read ahead"].action
    assert remedies(slow(unforeseen=SAMPLES)).keys() == {"workers", "local"}  # The pool has not kept them.


@pytest.mark.parametrize(
    ("job", "kind", "followed"),
    [
        ({"blocked_ms": 20}, "workers", lambda count: {"workers": count}),
        ({"blocked_ms": 20, "step_ms": 4}, "workers", lambda count: {"workers": count}),
        ({"workers": 0, "step_ms": 0.5}, "workers", lambda count: {"workers": count}),
        ({"blocked_ms": 5, "decode_ms": 3}, "local", lambda _: {"blocked_ms": 0}),
        ({"decode_ms": 9, "own_ms": 1}, "pool", lambda _: {"decode_ms": 0}),
        ({"steps": {"Blur": 6}}, "no step", lambda _: {"steps": {}}),
        ({"steps": {"Blur": 6}, "step_ms": 2}, "no step", lambda _: {"steps": {}}),
        ({"steps": {"Blur": 6}}, "faster step", lambda _: {"steps": {"Blur": 3}}),
        ({"own_ms": 6}, "faster step", lambda _: {"own_ms": 3}),
        ({"own_ms": 6, "cpus": 2}, "cpus", lambda count: {"cpus": 4, "workers": count}),
        ({"step_ms": 4}, "faster training", lambda _: {"step_ms": 2}),
        ({"step_ms": 0.8}, "faster training", lambda _: {"step_ms": 0.4}),
    ],
)
def test_the_expected_gain_is_what_the_changed_job_gains(job, kind, followed):
    remedy = remedies(before := made(**job))[kind]
    after = made(**job | followed(remedy.setting))
    assert remedy.gain == pytest.approx(before.stretch.seconds / after.stretch.seconds, rel=0.06)


def test_waiting_for_storage_is_not_the_limit_once_the_cpus_are_full():
    profile = made(workers=32, cpus=2, blocked_ms=10, decode_ms=2)
    assert judge(profile).limit == "decode"
    assert "workers" not in remedies(profile)


def test_storage_is_named_on_a_machine_that_others_keep_busy():
    profile = made(blocked_ms=10, cpus=2)
    assert (
        judge(replace(profile, stretch=replace(profile.stretch, idle_cpus=0, queued_s=5e-4))).limit
        == "storage"
    )


def test_a_step_that_sleeps_is_not_taken_for_storage():
    verdict = judge(waiting_in_a_step("sleep"))
    assert verdict.name == "the step Lookup"
    assert verdict.evidence.endswith("is Lookup, sleeping, at lookup.py:3 (__call__).")
    assert "local" not in {remedy.kind for remedy in verdict.remedies}


def test_more_workers_have_no_figure_where_waits_may_not_overlap():
    assert remedies(made(steps={"Blur": 6}))["workers"].expected_gain.startswith("about ")
    for profile in made(blocked_ms=20), waiting_in_a_step("sleep"), made(own_ms=6, is_stream=True):
        assert remedies(profile)["workers"].expected_gain == "gain unknown"
    assert "workers" not in remedies(waiting_in_a_step("lock"))
    assert "workers" not in remedies(waiting_in_a_step("sleep", is_stream=True))


def test_removing_nearly_all_of_the_work_has_no_figure():
    assert remedies(made(steps={"Blur": 1.5}))["no step"].is_known
    assert not remedies(made(steps={"Blur": 30}))["no step"].is_known


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8, 16])
def test_the_workers_that_a_job_has_are_never_advised(workers):
    for cpus in 1, 2, 4, 8:
        for remedy in judge(made(own_ms=6, workers=workers, cpus=cpus)).remedies:
            assert not re.search(rf"(num_workers=|to ){workers}\b", remedy.action)


def test_workers_are_the_fewest_that_feed_the_step():
    assert remedies(made(blocked_ms=18.9, step_ms=4))["workers"].setting == 5


def test_advice_fits_the_kind_of_loader():
    assert "workers" not in remedies(made(blocked_ms=20, is_tuned=True))
    assert "if the IterableDataset divides" in remedies(made(blocked_ms=20, is_stream=True))["workers"].action
    assert 'share="exact"' in remedies(made(decode_ms=9, share="none"))["pool"].action
    assert "pool" not in remedies(made(decode_ms=9, free_memory=1 << 30))
    assert "smaller" not in remedies(made(decode_ms=9))


def test_the_pool_that_is_advised_can_be_typed_and_holds_the_data():
    profile = made(decode_ms=9)
    typed = remedies(profile)["pool"].action.rpartition("POTLUCK_MEMORY=")[2].removesuffix(".")
    assert 1.1 < parse_size(typed, "").amount / (profile.length * profile.steps[0].size) < 1.4


def test_a_larger_pool_also_spares_the_steps_whose_result_it_keeps():
    profile = made(decode_ms=3, steps={"Resize": 1, "Jitter": 2.9}, own_ms=1.1)
    profile.costs[1] = replace(profile.costs[1], role="kernel", shared=True)
    assert remedies(profile)["pool"].gain == pytest.approx(2, rel=0.02)


def test_limits_outside_the_making_of_samples():
    assert remedies(made(step_ms=1, start_s=6.4))["persistent"].gain == pytest.approx(2, rel=0.02)
    assert judge(made(step_ms=1, start_s=6.4, is_persistent=True)).limit == "training"
    assert judge(made(slack=4, slowest=[Slow(1.0, "index 1", "")] * 20)).limit == "uneven"
    cheap = {"slack": 9, "decode_ms": 0, "own_ms": 0.002, "step_ms": 0.001}
    assert judge(made(**cheap)).limit == "handover"
    assert judge(made(**cheap, slowest=[Slow(0.004, "index 1", "")])).limit == "handover"
    assert judge(Profile()).limit == "unknown"


def test_hiccups_do_not_make_the_loader_the_limit():
    profile = made(step_ms=4, slowest=[Slow(0.2, "index 1", "")] * 20)

    def waiting(share):
        seconds = profile.stretch.seconds / (1 - share)
        return replace(profile, stretch=replace(profile.stretch, seconds=seconds, waited_s=share * seconds))

    assert [judge(waiting(share)).limit for share in (0.2, 0.5)] == ["training", "uneven"]


def test_the_most_relevant_loader():
    training, short, slow = made(step_ms=50), made(), made(blocked_ms=20)
    assert most_relevant([short, training]) is training
    assert most_relevant([training, slow, short]) is slow


def test_any_numbers_give_a_verdict_and_a_page():
    chance, limits = random.Random(0), set()
    for _ in range(250):
        blur_ms, blocked_ms = chance.choice([(0, 0), (5, 0), (0, 5)])
        profile = made(steps={"Blur": blur_ms}, blocked_ms=blocked_ms, workers=chance.choice([0, 1, 64]))
        fields = chance.sample(Stretch.__struct_fields__, chance.randrange(8))
        odd = {name: chance.choice([0, 0, 1, 7, 10**9]) for name in fields}
        profile = replace(
            profile, stretch=replace(profile.stretch, **odd), moments=profile.moments[: chance.randrange(4)]
        )
        limits.add((verdict := judge(profile)).limit)
        assert all(1 < remedy.gain < math.inf for remedy in verdict.remedies)
        assert verdict.headline in render({1: profile}, profile, [], 0)
    assert len(limits) >= 7

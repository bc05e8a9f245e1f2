"""Random programs of Pillow calls do the same under Potluck's loader as under torch's.

To run other seeds than the usual ones:

    PROGRAM_SEEDS=5000:6000 pytest -m slow tests/pipeline/test_programs_of_calls.py
"""

import dataclasses
import itertools
import os
import time
import warnings

import pytest
import torch

import potluck
from potluck.context.decode_history import DecodeHistory
from potluck.pipeline import lifetime, storage
from tests.support.files import real_data
from tests.support.image_datasets import write_odd_images
from tests.support.neighbours import small_server
from tests.support.pillow_programs import (
    EPOCHS,
    Files,
    Outcome,
    Programs,
    make_case,
    make_recipe,
    observe,
    write_photos,
)

SLOW_SEEDS = range(*map(int, os.environ.get("PROGRAM_SEEDS", "1000:3000").split(":")))
SHRINKING_S = 20
LOW_LIMITS = [
    (lifetime, "_MOST_SOURCES", 1),
    (lifetime, "_MOST_HOLDERS", 7),
    (storage, "_LONGEST_RECORDING", 5),
    (storage, "_MOST_CHILDREN", 3),
    (storage, "SMALL_PIXELS", 0),
    (DecodeHistory, "decodes_partly", property(lambda _: True, lambda *_: None)),
]


@dataclasses.dataclass(frozen=True)
class Setup:
    """How Potluck runs the programs. Of a test's cases it takes the first `seeds`."""

    share: str
    seeds: int
    pool_bytes: int = 256 << 20
    loaders: int = 1
    workers: int = 0
    has_low_limits: bool = False  # So that small programs reach what lies behind the limits.


SETUPS = {
    "no pool": Setup("none", 200),
    "pool": Setup("exact", 200),
    "low limits": Setup("exact", 200, has_low_limits=True),
    "full pool": Setup("exact", 80, pool_bytes=1 << 20),
    "two loaders": Setup("all", 80, loaders=2),
    "two loaders with workers": Setup("all", 25, loaders=2, workers=2),
}


class Corpus:
    """Files, with the cases that open them and what those do under torch's loader, each made once."""

    def __init__(self, paths, scratch):
        self.files, self._cases, self._expected = Files(paths, scratch), {}, {}

    def cases(self, seeds):
        self._cases = {seed: self._cases.get(seed) or make_case(seed, self.files) for seed in seeds}
        return tuple(self._cases.values())

    def loader(self, loader_class, cases, setup, **how):
        # With batches of three, some of the pairs that share kept images lie in two batches.
        dataset = Programs(cases, self.files)
        return loader_class(dataset, 3, collate_fn=list, num_workers=setup.workers, **how)

    def expected(self, cases, setup):
        if (key := (cases, setup.workers)) not in self._expected:
            self._expected = {key: record([self.loader(torch.utils.data.DataLoader, cases, setup)])[0]}
        return self._expected[key]

    def compare(self, cases, setup):
        """The first difference of each case that has one, and the statistics of Potluck's loaders."""
        expected, differences = self.expected(cases, setup), {}
        loaders = [
            self.loader(potluck.DataLoader, cases, setup, share=setup.share) for _ in range(setup.loaders)
        ]
        for actual in record(loaders):
            for case, theirs, ours in zip(cases, expected, actual, strict=True):
                for (place, one), (_, other) in zip(theirs, ours, strict=True):
                    if one != other:
                        differences.setdefault(case, f"{place}\n  torch:   {one}\n  potluck: {other}")
        return differences, [loader.stats() for loader in loaders]

    def shrink(self, case, difference, setup):
        """The case without the lines that it needs not in order to fail, and its difference then."""
        deadline = time.monotonic() + SHRINKING_S
        for line in reversed(case.lines()):
            if time.monotonic() < deadline and (found := self.compare((case.without(line),), setup)[0]):
                [(case, difference)] = found.items()
        return case, difference


def record(loaders):
    """For each loader and case, a list of (place, what was seen there). The loaders take turns by batch."""
    records = [[[] for _ in loader.dataset.cases] for loader in loaders]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The programs record their own.
        for epoch in range(EPOCHS):
            for loader in loaders:
                loader.dataset.epoch = epoch
            turns = list(zip(*loaders, strict=True))
            for cases, batches in zip(records, zip(*turns, strict=True), strict=True):
                for index, (number, outcomes, values) in enumerate(itertools.chain(*batches)):
                    place = f"epoch {epoch} sample {index % 2}"
                    cases[number] += [(place, outcome) for outcome in outcomes]
                    cases[number].append((f"{place}, in the batch", observe(values)))
        for cases, loader in zip(records, loaders, strict=True):
            for events, kept in zip(cases, loader.dataset.kept, strict=True):
                events.append(("kept after the last epoch", observe(kept)))
    return records


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    return Corpus(write_odd_images(root) + write_photos(root), tmp_path_factory.mktemp("scratch"))


@pytest.fixture(scope="module")
def real(tmp_path_factory, made):
    paths = sorted(path for path in real_data("odd-images").glob("*/*") if path.suffix)
    return Corpus([*paths, made.files["palette.png"]], tmp_path_factory.mktemp("scratch"))


@pytest.fixture
def check(home, monkeypatch):
    """A function that fails with a short program if any seed's outcome differs, or returns the statistics."""

    def run(corpus, cases, setup):
        if setup.has_low_limits:
            for owner, name, limit in LOW_LIMITS:
                monkeypatch.setattr(owner, name, limit, raising=owner is not DecodeHistory)
        if setup.share != "none" and not home.path("sock").exists():
            small_server(home, monkeypatch, setup.pool_bytes)
        differences, stats = corpus.compare(cases[: setup.seeds], setup)
        if differences:
            failed = [case.seed for case in differences]
            case, difference = corpus.shrink(*next(iter(differences.items())), setup)
            pytest.fail(f"Seeds {failed} differ. Seed {case.seed}:\n{case}\n\nAt {difference}", pytrace=False)
        return stats

    return run


def test_most_lines_succeed_and_some_raise_or_warn(made):
    events = itertools.chain(*made.expected(made.cases(range(200)), SETUPS["no pool"]))
    outcomes = [event for _, event in events if isinstance(event, Outcome)]
    assert 0.05 < sum(outcome.error is not None for outcome in outcomes) / len(outcomes) < 0.25
    assert any(outcome.warned for outcome in outcomes)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_programs_do_the_same_under_both_loaders(setup, made, check):
    stats = check(made, made.cases(range(200)), setup)
    assert all(one.fused for one in stats)
    assert any(one.reused for one in stats) == (setup.share != "none")


def test_programs_do_the_same_on_real_odd_images(real, check):
    [stats] = check(real, real.cases(range(50)), SETUPS["pool"])
    assert stats.fused
    assert stats.reused


@pytest.mark.parametrize("name", ["pool", "two loaders"])
def test_recipes_do_the_same_when_their_results_recur(name, made, check):
    stats = [check(made, make_recipe(seed, made.files), SETUPS[name]) for seed in range(15)]
    assert any(loaders[-1].steps_reused for loaders in stats)
    assert all(loaders[-1].reused for loaders in stats)


def slow_seeds(first):
    return range(first, min(first + 200, SLOW_SEEDS.stop))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pool", "two loaders"])
@pytest.mark.parametrize("first", SLOW_SEEDS[::200])
def test_many_more_recipes(first, name, made, check):
    for seed in slow_seeds(first)[::5]:
        check(made, make_recipe(seed, made.files), SETUPS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETUPS, "real files"])
@pytest.mark.parametrize("first", SLOW_SEEDS[::200])
def test_many_more_programs(first, name, check, request):
    corpus = request.getfixturevalue("made" if name in SETUPS else "real")
    check(corpus, corpus.cases(slow_seeds(first)), SETUPS.get(name, SETUPS["pool"]))

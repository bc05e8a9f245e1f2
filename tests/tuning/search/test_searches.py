"""The searches, against a model of a machine whose true rates are known."""

import functools
import math
import random
import statistics
from dataclasses import dataclass, replace

import pytest

from potluck.stored.tunings import Setting, Traits
from potluck.tuning.search import strategies
from potluck.tuning.search.history import Trial, TrialHistory
from potluck.tuning.search.space import SearchSpace, most_useful_workers

MACHINES = [(1, 0), (2, 0), (2.5, 1), (8, 1), (32, 4), (128, 8)]
MOST_TRIALS = 22  # What fits the default budget.


@dataclass(frozen=True)
class Model:
    cpus: float
    cpu_s: float = 0.004
    wait_s: float = 0.0
    handover_s: float = 0.00001  # The trainer's cost for each sample that a worker made.
    storage: float = math.inf  # Samples a second for each CPU.
    unevenness: float = 0.0  # What a prefetch factor of 1 loses.
    step_share: float = math.inf  # The step's rate, relative to what the CPUs can make.
    fits: float = math.inf  # Workers for each CPU.

    @property
    def step_rate(self):
        return self.step_share * self.cpus / self.cpu_s

    def supply(self, setting):
        if not setting.workers:
            return 1 / (self.cpu_s + self.wait_s + 1 / self.step_rate)
        free = setting.workers / (self.cpu_s + self.wait_s)
        crowding = max(0, free * self.cpu_s / self.cpus - 1)
        rate = min(free, self.cpus / self.cpu_s / (1 + 0.05 * crowding), self.storage * self.cpus)
        return min(rate * (1 - self.unevenness / setting.prefetch_factor), 1 / self.handover_s)

    def is_too_large(self, setting):
        return setting.workers * (1 + 0.02 * (setting.prefetch_factor or 0)) > self.fits * self.cpus

    def rate(self, setting):
        return 0 if self.is_too_large(setting) else min(self.supply(setting), self.step_rate)

    def trial(self, setting, noise, generator):
        if self.is_too_large(setting):
            return Trial(setting.workers, setting.prefetch_factor, stopped="memory")
        rate = self.rate(setting) * generator.gauss(1, noise)
        spread, waited = rate * noise * generator.uniform(0.3, 1.3), 1 - self.rate(setting) / self.step_rate
        cpu = rate * self.cpu_s
        return Trial(setting.workers, setting.prefetch_factor, rate, spread, cpu=cpu, waited=waited)


WORKLOADS = {
    "photos": {},
    "slow storage": {"cpu_s": 0.002, "wait_s": 0.012},
    "storage with a ceiling": {"cpu_s": 0.001, "wait_s": 0.012, "storage": 200},
    "rare slow samples": {"wait_s": 0.004, "unevenness": 0.6},
    "growing workers": {"wait_s": 0.02, "fits": 3},
    "little memory": {"fits": 0.4},
    "slow step": {"wait_s": 0.01, "step_share": 0.3},
    "data in memory": {"cpu_s": 0.00001, "handover_s": 0.00005},
}


def space_of(cpus, gpus=0):
    return SearchSpace(cpus, most_useful_workers(cpus), gpus=gpus)


def drive(model, search, history, noise=0.0, seed=0, most=math.inf):
    generator = random.Random(seed)
    for setting in search:
        assert not history.is_too_large(setting)
        history.add(model.trial(setting, noise, generator))
        if len(history.trials) >= most:
            break
    return history


def run_fast(model, space, noise=0.0, seed=0, stored=None, most=MOST_TRIALS):
    error = random.Random(-seed).lognormvariate(0, 10 * noise)  # The probe is far noisier than a trial.
    traits, history = Traits(model.cpu_s * error, model.wait_s, 1 << 20), TrialHistory()
    search = strategies.fast(space, history, space.guess(traits, 1 / model.step_rate), stored)
    return drive(model, search, history, noise, seed, most)


@functools.cache
def best_rate(model, space):
    return max(map(model.rate, replace(space, gpus=0).grid()))


@pytest.mark.parametrize(("cpus", "gpus"), MACHINES)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_fast_finds_the_best_rate_and_no_dearer_setting_than_it_needs(workload, cpus, gpus):
    model, space = Model(cpus, **WORKLOADS[workload]), space_of(cpus, gpus)
    top, best = best_rate(model, space), run_fast(model, space).best()
    assert model.rate(best.setting) >= 0.95 * top
    fewest = min(s.workers for s in replace(space, gpus=0).grid() if model.rate(s) >= 0.99 * top)
    assert best.num_workers <= 1.05 * fewest


@pytest.mark.parametrize(("cpus", "gpus"), MACHINES)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_fast_bears_noise(workload, cpus, gpus):
    model, space = Model(cpus, **WORKLOADS[workload]), space_of(cpus, gpus)
    top = best_rate(model, space)
    shares = [model.rate(run_fast(model, space, 0.02, seed).best().setting) / top for seed in range(20)]
    assert statistics.fmean(shares) >= 0.97
    assert sum(share >= 0.95 for share in shares) >= 18
    assert min(shares) >= 0.9


@pytest.mark.parametrize(("cpus", "gpus"), MACHINES)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_grid_bears_noise(workload, cpus, gpus):
    model, space, history = (
        Model(cpus, **WORKLOADS[workload]),
        SearchSpace(cpus, math.ceil(cpus), gpus=gpus),
        TrialHistory(),
    )
    drive(model, strategies.grid(space, history), history, noise=0.02)
    assert model.rate(history.best().setting) >= 0.95 * max(map(model.rate, space.grid()))


@pytest.mark.parametrize("seed", range(16))
def test_fast_ends_by_itself_however_wild_the_noise(seed):
    model = Model(128, **list(WORKLOADS.values())[seed % len(WORKLOADS)])
    history = run_fast(model, space_of(128), 0.15, seed, most=200)
    assert len(history.trials) < 100
    assert history.explored


@pytest.mark.parametrize("noise", [0.02, 0.3])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_best_never_measured_slower_than_the_baseline_or_the_own_setting(workload, noise):
    model = Model(4, **WORKLOADS[workload])
    for seed in range(30):
        space = replace(space_of(4), own=Setting(1 + seed % 6, 2))
        history = run_fast(model, space, noise, seed, most=3 + seed)
        assert all(history.runs(one) or history.is_too_large(one) for one in (space.own, space.baseline))
        best = history.best()
        assert (best.rate if best else 0) >= max(history.rate(space.own), history.rate(space.baseline))


@pytest.mark.parametrize(("has_step", "workers"), [(False, 8), (True, 2)])
def test_a_cheaper_setting_that_is_slower_will_only_do_for_a_step_that_it_feeds(has_step, workers):
    history = TrialHistory([Trial(2, 2, 99.5, waited=0.001), Trial(8, 2, 100, waited=0.001)], has_step)
    history.references = [Setting(8, 2)]
    assert history.best().num_workers == workers


def test_the_grid_goes_in_steps_of_the_number_of_gpus():
    space, history = SearchSpace(128, 128, most_prefetch=3, gpus=8), TrialHistory()
    drive(Model(128), strategies.grid(space, history), history)
    cells = {Setting(workers, prefetch) for workers in range(8, 129, 8) for prefetch in (1, 2, 3)}
    assert {trial.setting for trial in history.trials} == cells | {Setting(0, None)}
    assert space.baseline == Setting(64, 2)


def test_the_grid_skips_what_is_larger_than_a_cell_that_ran_out_of_memory():
    space, history = SearchSpace(8, 8), TrialHistory()
    drive(Model(8, fits=0.55), strategies.grid(space, history), history)
    assert [trial.setting for trial in history.trials if trial.stopped] == [Setting(4, 6), Setting(5, 1)]
    assert history.best().setting == Setting(4, 1)


def test_a_right_stored_answer_is_confirmed_by_a_short_probe():
    model, space = Model(32, **WORKLOADS["storage with a ceiling"]), space_of(32)
    first = run_fast(model, space)
    second = run_fast(model, space, stored=first.best().setting)
    assert second.confirmed
    assert second.best().setting == first.best().setting
    assert len(second.trials) <= 4 < len(first.trials)


@pytest.mark.parametrize("stored", [Setting(0, None), Setting(3, 1), Setting(500, 8), Setting(4000, 99)])
@pytest.mark.parametrize("workload", ["slow storage", "rare slow samples", "growing workers"])
def test_a_wrong_stored_answer_is_overruled(workload, stored):
    model, space = Model(32, **WORKLOADS[workload]), space_of(32)
    history = run_fast(model, space, stored=stored)
    assert model.rate(history.best().setting) >= 0.95 * best_rate(model, space)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_fixed_number_of_workers_is_never_left(workers):
    history = run_fast(Model(8, unevenness=0.5), SearchSpace(8, workers, fewest_workers=workers))
    assert {trial.num_workers for trial in history.trials} == {workers}
    assert history.best().prefetch_factor == (8 if workers else None)


def test_nothing_is_best_when_nothing_fits():
    assert run_fast(Model(8, fits=-1), space_of(8)).best() is None


def test_a_lucky_run_is_repeated_and_loses():
    model, space, history = Model(4, unevenness=0.1), SearchSpace(4, 4, most_prefetch=2), TrialHistory()
    lucky = model.rate(Setting(4, 2))
    history.add(Trial(4, 1, lucky, spread=0.01 * lucky))
    drive(model, strategies.grid(space, history), history)
    assert history.runs(Setting(4, 1)) == 3
    assert history.best().setting == Setting(4, 2)


@pytest.mark.parametrize("cpus", [2, 32])
def test_fast_goes_by_the_work_done_where_stalls_make_rates_wild(cpus):
    class Stalling(Model):
        def trial(self, setting, noise, generator):
            cpu = self.rate(setting) * self.cpu_s * generator.gauss(1, 0.02)
            return replace(super().trial(setting, 0.12, generator), cpu=cpu)

    model, space = Stalling(cpus, **WORKLOADS["rare slow samples"]), space_of(cpus)
    rates = [model.rate(run_fast(model, space, seed=seed, most=12).best().setting) for seed in range(20)]
    assert statistics.fmean(rates) >= 0.9 * best_rate(model, space)

"""The controller in simulation. Rates are judged against the best of several fixed settings."""

import math
from dataclasses import replace

import pytest

from potluck.loader.autoscale.controller import Controller, Limits
from potluck.loader.autoscale.footprints import Footprints
from potluck.loader.autoscale.load import BatchCost
from potluck.stored.tunings import Setting
from tests.support.auto_simulation import GB, MB, Job, Machine, Work, best_fixed

PHOTOS = Work(cpu_s=0.08)
STORAGE = Work(cpu_s=0.04, wait_s=0.4)
RARE = Work(cpu_s=0.04, rare=(0.02, 1.0))
SLOW_STEP = Work(cpu_s=0.08, wait_s=0.17, step_s=0.1)
LEAKING = Work(cpu_s=0.08, leak=8 * MB, batch_bytes=5 * MB)
GRID = [(workers, 8) for workers in (2, 3, 8, 24)]

seeds = pytest.mark.parametrize("seed", range(2))


def started(cpus, work, seed=0, memory=512 * GB, **options):
    machine = Machine(cpus, memory, seed)
    return machine, Job(machine, work, **options)


@seeds
@pytest.mark.parametrize(
    "work", [PHOTOS, STORAGE, RARE, SLOW_STEP], ids=["photos", "storage", "rare", "step"]
)
def test_it_reaches_the_best_rate_and_settles(work, seed):
    machine, job = started(2, work, seed)
    machine.run(20)
    changes = job.changes
    assert machine.run(40)[0] >= 0.9 * best_fixed(2, work, GRID, seconds=40)
    assert job.changes - changes <= 2


@pytest.mark.parametrize(
    ("cpus", "work"), [(16, Work(0.3, 1.0)), (64, Work(0.6, 0.05)), (128, Work(1.3, 0.1, step_s=0.005))]
)
def test_large_machines(cpus, work):
    machine, _ = started(cpus, work)
    machine.run(20)
    best = best_fixed(cpus, work, [(cpus * 5 // 4, 4), (min(512, 6 * cpus), 4)], seconds=10)
    assert machine.run(10)[0] >= 0.9 * best


def test_it_follows_each_change_of_load():
    machine, job = started(2, PHOTOS)
    for work, most in [(PHOTOS, 3), (STORAGE, 32), (SLOW_STEP, 4), (STORAGE, 32), (PHOTOS, 3)]:
        job.work = work
        machine.run(20)
        assert job.controller.workers <= most
        assert machine.run(15)[0] >= 0.9 * best_fixed(2, work, GRID[::3])


@pytest.mark.parametrize("needed", [0.3, 0.9, 1.5, 2.9, 4.1, 8.3, 19.5])
@pytest.mark.parametrize("from_above", [False, True])
def test_a_slow_step_gets_at_most_one_worker_more_than_it_needs(needed, from_above):
    work = Work(cpu_s=0.005, wait_s=0.1 * needed - 0.005, step_s=0.1, noise=0.1)
    machine, job = started(8, replace(work, step_s=0.002) if from_above else work)
    if from_above:
        machine.run(10)
    job.work = work
    machine.run(30)
    assert job.controller.workers <= math.ceil(needed) + 1
    assert machine.run(20)[0] >= 0.95 / work.step_s


@pytest.mark.parametrize("pause", [(200, 3.0), (300, 600.0)])
def test_pauses_of_the_trainer_do_not_mislead_it(pause):
    machine, job = started(2, Work(0.03, 0.3, step_s=0.03, pause=pause))
    machine.run(25)
    for _ in range(10):
        machine.run(pause[1])
        assert 11 <= job.controller.workers <= 14


def test_batches_that_come_in_bursts_after_a_slow_start_are_measured_in_rounds():
    machine, job = started(2, Work(0.01, 0.74, step_s=0.1, noise=0, epoch_batches=40, start_s=0.5))
    machine.run(60)
    changes = job.changes
    machine.run(60)
    assert job.controller.workers in (8, 9)
    assert job.changes == changes


@pytest.mark.parametrize("persistent", [False, True])
def test_what_it_learns_lasts_across_short_epochs(persistent):
    work = Work(0.01, 0.1, step_s=0.005, epoch_batches=12, persistent=persistent)
    machine, job = started(2, work)
    machine.run(20)
    assert job.controller.workers <= 12
    assert machine.run(20)[0] >= 0.9 * best_fixed(2, work, [(4, 4), (8, 4), (12, 4)])


@seeds
@pytest.mark.parametrize("cpus", [2, 16])
def test_it_does_not_pile_workers_onto_saturated_storage(cpus, seed):
    machine, job = started(cpus, Work(0.004, 0.1, storage_lanes=4), seed)
    machine.run(60)
    counts = [(machine.run(2), job.controller.workers)[1] for _ in range(30)]
    assert sorted(counts)[15] <= 16
    assert machine.run(20)[0] >= 0.9 * 40


def test_growth_after_a_change_of_load_is_not_judged_by_the_old_load():
    machine, job = started(2, PHOTOS)
    machine.run(10)
    job.work = STORAGE
    machine.run(6)
    assert job.controller.workers >= 24


def test_it_tries_again_once_the_storage_has_recovered():
    work = Work(0.004, 0.1, storage_lanes=2)
    machine, job = started(2, work)
    machine.run(20)
    job.work = replace(work, storage_lanes=math.inf)
    machine.run(60)
    assert job.controller.workers >= 24


def test_a_kernel_that_does_not_count_the_run_queue():
    machine = Machine(2, counts_queue=False)
    job = Job(machine, replace(PHOTOS, wait_s=0.02))
    machine.run(60)
    assert sorted((machine.run(2), job.controller.workers)[1] for _ in range(15))[7] <= 8
    assert machine.run(20)[0] >= 0.9 * 25


def test_it_starts_from_the_stored_answer():
    machine, job = started(2, STORAGE, stored=Setting(24, 4))
    machine.run(2)
    assert (job.controller.workers, job.controller.prefetch) == (24, 4)


def test_a_stored_answer_yields_to_a_slow_step_and_to_memory():
    machine, job = started(2, SLOW_STEP, stored=Setting(24, 4))
    machine.run(2)
    assert job.controller.workers <= 4
    machine, job = started(2, replace(STORAGE, private=GB), memory=8 * GB, stored=Setting(24, 4))
    machine.run(10)
    assert 4 <= job.controller.workers <= 7


def test_only_a_setting_for_full_speed_counts_as_settled():
    settled = []
    for work, memory in [(STORAGE, 512 * GB), (SLOW_STEP, 512 * GB), (replace(STORAGE, private=GB), 8 * GB)]:
        machine, job = started(2, work, memory=memory)
        machine.run(30)
        settled.append(job.controller.settled_setting())
    (traits, setting), *others = settled
    assert (traits.cpu_s, traits.wait_s) == pytest.approx((0.04 / 32, 0.4 / 32), rel=0.1)
    assert setting.workers >= 24
    assert others == [None, None]


@seeds
def test_workers_that_leak_are_recycled_at_full_speed(seed):
    machine, job = started(2, LEAKING, seed, memory=GB)
    assert machine.run(60)[0] >= 0.9 * 25
    assert machine.peak < 0.95 * GB
    assert job.started > 10


@pytest.mark.parametrize("leak", [MB, 10 * MB, 50 * MB])
def test_workers_that_copy_what_they_inherited_stay_within_memory(leak):
    machine, job = started(
        2, replace(STORAGE, leak=leak, most_leaked=400 * MB, pause=(500, 5)), memory=3 * GB
    )
    machine.run(120)
    assert machine.peak < 0.95 * 3 * GB
    assert job.controller.workers >= 4


def test_it_gives_memory_back_when_something_else_takes_it():
    machine, job = started(2, replace(STORAGE, private=200 * MB), memory=16 * GB)
    machine.run(20)
    machine.memory = 2 * GB
    machine.run(5)
    assert machine.used < 2 * GB
    machine.memory = 16 * GB
    machine.run(20)
    assert job.controller.workers >= 24


@pytest.mark.parametrize("work", [PHOTOS, STORAGE], ids=["photos", "storage"])
def test_three_jobs_are_together_as_fast_as_the_best_fixed_setting(work):
    machine = Machine(2)
    for _ in range(3):
        Job(machine, work)
    machine.run(20)
    rates = machine.run(30)
    assert sum(rates) >= 0.97 * best_fixed(2, work, [(1, 2), (2, 2), (12, 4)], jobs=3)
    assert min(rates) >= 0.6 * max(rates)


def test_a_starved_job_gets_what_a_fed_one_does_not_need():
    machine = Machine(32)
    fed, starved = Job(machine, Work(0.4, step_s=0.1)), Job(machine, Work(0.4))
    machine.run(20)
    assert fed.controller.workers <= 6
    assert 26 <= starved.controller.workers <= 33
    fed.work = starved.work
    machine.run(20)
    assert all(15 <= job.controller.workers <= 19 for job in machine.jobs)


def test_eight_ranks_share_128_cores():
    machine = Machine(128)
    jobs = [Job(machine, Work(1.3, 0.02, step_s=0.05)) for _ in range(8)]
    machine.run(20)
    assert sum(machine.run(20)) >= 0.9 * 128 / 1.3
    assert all(16 <= job.controller.workers <= 21 for job in jobs)


def test_eight_ranks_with_big_batches_keep_to_one_byte_budget():
    machine = Machine(128, 64 * GB)
    work = Work(1.3, step_s=0.05, batch_bytes=300 * MB, private=500 * MB, leak=1, rare=(0.01, 10))
    jobs = [Job(machine, work) for _ in range(8)]
    machine.run(60)
    assert machine.peak < 0.95 * 64 * GB
    assert all(job.controller.workers >= 3 for job in jobs)


@pytest.mark.parametrize(("batch_bytes", "least", "most"), [(MB, 128, math.inf), (500 * MB, 0, 8)])
def test_the_depth_to_spare_for_a_cluster_fits_in_memory(batch_bytes, least, most):
    machine, job = started(2, Work(0.1, step_s=0.01, batch_bytes=batch_bytes), memory=16 * GB)
    machine.run(20)
    assert least <= job.controller.spare_depth <= most


@pytest.mark.parametrize(("largest", "recycles"), [(170 * MB, False), (600 * MB, True)])
def test_a_worker_that_only_catches_up_has_no_other_replaced(largest, recycles):
    footprints, sizes = Footprints(), [10 * MB, 90 * MB, *[170 * MB] * 60]
    for batch, size in enumerate(sizes):
        for number in range(5):
            footprints.record(number, batch / 5, size, 0, start_s=0.05)
    for batch, size in enumerate([10 * MB, 90 * MB, largest]):
        footprints.record(5, 20 + batch / 5, size, 0, start_s=0.05)
    assert bool(footprints.to_recycle(range(6), 1080 * MB, 14, 0)) == recycles


@pytest.mark.parametrize(("pinned", "workers"), [(0, 8), (256 * MB, 2)])
def test_pinned_copies_count_against_the_memory(pinned, workers):
    controller = Controller(8, 2, lambda _: None)
    controller.record_batch(BatchCost(0, 1, 1, 0, 256, 150 * MB, False))
    controller.footprints.record(0, 1, 10 * MB, 150 * MB, 0.1)
    controller.record_pinned(pinned, waiting=3)
    assert controller.footprints.held == 160 * MB + 3 * pinned
    for now in (1, 3):
        controller.decide(now, Limits(8, 4 * GB, 32), is_applied=False)
    assert controller.workers == workers
    assert (controller.depth + 2) * (150 * MB + pinned) <= 4 * GB

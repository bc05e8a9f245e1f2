"""A job's main process alone gets the signal. Its workers must not outlive it."""

import contextlib
import time

from potluck.machine.fault_points import hooks
from potluck.machine.timeouts import timeouts
from tests.faults import moments
from tests.faults.jobs import Course, Job
from tests.faults.matrix import each_moment, each_signal
from tests.support.processes import is_gone, wait_until


@each_signal
@each_moment(moments.starting_workers)
def test_a_trainer_is_hurt(cell, sign, moment):
    cell.run("trainer", sign, moment)


def test_a_worker_that_wakes_to_find_its_trainer_gone_does_not_wait_for_it(tmp_path, folders, monkeypatch):
    """The kernel ties a worker to its trainer only from the time at which it asks for that."""

    def prepare():
        moments.just_forked(gate)
        timeouts.worker_exit_s, hooks["worker setting up"] = 600, lambda: time.sleep(600)

    monkeypatch.setenv("POTLUCK_SHARE", "none")
    with moments.Gate(tmp_path) as gate, contextlib.closing(Job(tmp_path / "log", prepare)) as job:
        job.send("epoch", Course(folders[0], 0, 1))
        orphan = gate.arrival()
        job.kill_trainer()
        gate.open()
        wait_until(lambda: is_gone(orphan), "the worker has gone")

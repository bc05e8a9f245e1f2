"""One worker gets the signal. Its own job must get torch's batches too."""

import signal

import pytest

from tests.faults import moments
from tests.faults.matrix import each_moment, each_signal


@each_signal
@each_moment(moments.starting_as_a_worker)
def test_a_worker_is_hurt(cell, sign, moment):
    cell.run("worker", sign, moment)


@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize("moment", [moments.writing, moments.ending_an_epoch])
def test_a_persistent_worker_is_killed(cell, workers, moment):
    cell.run("worker", signal.SIGKILL, moment, workers, persistent=True)

"""All of another job's processes get the signal, as from a terminal or a scheduler."""

import signal

import pytest

from tests.faults import moments
from tests.faults.matrix import each_moment, each_signal


@each_signal
@each_moment(moments.starting_the_server)
def test_a_neighbour_is_hurt(cell, sign, moment):
    cell.run("neighbour", sign, moment)


@pytest.mark.parametrize("workers", [2, "auto"])
def test_persistent_workers_are_interrupted_with_their_trainer(cell, workers):
    cell.run("neighbour", signal.SIGINT, moments.pinning, workers, persistent=True)

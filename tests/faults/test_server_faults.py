"""The server gets the signal. Both jobs must get torch's batches, and share again."""

from tests.faults import moments
from tests.faults.matrix import each_moment, each_signal


@each_signal
@each_moment(moments.starting_as_the_server)
def test_a_server_is_hurt(cell, sign, moment):
    cell.run("server", sign, moment)

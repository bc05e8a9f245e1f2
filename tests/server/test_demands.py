import os
import signal

from potluck.client import control
from potluck.client.job import Job
from potluck.protocol import messages as m
from potluck.server.shares import LAPSE_S
from potluck.server.state import Peer, ServerState
from tests.support.processes import wait_until


def demand(cpus):
    return m.Demand(cpus, 0, 0, list(range(8)), {}, {"machine": 1 << 30})


def test_a_job_that_falls_silent_or_leaves_gives_up_its_share():
    state, peers = ServerState(0, ""), [Peer(), Peer()]
    for name, peer in zip("ab", peers, strict=True):
        state.handle(peer, m.Join(name, "data", 1, "train.py", 0, ""), 0)

    def granted(job, cpus, now):
        assert state.handle(peers[job], m.decode_request(m.encode(demand(cpus))), now) is None
        [(peer, grant)] = state.take_notifications()
        assert peer is peers[job]
        return m.decode_reply(m.encode(grant)).cpus

    assert [granted(0, 8, 0), granted(1, 2, 0), granted(0, 8, 1)] == [8, 4, 6]
    assert [granted(0, 8, LAPSE_S), granted(1, 8, LAPSE_S)] == [8, 4]
    state.disconnect(peers[1])
    assert granted(0, 8, LAPSE_S) == 8


def test_grants_arrive_and_a_paused_or_dead_server_leaves_the_job_on_its_own(home):
    one, other = jobs = [Job(home, "data", None) for _ in range(2)]
    for job in jobs:
        job.begin_epoch()

    def is_granted_the_rest():
        other.demand(demand(1))
        return (grant := one.demand(demand(8))) and grant.cpus == 7

    wait_until(is_granted_the_rest, "the server has heard both")
    server = control.status(home).server_pid
    os.kill(server, signal.SIGSTOP)
    try:
        wait_until(lambda: one.demand(demand(8)) is None, "the grant has lapsed")
    finally:
        os.kill(server, signal.SIGCONT)
    wait_until(is_granted_the_rest, "the server is heard again")
    assert one.is_responsive()
    control.stop(home)
    wait_until(lambda: one.demand(demand(8)) is None, "the job is alone")

import array
import random

import pytest

from potluck.pool.layout import segment_size
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE, Plan, Step
from potluck.protocol.wire import ProtocolError
from potluck.server.state import Peer, ServerState
from tests.support.chains import VALIDATION, any_chain, chain_of
from tests.support.pools import MB, check_blocks, client_of, key_of, value_of


def any_sharing_request(chance):
    choose, most = chance.choice, (1 << 32) - 1
    samples = array.array("i", choose([chance.sample(range(9), 9), [], [3, 3], [-1], [1 << 30]])).tobytes()
    cost_us, size = choose([None, 0, 1e12, float("nan")]), choose([None, 0, 1 << 50])
    odd = Step(
        choose([DECODE, b""]), "", choose(["fixed", "cheap", "random", "private", "function"]), cost_us, size
    )
    return choose(
        [
            m.EpochBegan(
                choose(["exact", "exact", "order", "all"]),
                choose([True, True, False]),
                choose([0, 9, 1 << 60]),
                choose([1e-6, 1, 1, float("nan")]),
                *(choose([0, most]), choose("xy"), choose([0, (1 << 63) - 1]), choose([0, most])),
            ),
            m.OrderPart(
                choose([0, 9, 9, 9, m.MOST_SAMPLES]),
                samples + choose([b"", b"", b"x"]),
                choose([0, 1, 1]) > 0,
            ),
            m.AskSamples(choose([1, 4, m.MOST_PROPOSED])),
            m.ChainProfiles(
                [any_chain(chance), (odd,) * choose([1, 3])][: choose([0, 1, 2])], choose([True, False])
            ),
            m.Report(0, 500, 0, {DECODE: most}, [(n, choose([b"", b"x"])) for n in (0, 1, 2, 1 << 60)]),
        ]
    )


def any_request(chance):
    choose = chance.choice
    if chance.random() < 0.5:
        return any_sharing_request(chance)
    job, dataset, memory = choose("uvw"), choose("ab"), choose([0, 20_000, MB, MB, MB])
    return choose(
        [
            m.Join(job, dataset, 1, "train.py", memory, str(memory)),
            m.Attach(job, dataset),
            m.Report(*(choose([0, 1, (1 << 32) - 1]) for _ in range(3))),
            *(m.AskSegment(size) for size in (0, 1, 50_000, 200_000, 1 << 60)),
            *(m.EpochBegan(), m.EpochFinished(), m.PoolFailure("why"), m.AskStatus(), m.Stop()),
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_of_requests_is_answered_or_refused(seed):
    chance, state, peers = random.Random(seed), ServerState(MB, str(MB)), [Peer() for _ in range(5)]
    replies, now = set(), 0.0
    for _ in range(4000):
        number, now = chance.randrange(5), now + chance.choice([0, 1, 100])
        try:
            reply = state.handle(peers[number], m.decode_request(m.encode(any_request(chance))), now)
        except ProtocolError:
            if chance.random() < 0.2:
                state.disconnect(peers[number])
                peers[number] = Peer()
            continue
        if isinstance(reply, m.SegmentLease):
            member = client_of(state.allocator.pool)
            member.accept(reply.start, reply.end, reply.generation)
            member.publish(key_of(now), value_of(now, (reply.end - reply.start) // 2))
            member.leave()
        for _, message in [*state.take_notifications(), (None, reply)]:
            replies.add(message and type(m.decode_reply(m.encode(message))))
        check_blocks(state.allocator, list(state.allocator.budget._datasets))
    for peer in peers:
        state.disconnect(peer)
    assert not state.in_use
    answers = {None, m.Welcome, m.Ack, m.Round, m.ProposedSamples, m.SegmentLease, m.PoolFull, m.Status}
    assert replies - {m.Advice, Plan} == answers | {m.PoolFailure, m.Stopping}


def test_a_plan_reaches_the_workers_that_are_there_and_those_that_come_later():
    state, loader, early, late = ServerState(MB, ""), Peer(), Peer(), Peer()
    state.handle(loader, m.Join("job", "9:", 1, "", MB, ""), 0)
    state.handle(loader, m.EpochBegan(length=9), 0)
    state.handle(early, m.Attach("job", "9:"), 0)
    assert state.take_notifications()[0] == (early, Plan(is_first_pass=True))
    state.handle(early, m.ChainProfiles([chain_of(VALIDATION)], True), 0)
    [(told, plan)] = state.take_notifications()
    state.handle(late, m.Attach("job", "9:"), 0)
    assert told is early
    assert plan.publish
    assert state.take_notifications() == [(late, plan)]


def test_a_value_of_more_than_a_quarter_of_the_pool_is_refused():
    state, worker = ServerState(MB, ""), Peer()
    state.handle(worker, m.Attach("job", "a"), 0)
    refused = state.handle(worker, m.AskSegment(MB // 3), 0)
    assert MB // 5 < refused.room <= MB // 4
    assert isinstance(state.handle(worker, m.AskSegment(MB // 5), 0), m.SegmentLease)


@pytest.mark.parametrize(("memory", "typical"), [(8 * MB, 30_000), (24 * MB, 600_000), (100 * MB, 600_000)])
def test_writers_that_take_turns_fill_most_of_a_pool(memory, typical):
    state, chance, stored = ServerState(memory, ""), random.Random(0), 0
    workers = [(Peer(), client_of(state.allocator.pool)) for _ in range(2)]
    for peer, _ in workers:
        state.handle(peer, m.Attach("job", "a"), 0)
    for number in range(2 * memory // typical):
        (peer, member), size = workers[number % 2], int(typical * chance.uniform(0.7, 1.3))
        if not member.has_room(size):
            member.release_segment()
            if isinstance(reply := state.handle(peer, m.AskSegment(segment_size(size)), 0), m.SegmentLease):
                member.accept(reply.start, reply.end, reply.generation)
        stored += size * member.has_room(size)
        member.publish(key_of(number), memoryview(bytes(size)))
    assert stored > 0.87 * memory

import random

import pytest

from potluck.pool.layout import segment_size
from potluck.protocol import messages as m
from potluck.protocol.wire import ProtocolError
from potluck.server.state import Peer, State
from tests.support.pools import MB, check_blocks, key_of, member_of, value_of


def any_request(choose):
    job, dataset, memory = choose("uvw"), choose("ab"), choose([0, 20_000, MB, MB, MB])
    return choose(
        [
            m.Join(job, dataset, 1, "train.py", memory, str(memory)),
            m.Attach(job, dataset),
            m.Report(*(choose([0, 1, (1 << 32) - 1]) for _ in range(3))),
            *(m.Borrow(size) for size in (0, 1, 50_000, 200_000, 1 << 60)),
            *(m.EpochBegan(), m.EpochFinished(), m.Trouble("why"), m.AskStatus(), m.Stop()),
        ]
    )


@pytest.mark.parametrize("seed", range(5))
def test_any_sequence_of_requests_is_answered_or_refused(seed):
    chance, state, peers = random.Random(seed), State(MB, str(MB)), [Peer() for _ in range(5)]
    replies, now = set(), 0.0
    for _ in range(4000):
        number, now = chance.randrange(5), now + chance.choice([0, 1, 100])
        try:
            reply = state.handle(peers[number], any_request(chance.choice), now)
        except ProtocolError:
            if chance.random() < 0.2:
                state.part(peers[number])
                peers[number] = Peer()
            continue
        if isinstance(reply, m.Lent):
            member = member_of(state.lender.pool)
            member.accept(reply.start, reply.end, reply.generation)
            member.publish(key_of(now), value_of(now, (reply.end - reply.start) // 2))
            member.leave()
        replies.add(reply and type(m.decode_reply(m.encode(reply))))
        check_blocks(state.lender, "ab")
    for peer in peers:
        state.part(peer)
    assert not state.in_use
    assert replies == {None, m.Welcome, m.Noted, m.Lent, m.Refused, m.Status}


def test_a_value_of_more_than_a_quarter_of_the_pool_is_refused():
    state, worker = State(MB, ""), Peer()
    state.handle(worker, m.Attach("job", "a"), 0)
    refused = state.handle(worker, m.Borrow(MB // 3), 0)
    assert MB // 5 < refused.room <= MB // 4
    assert isinstance(state.handle(worker, m.Borrow(MB // 5), 0), m.Lent)


@pytest.mark.parametrize(("memory", "typical"), [(8 * MB, 30_000), (24 * MB, 600_000), (100 * MB, 600_000)])
def test_writers_that_take_turns_fill_most_of_a_pool(memory, typical):
    state, chance, stored = State(memory, ""), random.Random(0), 0
    workers = [(Peer(), member_of(state.lender.pool)) for _ in range(2)]
    for peer, _ in workers:
        state.handle(peer, m.Attach("job", "a"), 0)
    for number in range(2 * memory // typical):
        (peer, member), size = workers[number % 2], int(typical * chance.uniform(0.7, 1.3))
        if not member.has_room(size):
            member.give_back()
            if isinstance(reply := state.handle(peer, m.Borrow(segment_size(size)), 0), m.Lent):
                member.accept(reply.start, reply.end, reply.generation)
        stored += size * member.has_room(size)
        member.publish(key_of(number), memoryview(bytes(size)))
    assert stored > 0.87 * memory

"""Seeded streams, bytes and messages that no real peer would send."""

import contextlib
import random
import socket
import struct
import typing
from collections import Counter

import pytest
from msgspec import inspect

from potluck.protocol import messages as m
from potluck.protocol.wire import ProtocolError, Wire, wait
from potluck.server.state import Peer, ServerState
from tests.support.pools import MB, check_blocks

LIMIT = 300
REQUESTS = inspect.multi_type_info(typing.get_args(m.Request))
REPLIES = inspect.multi_type_info(typing.get_args(m.Reply))


def any_of(kind, chance):
    """A valid value, mostly at its bounds. It follows the types, so new messages are covered too."""
    choose = chance.choice
    match kind:
        case inspect.StructType(cls, fields):
            return cls(*(any_of(field.type, chance) for field in fields))
        case inspect.UnionType(types):
            return any_of(choose(types), chance)
        case inspect.LiteralType(values):
            return choose(values)
        case inspect.IntType() | inspect.FloatType():
            low, high = kind.ge or 0, kind.le or (kind.lt or 1 << 62) - 1
            number = choose([low, high, min(max(choose([1, 2, 9, 9, 20_000]), low), high)])
            return float(number) if isinstance(kind, inspect.FloatType) else number
        case inspect.BoolType():
            return choose([True, False])
        case inspect.StrType():
            return choose(["", "a", "a", "9:", "9:x", "٩:", "9" * 63 + ":", "\0\n"])[: kind.max_length]
        case inspect.BytesType():
            return choose([b"", b"decode", bytes(4), struct.pack("3i", 2, 0, 1), b"\xff" * 8])[
                : kind.max_length
            ]
        case inspect.TupleType(types):
            return tuple(any_of(item, chance) for item in types)
        case inspect.DictType(key, value):
            return {any_of(key, chance): any_of(value, chance) for _ in range(choose([0, 1, 3]))}
        case inspect.CollectionType(item):
            return [any_of(item, chance) for _ in range(max(kind.min_length or 0, choose([0, 1, 3])))]
        case inspect.NoneType():
            return None
    raise NotImplementedError(kind)


def damaged(data, chance):
    start = chance.randrange(len(data) + 1)
    noise = chance.choice([chance.randbytes(chance.randrange(4)), b"\xdd\xff\xff\xff\xff", b"\x91" * 2000])
    return data[:start] + noise + data[start + chance.choice([0, 1, 1, 4, len(data)]) :]


def by_the_book(stream):
    """The payloads that a stream holds, and whether a bad header ends them."""
    payloads = []
    while len(stream) >= 9:
        length = int.from_bytes(stream[:8], "little")
        if length > LIMIT or stream[8]:
            return payloads, True
        if len(stream) < 9 + length:
            break
        payloads.append(stream[9 : 9 + length])
        stream = stream[9 + length :]
    return payloads, False


@pytest.mark.parametrize("seed", range(3))
def test_a_split_truncated_or_damaged_stream_gives_its_frames_or_is_refused(seed):
    chance, endings = random.Random(seed), Counter()
    for _ in range(300):
        payloads = [chance.randbytes(chance.choice([0, 1, 8, 9, 40, LIMIT])) for _ in range(5)]
        stream = b"".join(struct.pack("<QB", len(payload), 0) + payload for payload in payloads)
        stream = chance.choice([stream, stream[: chance.randrange(len(stream))], damaged(stream, chance)])
        expected, is_bad = by_the_book(stream)
        ours, theirs = socket.socketpair()
        received, refused = [], False
        with ours, contextlib.closing(Wire(theirs, LIMIT)) as wire:
            try:
                while stream:
                    stream = stream[ours.send(stream[: chance.choice([1, 5, 9, 50, 1000])]) :]
                    while wait([wire], 0):
                        received += [frame.payload for frame in wire.receive()]
            except ProtocolError:
                refused = True
        assert refused == is_bad
        assert received == (expected[: len(received)] if refused else expected)
        endings[refused] += 1
    assert min(endings[True], endings[False]) > 20


@pytest.mark.parametrize(("kinds", "decode"), [(REQUESTS, m.decode_request), (REPLIES, m.decode_reply)])
def test_any_bytes_are_a_valid_message_or_a_protocol_error(kinds, decode):
    chance, outcomes = random.Random(0), Counter()
    for _ in range(2000):
        whole = m.encode(any_of(kind := chance.choice(kinds), chance))
        assert type(decode(whole)) is kind.cls
        for _ in range(10):
            try:
                message = decode(damaged(whole, chance))
            except ProtocolError:
                outcomes["refused"] += 1
            else:
                assert type(decode(m.encode(message))) is type(message)
                outcomes["taken"] += 1
    assert min(outcomes["refused"], outcomes["taken"]) > 500


@pytest.mark.parametrize("seed", range(4))
def test_well_formed_nonsense_is_answered_or_refused_and_spares_an_honest_job(seed):
    chance, state, honest, answered = random.Random(seed), ServerState(MB, ""), Peer(), Counter()
    state.handle(honest, m.Join("honest", "9:", 1, "train.py", MB, ""), 0)
    peers = [Peer() for _ in range(6)]
    for step in range(6000):
        number, request = chance.randrange(6), any_of(chance.choice(REQUESTS), chance)
        try:
            reply = state.handle(peers[number], m.decode_request(m.encode(request)), step)
        except ProtocolError:
            if chance.random() < 0.1:
                state.disconnect(peers[number])
                peers[number] = Peer()
            continue
        answered[type(request)] += 1
        for message in filter(None, [reply, *(news for _, news in state.take_notifications())]):
            assert type(m.decode_reply(m.encode(message))) is type(message)
    assert answered.keys() == {kind.cls for kind in REQUESTS}
    assert state.handle(honest, m.EpochBegan(), step) == m.Ack()
    for peer in peers:
        state.disconnect(peer)
    assert [entry.command for entry in state.handle(Peer(), m.AskStatus(), step).jobs] == ["train.py"]
    check_blocks(state.allocator, list(state.allocator.budget._datasets))

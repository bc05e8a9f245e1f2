import os
import socket
import struct

import msgspec
import pytest

from potluck.protocol import messages as m
from potluck.protocol.wire import MAX_DESCRIPTORS, ProtocolError, Wire, wait


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    wire = Wire(theirs, max_frame=10**6)
    yield ours, wire
    ours.close()
    wire.close()


def frame(payload, fds=0):
    return struct.pack("<QB", len(payload), fds) + payload


@pytest.mark.parametrize("piece", [1, 2, 9, 10, 1000])
def test_frames_arrive_whole_however_the_stream_is_split(ends, piece):
    (sock, wire), payloads = ends, [b"one", b"", b"three" * 20]
    stream, frames = b"".join(map(frame, payloads)), []
    for start in range(0, len(stream), piece):
        sock.sendall(stream[start : start + piece])
        frames += wire.receive()
    assert [payload for payload, _ in frames] == payloads


@pytest.mark.parametrize("length", [1, 9, 13])
def test_a_truncated_frame_is_never_delivered(ends, length):
    sock, wire = ends
    sock.sendall(frame(b"hello")[:length])
    sock.close()
    assert wire.receive() == []
    with pytest.raises(ConnectionError):
        wire.receive()


@pytest.mark.parametrize("data", [struct.pack("<QB", 10**6 + 1, 0), b"\xff" * 9, frame(b"x", fds=1)])
def test_a_malformed_header_is_refused_at_once(ends, data):
    sock, wire = ends
    sock.sendall(data)
    with pytest.raises(ProtocolError, match="bad frame"):
        wire.receive()


def test_descriptors_stay_with_their_frames_when_the_socket_is_full(ends):
    sender, receiver, frames = Wire(ends[0]), ends[1], []
    sent = [
        (os.urandom(size), count)
        for size, count in [(900_000, MAX_DESCRIPTORS), (1, 0), (5, MAX_DESCRIPTORS)] * 2
    ]
    for payload, count in sent:
        sender.send(payload, [ends[0].fileno()] * count)
    sender.drain(0.01)
    assert sender.unsent
    while len(frames) < len(sent):
        sender.flush()
        frames += receiver.receive()
    assert [(payload, len(fds)) for payload, fds in frames] == sent
    for fd in [fd for _, fds in frames for fd in fds]:
        assert not os.get_inheritable(fd)
        os.close(fd)


def test_descriptors_that_no_frame_announces_do_not_pile_up(ends):
    sock, wire = ends
    for _ in range(3):
        socket.send_fds(sock, [frame(b"")], [sock.fileno()] * MAX_DESCRIPTORS)
    wire.receive()
    wire.receive()
    with pytest.raises(ProtocolError, match="no frame"):
        wire.receive()


def test_waiting_ends_with_its_timeout_or_with_data(ends):
    sock, wire = ends
    assert wait([wire], -1) == set()
    sock.sendall(b"x")
    assert wait([wire], None) == {wire.socket.fileno()}


@pytest.mark.parametrize(
    "message",
    [
        None,
        {"type": "Unknown"},
        {"type": "Borrow"},
        {"type": "Borrow", "size": -1},
        {"type": "Borrow", "size": "1"},
        {"type": "Report", "decoded": 1 << 60},
        {"type": "Attach", "job": "x" * 65, "dataset": ""},
    ],
)
def test_requests_are_checked_on_arrival(message):
    with pytest.raises(ProtocolError, match="bad request"):
        m.decode_request(msgspec.msgpack.encode(message))


def test_a_damaged_request_is_refused_or_is_still_a_request():
    whole = m.encode(m.Join("job", "data", 1, m.text("caf\udce9.py"), 10**9, "25%"))
    for position in range(len(whole)):
        for damaged in (
            whole[:position],
            *(whole[:position] + bytes([b]) + whole[position + 1 :] for b in range(256)),
        ):
            try:
                request = m.decode_request(damaged)
            except ProtocolError:
                continue
            assert isinstance(request, m.Join)
